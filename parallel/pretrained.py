"""From a source to a model that is ready to run."""

import functools
from collections.abc import Collection
from typing import Any, Unpack

import torch

from shardload.loader.context.lifetime import Progress, start_load
from shardload.loader.context.provenance import Provenance
from shardload.loader.formats import OpenOptions, Source
from shardload.loader.load import fill
from shardload.loader.packed import quantized_mode
from shardload.loader.planning.entries import find_entries
from shardload.loader.planning.model import with_defaults
from shardload.loader.prepare import Adapters
from shardload.loader.system.collector import collector_paused
from shardload.loader.system.devices import Device, choose_device
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models import BuildOptions, build_model, choose_dtype
from shardload.parallel.models.layout import in_model_layout
from shardload.parallel.sizing import smallest_fitting_size


@collector_paused()
def from_pretrained(
    source: Source,
    *,
    group: ParallelGroup | None = None,
    device: Device = "auto",
    dtype: torch.dtype | str = "auto",
    adapters: Adapters = (),
    expert_parallel: bool = False,
    quantized: str = "auto",
    allow_values: Collection[str] = (),
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> Any:
    """Build this rank's part of the model that `source` holds, and load it.

    Without `group`, that is torchrun's ranks, else one rank; all of them must make this call.
    The result has the attribute `load_report`. `quantized` is "packed", "dequantize", or "auto",
    which dequantizes if there is room. `allow_values` has the names, prefixes or globs of tensors
    that may hold any value. The other keywords are those of `open_checkpoint`.
    """
    arguments = dict(locals())
    group = group or ParallelGroup.from_env(device)
    with start_load(group, progress) as load:
        if arguments["group"] is None:
            load.doubt_lone_slurm_task()
        place, mode = choose_device(device), quantized_mode(quantized)
        with load.report.timing("open"):
            origin = Provenance.of(
                source, adapters, options, allow_values=allow_values, layout=in_model_layout
            )
            prepared = origin.prepared
            load.prepare(place, origin)
        with load.report.timing("build"):
            build = BuildOptions(group, choose_dtype(prepared, dtype), expert_parallel)
            resolved = vars(build) | {"device": place.type, "quantized": mode}
            load.require_same_arguments(arguments | resolved)
            model = build_model(prepared, build)
            entries = find_entries(model)
        fitting = functools.partial(smallest_fitting_size, prepared, build)
        fill(load, model, entries, origin, place, fitting, mode)
        if place.type != "cpu":
            model.to(place)  # The buffers that it computed while it was built.
        load.report.backends |= with_defaults(model).backends
    result = with_defaults(model).assemble()
    with_defaults(result).load_report = load.report
    return result
