"""What an adapter does to the tensors of a base, whichever dialect it was written in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor


@dataclass(frozen=True)
class LowRank:
    """`W += scale * (up @ down)`, with `up` [out, rank] and `down` [rank, in]."""

    up: LazyTensor
    down: LazyTensor
    scale: float = 1.0
    transposed: bool = False
    """Whether W is stored as [in, out], as embeddings and GPT-2's linears are."""
    magnitude: LazyTensor | None = None
    """DoRA: the length [out] to which each output's weights are scaled afterwards."""
    per_input: bool = False
    """Whether `magnitude` is [1, in] instead, with a length for each input's weights."""

    def of_rows(self, first: int, count: int) -> "LowRank":
        """For those rows of W. Not for DoRA."""
        if self.transposed:
            return replace(self, down=self.down.narrow(1, first, count))
        return replace(self, up=self.up.narrow(0, first, count))


@dataclass(frozen=True)
class Delta:
    """`W += scale * value`."""

    value: LazyTensor
    scale: float = 1.0


@dataclass(frozen=True)
class Replacement:
    """`W = value`. The user's scale has no effect on it."""

    value: LazyTensor
    frozen: bool = False
    """Whether it is the base as training saw it, so that other adapters' changes stay."""


@dataclass(frozen=True)
class NewRows:
    """`W[indices] = value`."""

    indices: Sequence[int]
    value: LazyTensor


Update = LowRank | Delta | Replacement | NewRows


@dataclass(frozen=True)
class ExpertSlice:
    """One expert of a stacked tensor, or some of that expert's rows."""

    expert: int
    rows: range | None = None


@dataclass(frozen=True)
class Edit:
    key: str
    """The adapter's name for it, for messages."""
    target: str
    """The base's name for the tensor. One that the base lacks is refused."""
    change: Update
    expert_slice: ExpertSlice | None = None
    tied: bool = False
    """Whether a change to the embedding or the head also reaches the other, if they are tied."""


@dataclass
class Translation:
    """All that a dialect makes of one adapter. Each key leads to an edit, a problem or a note."""

    edits: list[Edit] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
