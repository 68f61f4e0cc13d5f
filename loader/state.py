"""What each loaded model's weights were made from, and whether either has changed since."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.tensors import Packed
from shardload.loader.formats.companions import DescribedFolder
from shardload.loader.plan.entries import StateEntries
from shardload.loader.storage.local import Identity, LocalFile
from shardload.loader.storage.paths import hub_options
from shardload.loader.storage.sources import fallback_notes, locate

if TYPE_CHECKING:
    from shardload.loader.adapters.source import OpenAdapter

TensorVersion = tuple[int, int]


@dataclass(frozen=True)
class LoadState:
    """A reload compares it with what is asked for."""

    base: Checkpoint
    adapters: Sequence[OpenAdapter]
    prepared: Checkpoint
    opening: Opening | None
    allow_missing: Collection[str] = ()
    allow_values: Collection[str] = ()
    versions: Mapping[str, TensorVersion] = field(default_factory=dict)


STATES: weakref.WeakKeyDictionary[nn.Module, LoadState] = weakref.WeakKeyDictionary()


def version_of(tensor: torch.Tensor) -> TensorVersion:
    """Changes when torch replaces a tensor's memory or writes to it, unless through `.data`."""
    address = id(tensor) if isinstance(tensor, Packed) else tensor.data_ptr()
    return address, 0 if tensor.is_inference() else tensor._version


def versions_of(entries: StateEntries) -> dict[str, TensorVersion]:
    """Of the tensors that the entries hold now. torch counts no writes to a DTensor's shard."""
    plain = (entry for entry in entries.by_name.values() if entry.dtensor is None)
    return {entry.name: version_of(getattr(entry.module, entry.attribute)) for entry in plain}


@dataclass(frozen=True, repr=False)  # The source and the options may hold secrets.
class Opening:
    """A call of `open_checkpoint`. While its files stay as they were, it need not be repeated."""

    source: str
    options: Mapping[str, Any]
    folders: Mapping[Path, Mapping[str, Identity]]

    @classmethod
    def of(cls, source: Source, options: Mapping[str, Any], result: Checkpoint) -> Opening | None:
        if isinstance(source, Checkpoint) or result.folder.path is None:
            return None
        if isinstance(result.folder, DescribedFolder):  # Its config lies where nothing is watched.
            return None
        local = (file.path.parent for file in result.files if isinstance(file, LocalFile))
        folders = {path: identities_in(path) for path in {result.folder.path, *local}}
        return cls(os.fspath(source), dict(options), folders)

    def repeats(self, source: Source, options: Mapping[str, Any], result: Checkpoint) -> bool:
        """Whether opening `source` now would give `result` again."""
        if self != Opening.of(source, options, result) or fallback_notes(result.folder):
            return False
        # The same words lead elsewhere once a Hub branch or the working directory has moved.
        folder, _ = locate(self.source, hub_options(options))
        return folder.path == result.folder.path and all(
            isinstance(file, LocalFile) and file.identity == LocalFile.at(file.path).identity
            for file in result.files
        )


def identities_in(folder: Path) -> dict[str, Identity]:
    """Of what lies directly inside it. What cannot be seen is left out."""
    identities = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                identities[entry.name] = Identity.of(entry.stat())
    return identities
