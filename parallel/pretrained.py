"""From a source to a model that is ready to run."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import nn

from shardload.loader.adapters.prepare import Adapters
from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.devices import Device, choose_device
from shardload.loader.core.host import unjoined_slurm_tasks
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.report import Note
from shardload.loader.formats.opening import OpenOptions
from shardload.loader.pipeline import LoadPipeline, LoadRequest, Progress
from shardload.loader.plan.model import with_defaults
from shardload.loader.transfer.packed import quantized_mode
from shardload.parallel.group import AnyGroup, ParallelGroup
from shardload.parallel.models import BuildOptions, build_model, choose_dtype
from shardload.parallel.models.layout import in_model_layout
from shardload.parallel.models.split_methods import refuse_saving_packed
from shardload.parallel.sizing import smallest_fitting_size


@dataclass(frozen=True)
class ModelBuilder:
    """The pipeline's `Builder` for the registered architectures."""

    group: ParallelGroup
    dtype: torch.dtype | str
    expert_parallel: bool
    also_compared: dict[str, object]

    def options(self, checkpoint: Checkpoint) -> BuildOptions:
        return BuildOptions(self.group, choose_dtype(checkpoint, self.dtype), self.expert_parallel)

    def layout(self, checkpoint: Checkpoint) -> Checkpoint:
        return in_model_layout(checkpoint)

    def settings(self, checkpoint: Checkpoint) -> dict[str, object]:
        own = {k: v for k, v in vars(self.options(checkpoint)).items() if k != "group"}
        return own | self.also_compared

    def build(self, checkpoint: Checkpoint) -> nn.Module:
        return build_model(checkpoint, self.options(checkpoint))


@gc_paused()
def from_pretrained(
    source: Source,
    *,
    group: AnyGroup | None = None,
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
    which dequantizes if that fits. `allow_values` has the names, prefixes or globs of tensors
    that may hold any value. The other keywords are those of `open_checkpoint`.
    """
    ranks = ParallelGroup.of(group, device)
    request = LoadRequest(source, adapters, options, allow_values=allow_values)
    with LoadPipeline(request, None, ranks, progress) as pipeline:
        if group is None and ranks.size == 1:
            pipeline.warnings += _lone_slurm_task()
        place, mode = choose_device(device), quantized_mode(quantized)
        compared: dict[str, object] = {"device": place.type, "quantized": mode}
        builder = ModelBuilder(ranks, dtype, expert_parallel, compared)
        pipeline.open(builder, place)
        model, prepared = pipeline.model, pipeline.state.prepared
        pipeline.load(
            place,
            mode,
            lambda free: smallest_fitting_size(prepared, builder.options(prepared), free),
        )
        refuse_saving_packed(model)
        if place.type != "cpu":
            model.to(place)  # The buffers that it computed while it was built.
        pipeline.report.backends |= with_defaults(model).backends
    result = with_defaults(model).assemble()
    with_defaults(result).load_report = pipeline.report
    return result


def _lone_slurm_task() -> list[Note]:
    if not (tasks := unjoined_slurm_tasks()):
        return []
    reason = (
        f"each of its {tasks} tasks loads a whole model; to split one, have srun start "
        "torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT; "
        "if this is meant, set WORLD_SIZE=1"
    )
    return [Note("warning", "srun", reason)]
