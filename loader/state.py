"""What each loaded model's weights were made from, and whether either has changed since."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.tensors import Packed, modules_of
from shardload.loader.formats.companions import DescribedFolder
from shardload.loader.plan.conversions import Converted
from shardload.loader.plan.entries import StateEntries
from shardload.loader.storage.local import Identity, LocalFile
from shardload.loader.storage.paths import hub_options
from shardload.loader.storage.sources import fallback_notes, locate

if TYPE_CHECKING:
    from shardload.loader.adapters.source import OpenAdapter

TensorVersion = tuple[int, int]


@dataclass
class Unmerged:
    """The base, dequantized if the model holds floats. Swaps of adapters share it."""

    checkpoint: Checkpoint
    _converted: Checkpoint | None = None

    def in_layout(
        self, convert: Callable[[Checkpoint], Checkpoint], given: Checkpoint
    ) -> Checkpoint:
        """`convert(given)`, which for the base itself is done only once."""
        if given is self.checkpoint and self._converted is not None:
            return self._converted
        result = convert(given)
        if given is self.checkpoint and isinstance(result, Converted) and not result.is_completed:
            self._converted = result
        return result


@dataclass(frozen=True)
class LoadState:
    """A reload compares it with what is asked for."""

    base: Checkpoint
    unmerged: Unmerged
    adapters: Sequence[OpenAdapter]
    prepared: Checkpoint
    opening: OpenCall | None
    allow_missing: Collection[str] = ()
    allow_values: Collection[str] = ()
    versions: Mapping[str, TensorVersion] = field(default_factory=dict)


class _Record:
    """An attribute of the module, so that a copy of the model has it too."""

    def __init__(self, module: nn.Module | None, state: LoadState | None) -> None:
        """A shallow copy may outlive the `module`."""
        self.module = (lambda: None) if module is None else weakref.ref(module)
        self.state = state
        _RECORDS.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Record:
        state = self.state and replace(self.state, versions={})
        original = self.module()
        return _Record(memo.get(id(original), original), state)

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        """A pickle gets no path or token, and needs no shardload. It says if it has adapters."""
        return bool, (self.has_adapters,)

    @property
    def has_adapters(self) -> bool:
        return bool(self.state and self.state.adapters)


_ATTRIBUTE = "_shardload_state"
_RECORDS: weakref.WeakSet[_Record] = weakref.WeakSet()


def state_of(model: nn.Module) -> LoadState | None:
    record = _record_of(model)
    return record.state if isinstance(record, _Record) else None


def set_state(model: nn.Module, state: LoadState | None) -> None:
    model = _unwrapped(model)
    if isinstance(record := vars(model).get(_ATTRIBUTE), _Record):
        record.state = state  # A shallow copy shares the record, as it does the parameters.
    else:
        vars(model)[_ATTRIBUTE] = _Record(model, state)


def forget_adapters(model: nn.Module) -> None:
    """All its weights were replaced, so the loads of its parts and containers are out of date."""
    for attributes in map(vars, modules_of(model)):
        if (record := attributes.get(_ATTRIBUTE)) is True:
            del attributes[_ATTRIBUTE]
        elif isinstance(record, _Record) and record.state:
            record.state = replace(record.state, adapters=(), versions={})
    for whole in _with_adapters():
        if _record_of(whole) is not _record_of(model) and model in whole.modules():
            vars(whole)[_ATTRIBUTE] = True  # Some of its weights have its adapters, and some not.


def has_unknown_adapters(model: nn.Module) -> bool:
    """Whether adapters were merged by a load that `state_of` does not describe.

    That is the load of an unpickled model, of a part of this one, or of one that contains it.
    """
    own = _unwrapped(model)
    modules = set(modules_of(own))
    return any(vars(module).get(_ATTRIBUTE) is True for module in modules) or any(
        _record_of(other) is not _record_of(own) and not modules.isdisjoint(other.modules())
        for other in _with_adapters()
    )


def _with_adapters() -> list[nn.Module]:
    modules = (record.module() for record in list(_RECORDS) if record.has_adapters)
    return [module for module in modules if module is not None]


def _record_of(model: nn.Module) -> object:
    return vars(_unwrapped(model)).get(_ATTRIBUTE)


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside such a wrapper as that of torch.compile, which has the same names."""
    inner = next((model._modules[name] for name in WRAPPERS if name in model._modules), None)
    return model if inner is None else _unwrapped(inner)


def version_of(tensor: torch.Tensor) -> TensorVersion:
    """Changes when torch replaces a tensor's memory or writes to it, unless through `.data`."""
    address = id(tensor) if isinstance(tensor, Packed) else tensor.data_ptr()
    return address, 0 if tensor.is_inference() else tensor._version


def versions_of(entries: StateEntries) -> dict[str, TensorVersion]:
    """Of the tensors that the entries hold now. torch counts no writes to a DTensor's shard."""
    plain = (entry for entry in entries.by_name.values() if entry.dtensor is None)
    return {entry.name: version_of(getattr(entry.module, entry.attribute)) for entry in plain}


@dataclass(frozen=True, repr=False)  # The source and the options may hold secrets.
class OpenCall:
    """A call of `open_checkpoint`. While its files stay as they were, it need not be repeated."""

    source: str
    options: Mapping[str, Any]
    folders: Mapping[Path, Mapping[str, Identity]]

    @classmethod
    def of(cls, source: Source, options: Mapping[str, Any], result: Checkpoint) -> OpenCall | None:
        if isinstance(source, Checkpoint) or result.folder.path is None:
            return None
        if isinstance(result.folder, DescribedFolder):  # Its config lies where nothing is watched.
            return None
        local = (file.path.parent for file in result.files if isinstance(file, LocalFile))
        folders = {path: identities_in(path) for path in {result.folder.path, *local}}
        return cls(os.fspath(source), dict(options), folders)

    def repeats(self, source: Source, options: Mapping[str, Any], result: Checkpoint) -> bool:
        """Whether opening `source` now would give `result` again."""
        if self != OpenCall.of(source, options, result) or fallback_notes(result.folder):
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
