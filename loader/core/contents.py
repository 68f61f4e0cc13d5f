"""The data of a checkpoint, on which its transformations work."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.redaction import redacted
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor


class Export(NamedTuple):
    """A tool's own form of a model, which is read but never written. All is text for the user."""

    name: str
    quantization: str | None
    difference: str
    """How a folder that is written from it differs."""


@dataclass(frozen=True, eq=False, repr=False)
class Contents(Mapping[str, LazyTensor]):
    """A `Checkpoint` without its methods."""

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
    export: Export | None = None
    """Set if the files hold the model in a tool's own form, which opening has undone."""
    spare_files: tuple[ByteSource, ...] = ()
    """Those of `files` that nothing ties to the model. A load skips one that it has no use for."""
    sharded_as: str | None = None
    """The format's name, if a trainer saved the tensors in pieces."""
    effects: tuple[Callable[[], None], ...] = ()
    """What a model's load hooks do beside filling its tensors. A load runs them at its end."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", redacted(self.source))

    def __getitem__(self, name: str) -> LazyTensor:
        return self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)
