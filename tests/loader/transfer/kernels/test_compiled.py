"""The kernels as the launcher compiles them for an A100 and an H100, which needs no GPU."""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget

from scheme_cases import weight_in
from shardload.loader.core.formulas import formula_of
from shardload.loader.transfer.cuda import kernels, launcher
from shardload.loader.transfer.cuda.dequantizing import expanding_kernel, multiplying_kernel
from shardload.loader.transfer.cuda.launcher import CAST, COPY

# Between them: codes along rows and down columns, an order, grids of grids, and a table.
GPTQ, Q4_K, NF4 = (
    formula_of(weight_in(scheme)[0]).encoded for scheme in ("gptq-reordered", "Q4_K", "nf4-nested")
)
CODEBOOKS = formula_of(weight_in("IQ2_XS")[0]).encoded
EXPANDING = [expanding_kernel(GPTQ), expanding_kernel(NF4), expanding_kernel(CODEBOOKS)]
MULTIPLYING = [
    multiplying_kernel(GPTQ, torch.float16, False),
    multiplying_kernel(Q4_K, torch.bfloat16, False),
]


class CompileOnly:
    """Takes the arguments of the product's own launch, and stops where a GPU would be needed."""

    def __init__(self, function, results):
        self.arg_names, self._function, self._results = function.arg_names, function, results

    def __getitem__(self, grid):
        return functools.partial(self._compile, grid=grid)

    def _compile(self, *arguments, **options):
        self._results.append(self._function.run(*arguments, warmup=True, **options))


@pytest.fixture(scope="module", params=[80, 90])
def compiler(request, tmp_path_factory):
    """Gives the compiled code that a launch with some arguments would run."""
    driver, results = mock.Mock(), []
    driver.active.get_current_device.return_value = f"sm_{request.param}"
    driver.active.get_current_target.return_value = GPUTarget("cuda", request.param, 32)
    names = ("scatter", "dequantize", "multiply")
    module = SimpleNamespace(**{n: CompileOnly(getattr(kernels, n), results) for n in names})
    ready = launcher.Launcher(torch.device("cpu"))

    def compiled_for(kernel, argument=0):
        count = len(getattr(kernels, kernel.name).arg_names) - len(kernel.constants)
        with (
            mock.patch("triton.runtime.jit.driver", driver),
            mock.patch.object(launcher, "load_kernels", lambda: module),
            mock.patch.object(launcher, "use_device"),
            mock.patch.dict("os.environ", TRITON_CACHE_DIR=str(folder)),
        ):
            ready.compile_now()
            assert ready.is_ready(kernel), ready.failure
            ready.launch(kernel, 1, max(argument, 1) << 40, *[argument] * (count - 1))
        return results[-1]

    folder = tmp_path_factory.mktemp("triton")
    compiled_for.results = results
    return compiled_for


@pytest.fixture
def compiled(compiler):
    return {kernel: compiler(kernel) for kernel in (COPY, CAST, *EXPANDING, *MULTIPLYING)}


def accesses(kernel, kind):
    """The size in bytes of each load ("ld") or store ("st") of global memory."""
    found = re.findall(rf"\b{kind}\.global(?:\.v(\d))?\.[a-z](\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def test_there_is_machine_code(compiled):
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in compiled.values())


@pytest.mark.parametrize("kind", ["ld", "st"])
def test_the_aligned_path_moves_16_bytes_at_a_time(compiled, kind):
    # A thread has 4 groups: of 16 bytes, or of 8 floats of each of the four types.
    assert accesses(compiled[COPY], kind).count(16) == 4
    assert accesses(compiled[CAST], kind).count(16) == 4 + 4 * 8 * (2 + 2 + 4 + 8) // 16


def test_casts_round_to_nearest_even_and_keep_subnormals(compiled):
    ptx = compiled[CAST].asm["ptx"]
    narrowing = r"\bcvt((?:\.\w+)*?)\.(f16|bf16|f32)(?:x2)?\.(f32|f64)\b"
    assert set(re.findall(narrowing, ptx)) == {
        (".rn", "f16", "f32"),
        (".rn", "bf16", "f32"),
        (".rn", "f32", "f64"),
    }
    assert ".ftz" not in ptx


def test_dequantizing_rounds_as_torch_does(compiled):
    for ptx in (compiled[kernel].asm["ptx"] for kernel in EXPANDING):
        assert "cvt.rn.bf16" in ptx and "fma." not in ptx and ".ftz" not in ptx


def test_products_use_the_tensor_cores_and_no_local_memory(compiled):
    for ptx in (compiled[kernel].asm["ptx"] for kernel in MULTIPLYING):
        assert "mma." in ptx and ".local" not in ptx


def test_no_launch_compiles_again(compiler, compiled):
    """Triton would, for a 1, for a multiple of 16, and for a number past 32 bits."""
    for kernel, code in compiled.items():
        assert all(compiler(kernel, argument) is code for argument in (1, 16, 17))
    assert len(set(map(id, compiler.results))) == len(compiled)
