"""Every case, by name. The first word of a name is its group."""

from benchmarks.cases import (
    commands,
    engines,
    features,
    foreign,
    formats,
    gpu,
    loading,
    many_tensors,
    quantized,
    reloading,
    serving,
    stores,
)

# The GPU's come first: what the others import might start CUDA in the process that forks.
_MODULES = (gpu, loading, commands, foreign, engines, reloading, many_tensors, features, formats)
_MODULES += (quantized, stores, serving)
CASES = {case.name: case for module in _MODULES for case in module.CASES}
