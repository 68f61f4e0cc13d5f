"""The steps of a merge: apply the adapters, write, read back."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Unpack

import torch

from shardload.loader.adapters import vocabulary
from shardload.loader.adapters.source import tokenizer_folder
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.core.report import Note
from shardload.loader.core.values import Computed, LazyTensor, Shape
from shardload.loader.formats import OpenOptions, open_checkpoint
from shardload.loader.formats.pipeline import Pipeline
from shardload.loader.prepare import Adapters, Layout, open_adapters
from shardload.loader.writing.merging.files import copy_small_files, write_weights
from shardload.loader.writing.merging.layout import adapted_as_stored
from shardload.loader.writing.merging.validation import TensorChange, have_same_bytes, validate
from shardload.loader.writing.output import atomic_folder, files_under, read_back
from shardload.loader.writing.pipeline import write_folders
from shardload.loader.writing.safetensors import counting
from shardload.loader.writing.targets import Target


@dataclass(frozen=True)
class MergeReport:
    files: list[str]
    changes: list[TensorChange]
    """One for each tensor that an adapter targets."""
    untouched: int
    """How many other tensors there are. All were read back, and have the base's bits."""
    notes: list[Note]


def merge(
    source: str | os.PathLike[str],
    adapters: Adapters,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
    layout: Layout | None = None,
    **options: Unpack[OpenOptions],
) -> MergeReport:
    """`output` appears only once all of it has been written, read back and found right."""
    base = open_checkpoint(source, **options)
    opened = open_adapters(adapters, options)
    if not opened:
        raise UsageError("there is nothing to merge; give an adapter with --adapter")
    merged = _in_base_dtypes(base, _with_tie_settled(base, adapted_as_stored(base, opened, layout)))
    notes = list(merged.notes)
    tokenizer = tokenizer_folder(base, opened)
    if tokenizer is not base.folder:
        notes.append(Note("skipped", "the base's tokenizer", f"that of {tokenizer} is copied"))
    total = sum(value.nbytes for value in merged.values())
    advance = counting(progress, total)
    written: dict[str, LazyTensor] = {}

    def write_model(model: Checkpoint, folder: Target) -> None:
        if isinstance(base, Pipeline):
            original, prefix, tokens = base.components()[folder.name], f"{folder.name}.", None
        else:
            original, prefix, tokens = base, "", tokenizer
        copy_small_files(model, tokens or model.folder, folder)
        result = read_back(write_weights(original, model, folder, advance))
        written.update((prefix + name, value) for name, value in result.items())

    with atomic_folder(
        output, overwrite=overwrite, inputs=merged.files, needed_bytes=total, notes=notes
    ) as draft:
        write_folders(merged, draft, write_model)
        changes = validate(base, merged, written)
        files = files_under(draft)
    if not any(change.changed for change in changes):
        reason = "no value changed: the adapter is untrained, or its scale or alpha is too small"
        notes.append(Note("warning", ", ".join(map(str, opened)), reason))
    return MergeReport(files, changes, len(merged) - len(changes), notes)


def _with_tie_settled(base: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """An adapter may bring the table under both names. A loader compares them; a file must say."""
    tie = vocabulary.find_tie(base)
    if not tie or not tie.head:
        return merged
    embedding, head = merged.get(tie.inputs[0]), merged.get(tie.head)
    if embedding is None or head is None or head is base.get(tie.head):
        return merged
    if not have_same_bytes({tie.head: embedding}, {tie.head: head}):
        config = merged.config and vocabulary.untied(base, merged.config)
        return dataclasses.replace(merged, config=config)
    # Different edits came to the same values, so all that said "untied" is taken back.
    config = base.config
    if config and embedding.shape != tie.stored.shape:
        config = vocabulary.with_setting(config, "vocab_size", embedding.shape[0])
    kept = {name: value for name, value in merged.items() if name in base}
    notes = tuple(note for note in merged.notes if note[:2] != ("renamed", tie.head))
    return dataclasses.replace(merged, tensors=kept, config=config, notes=notes)


def _in_base_dtypes(base: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """Adapters often keep whole tensors in float32, whatever the base has."""
    tie = vocabulary.find_tie(base)
    tensors = dict(merged)
    for name, value in merged.items():
        element = (base[name] if name in base or not tie else tie.stored).element
        if value.element is not element:
            tensors[name] = Computed.whole(_Unchanged(value), value.shape, element)
    return dataclasses.replace(merged, tensors=tensors)


@dataclass(frozen=True)
class _Unchanged:
    """Under another declared dtype, this is a cast."""

    value: LazyTensor

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.value.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0]
