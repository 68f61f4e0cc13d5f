"""What a load did, and everything about the checkpoint that it did not take as it stood.

What is wrong is refused, what may be wrong gets a warning, and what is harmless loads:

- Input that would give a wrong model raises a `CheckpointError`, and nothing is changed.
- Input that may not be what its user meant gets a note of the kind "warning". Whatever finishes
  the job puts it in the report, and passes it to `warn_of` or to the terminal.
- Input that cannot change the result loads. A note of another kind may say what was left out.
"""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from shardload.loader.core import trace
from shardload.loader.core.errors import printable

NoteKind = Literal["ignored_file", "skipped", "renamed", "cast", "unplanned", "warning"]


class Note(NamedTuple):
    kind: NoteKind
    name: str
    reason: str


def notes_for(kind: NoteKind, names: Iterable[str], reason: str) -> Iterator[Note]:
    """The same note for each name, with no call of Python's for each."""
    fields = zip(itertools.repeat(kind), names, itertools.repeat(reason))
    return map(tuple.__new__, itertools.repeat(Note), fields)


def warning_lines(notes: Iterable[Note]) -> list[str]:
    """One line for each thing that is warned about."""
    return [printable(f"{name}: {why}") for name, why in _reasons(notes, "warning").items()]


def warn_of(notes: Iterable[Note]) -> None:
    """Give the warnings among `notes` as Python warnings."""
    for line in warning_lines(notes):
        warnings.warn(line, stacklevel=1)  # From one place, so that Python shows each once.


def _reasons(notes: Iterable[Note], kind: NoteKind) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for note in notes:
        if note.kind == kind:
            earlier = reasons.get(note.name)
            reasons[note.name] = f"{earlier}; {note.reason}" if earlier else note.reason
    return reasons


@dataclass
class LoadReport:
    """One rank's account of a load."""

    source: str = ""
    rank: int = 0
    ranks: int = 1
    device: str = "cpu"
    bytes_read: int = 0
    """The size of this rank's slices as the files store them."""
    bytes_held: int = 0
    """The size of the tensors that were filled."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time by phase."""
    backends: dict[str, str] = field(default_factory=dict)
    """Which implementation did each job, for people to read."""
    notes: list[Note] = field(default_factory=list)
    bytes_by_split: dict[str, int] = field(default_factory=dict)
    """How much of the rank's weights is "split", is split and "gathered", and is "whole"."""
    bytes_unplanned: dict[str, int] = field(default_factory=dict)
    """How much of `bytes_read` a foreign loader had to wait for, by what forced that."""

    @property
    def planned_share(self) -> float:
        """Of `bytes_read`, what the streaming job moved."""
        return 1 - sum(self.bytes_unplanned.values()) / (self.bytes_read or 1)

    def describe_planned_share(self) -> str:
        causes = (f"; {count:,} not, as {why}" for why, count in self.bytes_unplanned.items())
        return f"{self.planned_share:.1%} of the bytes were planned{''.join(causes)}"

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def ignored_files(self) -> dict[str, str]:
        return self._reasons("ignored_file")

    @property
    def skipped(self) -> dict[str, str]:
        return self._reasons("skipped")

    @property
    def renamed(self) -> dict[str, str]:
        return self._reasons("renamed")

    @property
    def cast(self) -> dict[str, str]:
        return self._reasons("cast")

    @property
    def unplanned(self) -> dict[str, str]:
        """The layers whose `weight_loader` is not `@plannable`, and what that costs."""
        return self._reasons("unplanned")

    @property
    def warnings(self) -> dict[str, str]:
        return self._reasons("warning")

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON types."""
        return {**asdict(self), "notes": [note._asdict() for note in self.notes]}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time of the `with` block to a phase."""
        start = time.perf_counter()
        with trace.span(phase, "phases"):
            yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def _reasons(self, kind: NoteKind) -> dict[str, str]:
        return _reasons(self.notes, kind)
