"""A checkpoint: names mapped to lazy tensors, with what is known about where they came from."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardload.loader.core import surgery
from shardload.loader.core.contents import Contents
from shardload.loader.core.patterns import as_patterns, matches
from shardload.loader.core.report import warn_of
from shardload.loader.core.values import LazyTensor

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Contents):
    """A read-only mapping from names to lazy tensors. `open_checkpoint` makes one.

    It holds no file open, and is accepted wherever a source is. Its methods return another
    checkpoint and read no tensor, `save` aside.
    """

    def __repr__(self) -> str:
        return f"<Checkpoint {self.source!r}: {len(self)} tensors in {len(self.files)} files>"

    def select(self, prefix: str) -> Checkpoint:
        """The sub-model whose names start with `prefix`, in whole dotted parts, without it."""
        return surgery.select(self, prefix)

    def ignore(self, *patterns: str | Iterable[str]) -> Checkpoint:
        """Without the tensors that a name, a prefix of whole dotted parts or a glob matches."""
        listed = [pattern for given in patterns for pattern in as_patterns(given)]
        return surgery.without(self, {name for name in self if matches(name, listed)})

    def rename(self, renaming: surgery.Renaming) -> Checkpoint:
        """Map names or prefixes to new ones, the longest first. The prefix "" fits every name.

        A function gets each name, and returns the new one, or None to drop the tensor.
        """
        return surgery.rename(self, renaming)

    def overlay(self, other: Source, *, allow_new: bool = False) -> Checkpoint:
        """With the tensors of `other`, a partial checkpoint, in place of those of the same name."""
        from shardload.loader.formats import open_checkpoint

        return surgery.overlay(self, open_checkpoint(other), allow_new)

    def resize_vocab(
        self, size: int, *, names: str | Iterable[str] = (), keep: int | None = None
    ) -> Checkpoint:
        """Cut the embedding and the head to `size` rows, or pad them with zeros.

        `names` has patterns for tables with unusual names. With `keep`, only so many old rows
        stay. The config's `vocab_size` follows.
        """
        return surgery.resize_vocab(self, size, as_patterns(names), keep)

    def join(self, name: str, parts: Iterable[str | LazyTensor]) -> Checkpoint:
        """With a tensor `name` that has the rows of `parts`. Parts given by name are used up."""
        return surgery.join(self, name, [parts] if isinstance(parts, str) else list(parts))

    def with_config(self, config: Mapping[str, Any]) -> Checkpoint:
        """With another content of config.json, which trainer files lack."""
        return dataclasses.replace(self, config=dict(config))

    def save(
        self,
        output: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        max_shard_bytes: int | None = None,
        overwrite: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[str]:
        """Write a folder of indexed safetensors, config and tokenizer, whole or not at all.

        `dtype` casts the floats, and dequantizes. Returns the paths within the folder.
        """
        from shardload.loader.writing import save

        files, notes = save(self, output, dtype, max_shard_bytes, overwrite, progress)
        warn_of(notes)
        return files


Source = str | os.PathLike[str] | Checkpoint
