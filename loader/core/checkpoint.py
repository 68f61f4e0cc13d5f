"""A checkpoint: names mapped to lazy tensors, and the edits that give another checkpoint."""

from __future__ import annotations

import functools
import os
from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    ValuesView,
)
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardload.loader.core.config import JsonObject, text_settings, with_setting
from shardload.loader.core.dtypes import PLAIN_FLOATS, ElementType, cast_problem
from shardload.loader.core.errors import (
    CheckpointError,
    NameFinder,
    UsageError,
    quote,
    quote_some,
    redacted,
    refuse_if,
)
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.names import as_patterns, dotted, matches, may_be_table
from shardload.loader.core.report import Note, warn_of
from shardload.loader.core.values import (
    Computed,
    LazyTensor,
    MeanRow,
    Shape,
    Stored,
    replaced,
)
from shardload.loader.core.views import concatenate

if TYPE_CHECKING:
    import torch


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
    lacks: tuple[str, ...] = ()
    """The extra state that a model's modules have asked it for in vain."""
    adapter_files: tuple[ByteSource, ...] = ()
    """Those of `files` that adapters have brought."""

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

    def items(self) -> ItemsView[str, LazyTensor]:
        return self.tensors.items()  # Mapping's own would make a call for each tensor.

    def values(self) -> ValuesView[LazyTensor]:
        return self.tensors.values()

    @functools.cached_property
    def experts_apart(self) -> tuple[list[str], dict[str, list[str]]]:
        """The other names, and those of single experts by their last two parts."""
        others: list[str] = []
        experts: dict[str, list[str]] = {}
        for name in self.tensors:
            number, _, ending = name.rpartition(".experts.")[2].partition(".")
            is_expert = number.isdigit() and ending.count(".") == 1 and ".experts." in name
            (experts.setdefault(ending, []) if is_expert else others).append(name)
        return others, experts


Renaming = Mapping[str, str] | Callable[[str], str | None]

_Checkpoint = TypeVar("_Checkpoint", bound=Contents)


def derived(
    checkpoint: _Checkpoint,
    tensors: Mapping[str, LazyTensor],
    notes: Iterable[Note] = (),
    files: Iterable[ByteSource] = (),
) -> _Checkpoint:
    """The result of a transformation, which adds its own notes and files."""
    return replace(
        checkpoint,
        tensors=tensors,
        notes=(*checkpoint.notes, *notes),
        files=tuple(dict.fromkeys((*checkpoint.files, *files))),
    )


def names_in(checkpoint: Contents, file: ByteSource) -> set[str]:
    """The tensors that are made, wholly or in part, from `file`."""
    return {
        name
        for name, value in checkpoint.items()
        if any(part.file is file for part in value.stored_parts())
    }


def select(checkpoint: _Checkpoint, prefix: str) -> _Checkpoint:
    if not prefix:
        return checkpoint
    prefix = dotted(prefix)
    tensors, notes = {}, []
    for name, value in checkpoint.tensors.items():
        if name.startswith(prefix):
            tensors[name.removeprefix(prefix)] = value
            notes.append(Note("renamed", name, f"the prefix {prefix} is removed"))
        else:
            notes.append(Note("skipped", name, f"outside the prefix {prefix}"))
    if not tensors:
        raise CheckpointError(
            f"no name in {checkpoint.source} starts with {quote(prefix)}; "
            f"they start with {quote_some(_prefixes_like(checkpoint, prefix))}"
        )
    return derived(checkpoint, tensors, notes)


def _prefixes_like(names: Collection[str], prefix: str) -> list[str]:
    """Prefixes that end as `prefix` does, then those of one part."""
    deeper = (name[: at + 1 + len(prefix)] for name in names if (at := name.find(f".{prefix}")) > 0)
    first_parts = ("".join(name.partition(".")[:2]) for name in names)
    return list(dict.fromkeys((*deeper, *first_parts)))


def without(checkpoint: _Checkpoint, names: Collection[str]) -> _Checkpoint:
    tensors = {name: value for name, value in checkpoint.tensors.items() if name not in names}
    notes = [Note("skipped", name, "ignored, as asked") for name in checkpoint if name in names]
    return derived(checkpoint, tensors, notes)


def rename(checkpoint: _Checkpoint, renaming: Renaming) -> _Checkpoint:
    new_name = renaming if callable(renaming) else _by_longest_prefix(checkpoint, renaming)
    tensors, notes, problems = {}, [], []
    old_names: dict[str, str] = {}
    for name, value in checkpoint.tensors.items():
        new = new_name(name)
        if new is None:
            notes.append(Note("skipped", name, "the renaming drops it"))
            continue
        if new in tensors:
            problems.append(f"{quote(old_names[new])} and {quote(name)} both become {quote(new)}")
        elif new != name:
            notes.append(Note("renamed", name, f"to {new}"))
        tensors[new], old_names[new] = value, name
    refuse_if(problems, f"renaming would lose tensors of {checkpoint.source}; ignore one of each")
    return derived(checkpoint, tensors, notes)


def _by_longest_prefix(checkpoint: Contents, mapping: Mapping[str, str]) -> Callable[[str], str]:
    table = {old.removesuffix("."): new.removesuffix(".") for old, new in mapping.items()}
    unused = dict.fromkeys(table)
    renamed = {}
    for name in checkpoint:
        parts = name.split(".")
        heads = (".".join(parts[:count]) for count in range(len(parts), -1, -1))
        if found := [head for head in heads if head in table]:
            rest = name.removeprefix(found[0]).removeprefix(".")
            renamed[name] = ".".join(filter(None, (table[found[0]], rest))) or name
            for head in found:
                unused.pop(head, None)
    refuse_if(_absent(unused, checkpoint), f"{checkpoint.source} cannot be renamed")
    return lambda name: renamed.get(name, name)


def _absent(names: Collection[str], checkpoint: Contents) -> list[str]:
    if not names:
        return []
    finder = NameFinder(checkpoint)
    return [
        f"{quote(name)} is not in {checkpoint.source}"
        + (f"; the nearest name is {quote(nearest)}" if (nearest := finder.nearest(name)) else "")
        for name in names
    ]


def overlay(base: _Checkpoint, top: Contents, allow_new: bool) -> _Checkpoint:
    new_names = [name for name in top if name not in base]
    problems = [
        f"{problem}. Ignore or rename it, or allow new names (allow_new, --allow-new)"
        for problem in _absent(() if allow_new else new_names, base)
    ]
    successors: dict[object, dict[object, str]] = {}
    for name, value in top.tensors.items():
        if name in base:
            successors.setdefault(tie_key(base[name]), {}).setdefault(tie_key(value), name)
            if problem := _replacement_problem(base[name], value):
                problems.append(f"{quote(name)} {problem}")
    taken = {name: name for name in top}
    # Names that share their bytes in the base were one parameter, so they change together.
    for name, value in base.tensors.items():
        if name not in top and (sources := [*successors.get(tie_key(value), {}).values()]):
            taken[name] = sources[0]
            if len(sources) > 1:
                problems.append(
                    f"{quote(name)} is tied in the base to {quote_some(sources)}, which the "
                    "overlay stores apart, so it could follow either; ignore it in the base"
                )
    refuse_if(problems, f"{top.source} does not fit on {base.source}")

    reason = f"the copy in {base.source}: {top.source} replaces it"
    notes = [*top.notes, *(Note("skipped", name, reason) for name in taken if name in base)]
    tensors = {**base.tensors, **{name: top[source] for name, source in taken.items()}}
    return derived(base, tensors, notes, top.files)


def _replacement_problem(old: LazyTensor, new: LazyTensor) -> str | None:
    if new.shape != old.shape:
        cure = "; for another vocabulary, resize the base first (resize_vocab, --vocab-size)"
        return f"has the shape {list(new.shape)}, but {list(old.shape)} in the base" + cure * (
            new.shape[1:] == old.shape[1:]
        )
    if cast_problem(new.element, old.element):
        return f"is {new.element.name}, but {old.element.name} in the base"
    return None


def tie_key(value: LazyTensor) -> object:
    """Equal for two names of one tensor. Empty ones may share an offset without being tied."""
    if isinstance(value, Stored) and value.numel():
        return value.identity
    return id(value)


def resize_vocab(
    checkpoint: _Checkpoint, size: int, patterns: Sequence[str], keep: int | None, fill: str
) -> _Checkpoint:
    if fill not in ("mean", "zeros"):
        raise UsageError(f"new rows cannot be filled with {quote(fill)}; give mean or zeros")
    if size < 1:
        raise UsageError(f"a vocabulary cannot have {size} rows")
    if keep is not None and not 0 <= keep <= size:
        raise UsageError(f"a vocabulary cannot have {size} rows, of which {keep} are kept")
    names = _vocabulary_tables(checkpoint, patterns)
    rows = checkpoint[names[0]].shape[0]
    if keep is not None and keep > rows:
        raise CheckpointError(f"{quote(names[0])} has {rows} rows, so {keep} cannot be kept")
    kept = min(rows, size) if keep is None else keep
    tensors, notes = dict(checkpoint.tensors), []
    resized: dict[object, LazyTensor] = {}  # Tied names stay one tensor.
    for name in names:
        value = checkpoint[name]
        parts = [value.narrow(0, 0, kept)]
        if kept < rows:
            notes.append(Note("skipped", name, f"rows from {kept} on are cut, as asked"))
        if kept < size:
            # A head's mean row gives the mean of the old logits, which cannot beat the best.
            recipe = MeanRow(parts[0]) if fill == "mean" and kept else Zeros(value.element)
            padding = replaced(value.shape, 0, size - kept)
            parts.append(Computed.whole(recipe, padding, value.element))
        tensors[name] = resized.setdefault(tie_key(value), concatenate(parts))
    config = checkpoint.config
    # A config borrowed from a base model has that model's size. Named tables may be other ones.
    if config and ("vocab_size" in config or text_settings(config) is not config):
        stated = (config | text_settings(config)).get("vocab_size")
        if not patterns or stated == rows:
            config = with_setting(config, "vocab_size", size)
    return derived(replace(checkpoint, config=config), tensors, notes)


def _vocabulary_tables(checkpoint: Contents, patterns: Sequence[str]) -> list[str]:
    if patterns:
        unmatched = [p for p in patterns if not any(matches(name, [p]) for name in checkpoint)]
        refuse_if(_absent(unmatched, checkpoint), "the vocabulary cannot be resized")
        names = [name for name in checkpoint if matches(name, patterns)]
    else:
        names = list(filter(may_be_table, checkpoint))
    rows = {checkpoint[name].shape[:1] for name in names}
    if len(rows) != 1 or () in rows:
        found = [f"{name} {list(checkpoint[name].shape)}" for name in names]
        raise CheckpointError(
            f"{checkpoint.source} has no one vocabulary to resize (found: "
            f"{quote_some(found) or 'no table'}); name its embedding and head with names="
        )
    refuse_if(
        [quote(name) for name in names if checkpoint[name].element not in PLAIN_FLOATS],
        "quantized tables cannot be resized; convert the checkpoint with a dtype first",
    )
    return names


@dataclass(frozen=True)
class Zeros:
    element: ElementType

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return ()

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        import torch

        return torch.zeros(shape, dtype=self.element.dtype, device=device)


def join(checkpoint: _Checkpoint, name: str, parts: Sequence[str | LazyTensor]) -> _Checkpoint:
    if not parts or not all(isinstance(part, str | LazyTensor) for part in parts):
        raise UsageError(f"give {quote(name)} parts that are names or tensors of a checkpoint")
    heading = f"{quote(name)} cannot be joined"
    consumed = dict.fromkeys(part for part in parts if isinstance(part, str))
    refuse_if(_absent([part for part in consumed if part not in checkpoint], checkpoint), heading)
    if name in checkpoint and name not in consumed:
        raise CheckpointError(f"{heading}: {checkpoint.source} has that name; ignore it first")
    values = [checkpoint[part] if isinstance(part, str) else part for part in parts]
    first = values[0]
    if any(
        not value.shape
        or value.shape[1:] != first.shape[1:]
        or cast_problem(value.element, first.element)
        for value in values
    ):
        found = ", ".join(f"{value.element.name} {list(value.shape)}" for value in values)
        raise CheckpointError(f"{heading}: its parts must differ only in their rows, not {found}")
    tensors = {other: value for other, value in checkpoint.items() if other not in consumed}
    tensors[name] = concatenate(values)
    notes = [Note("renamed", part, f"joined into {name}") for part in consumed]
    files = (stored.file.whole_file for stored in tensors[name].stored_parts())
    return derived(checkpoint, tensors, notes, files)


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
        return select(self, prefix)

    def ignore(self, *patterns: str | Iterable[str]) -> Checkpoint:
        """Without the tensors that a name, a prefix of whole dotted parts or a glob matches."""
        listed = [pattern for given in patterns for pattern in as_patterns(given)]
        return without(self, {name for name in self if matches(name, listed)})

    def rename(self, renaming: Renaming) -> Checkpoint:
        """Map names or prefixes to new ones, the longest first. The prefix "" fits every name.

        A function gets each name, and returns the new one, or None to drop the tensor.
        """
        return rename(self, renaming)

    def overlay(self, other: Source, *, allow_new: bool = False) -> Checkpoint:
        """With the tensors of `other`, a partial checkpoint, in place of those of the same name."""
        from shardload.loader.formats.opening import open_checkpoint

        return overlay(self, open_checkpoint(other), allow_new)

    def resize_vocab(
        self,
        size: int,
        *,
        names: str | Iterable[str] = (),
        keep: int | None = None,
        fill: str = "mean",
    ) -> Checkpoint:
        """Cut the embedding and the head to `size` rows, or pad them with their mean row.

        `names` has patterns for tables with unusual names. With `keep`, only so many old rows
        stay. `fill="zeros"` pads with zeros instead. The config's `vocab_size` follows.
        """
        return resize_vocab(self, size, as_patterns(names), keep, fill)

    def join(self, name: str, parts: Iterable[str | LazyTensor]) -> Checkpoint:
        """With a tensor `name` that has the rows of `parts`. Parts given by name are used up."""
        return join(self, name, [parts] if isinstance(parts, str) else list(parts))

    def with_config(self, config: Mapping[str, Any]) -> Checkpoint:
        """With another content of config.json, which trainer files lack."""
        return replace(self, config=dict(config))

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
        from shardload.loader.tools.convert import save

        files, notes = save(self, output, dtype, max_shard_bytes, overwrite, progress)
        warn_of(notes)
        return files


Source = str | os.PathLike[str] | Checkpoint
