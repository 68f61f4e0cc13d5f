"""The tensors that foreign loaders were given, and what became of each."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import LazyTensor
from shardload.loader.transfer.extents import Extent


@dataclass(eq=False, slots=True)
class FedTensor:
    name: str
    value: LazyTensor
    copies: list[tuple[Extent, str, Extent]] = field(default_factory=list)
    """Each part that went straight into a tensor of the model, with its name and the place."""
    computed_on: bool = False
    """Whether it was used in any other way, so that `copies` is not the whole story."""
    written_meanwhile: set[str] = field(default_factory=set)
    """The model's tensors that were written while this was the last one handed out."""

    @property
    def used(self) -> bool:
        return self.computed_on or bool(self.copies)

    def require_exact(self, source: torch.Tensor, target: torch.Tensor, quantized: bool) -> None:
        """Refuse a copy of its view `source` that would change the model."""
        if source.numel() < target.numel():
            raise CheckpointError(
                f"{quote(self.name)} has the shape {list(self.value.shape)}, and its loader would "
                f"repeat it over {list(target.shape)}; the config and the weights disagree"
            )
        if source.dtype != target.dtype and not quantized:
            stored, held = element_of(source.dtype), element_of(target.dtype)
            if held in PLAIN_FLOATS and (problem := cast_problem(stored, held)):
                raise CheckpointError(f"{quote(self.name)} {problem}")


def in_file_order(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """File by file, and by name within each, which keeps the tensors of a layer together."""
    positions = {file: position for position, file in enumerate(checkpoint.files)}

    def place(name: str) -> tuple[int, str]:
        first = next(checkpoint[name].stored_parts(), None)
        return positions.get(first.file, 0) if first else 0, name

    return sorted(names, key=place)
