"""A checkpoint: names mapped to lazy tensors, with what is known about where they came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardload.loader.files import ByteSource
from shardload.loader.jsonfile import JsonObject
from shardload.loader.report import Note
from shardload.loader.values import LazyTensor

if TYPE_CHECKING:
    from shardload.loader.formats.folder import Folder


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from names to lazy tensors. `open_checkpoint` makes one.

    It holds no file open, and is accepted wherever a source is.
    """

    tensors: Mapping[str, LazyTensor]
    source: str
    """What the user asked for, to name the checkpoint in messages."""
    folder: Folder
    """Where its config and tokenizer files are."""
    files: tuple[ByteSource, ...]
    config: JsonObject | None = None
    """The content of config.json."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    """What opening and transforming it left out or changed. They end up in the load's report."""

    def __getitem__(self, name: str) -> LazyTensor:
        return self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.source!r}: {len(self)} tensors in {len(self.files)} files>"

    def _derive(
        self,
        tensors: Mapping[str, LazyTensor],
        notes: Iterable[Note] = (),
        files: Iterable[ByteSource] = (),
    ) -> Checkpoint:
        """The result of a transformation, which adds its own notes and files."""
        return dataclasses.replace(
            self,
            tensors=tensors,
            notes=(*self.notes, *notes),
            files=tuple(dict.fromkeys((*self.files, *files))),
        )
