"""The steps of a merge: apply the adapters, write, read back."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch

from shardload.loader.adapters import vocabulary
from shardload.loader.adapters.prepare import (
    Adapters,
    ToModelLayout,
    adapted,
    adapted_under_either_naming,
    open_adapters,
)
from shardload.loader.adapters.source import OpenAdapter, tokenizer_folder
from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.config import JsonObject, read_json, with_setting
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError, UsageError, quote_some
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, blocks
from shardload.loader.formats import safetensors
from shardload.loader.formats.components import Pipeline
from shardload.loader.formats.families import MISTRAL_PARAMS
from shardload.loader.formats.opening import OpenOptions, open_checkpoint
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.formats.torch_file.weights import is_torch_file
from shardload.loader.storage.sources import name_within, open_file
from shardload.loader.tools.carrying import TEMPLATES, Carried, carried
from shardload.loader.tools.convert import copy_files, left_behind, write_folders
from shardload.loader.tools.merge_validation import TensorChange, cast, have_same_bytes, validate
from shardload.loader.tools.output import atomic_folder, files_under, read_back
from shardload.loader.tools.writers import (
    Advance,
    OutputPath,
    counting,
    write_file,
    write_json,
    write_shards,
    write_state_dict,
)

_INDEX = re.compile(r"[^.].*\.index(\.\w+)?\.json")
_OF_THE_TOKENIZER = re.compile(
    rf"{TEMPLATES}/.*|(?!audio_|.*(/|\.py$)).*(token|vocab|merges|tekken|chat_template|\.model).*"
)
_ONLY_THE_BASE_S = re.compile(r"(generation|.*quant.*)_config\.json|(LICEN[CS]E|NOTICE).*")


def write_weights(
    base: Checkpoint, merged: Checkpoint, target: OutputPath, advance: Advance
) -> OutputPath:
    """Returns the path that opens them."""
    if base.export or base.sharded_as:
        # It has been dequantized and renamed, or put together, so it becomes an ordinary component.
        is_diffusers = "model_type" not in (merged.config or {})
        stem = "diffusion_pytorch_model" if is_diffusers else "model"
        write_shards(target, merged, stem=stem, advance=advance)
        return target

    homes = {name: _file_of(value) for name, value in base.items()}
    last = next(reversed(homes.values()))
    shards: dict[ByteSource, dict[str, LazyTensor]] = {}
    for name, value in merged.items():
        shards.setdefault(homes.get(name, last), {})[name] = value  # A head that was tied is new.
    names = {file: name_within(base.folder, file) for file in shards}
    for file, tensors in shards.items():
        path = target / names[file]
        path.parent.mkdir(parents=True, exist_ok=True)
        start = file.read(0, SNIFFED_BYTES)
        if not safetensors.is_header(start) and is_torch_file(start):
            write_state_dict(path, tensors, advance)
        elif safetensors.is_header(start) or path.name.endswith(".safetensors"):
            write_file(path, tensors, metadata=base.metadata, advance=advance)
        else:
            raise CheckpointError(
                f"{file} is in a format that cannot be written; run `shardload convert` on it first"
            )

    index_name, index = _index_of(base.folder, set(names.values()))
    if index_name is None:
        return path if len(shards) == 1 else target
    stated = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    sizes = {"total_size": sum(value.nbytes for value in merged.values())}
    if "total_parameters" in stated:
        sizes["total_parameters"] = sum(value.numel() for value in merged.values())
    owners = {name: names[file] for file, tensors in shards.items() for name in tensors}
    write_json(target / index_name, {"metadata": {**stated, **sizes}, "weight_map": owners})
    return target / index_name


def _file_of(value: LazyTensor) -> ByteSource:
    return next(value.stored_parts()).file.whole_file


def _index_of(folder: Folder, files: set[str]) -> tuple[str | None, JsonObject]:
    """Among the indexes of a folder's formats and variants, the one that lists `files`."""
    wanted = {Path(name).name for name in files}
    for name in filter(_INDEX.fullmatch, folder.names()):
        try:
            index = read_json(open_file(folder, name), MAX_INDEX_BYTES)
        except CheckpointError:
            continue  # The base was opened, so this is not its index.
        listed = index.get("weight_map")
        entries = set(map(str, listed.values())) if isinstance(listed, dict) else ()
        if {Path(entry.strip().replace("\\", "/")).name for entry in entries} == wanted:
            return name, index
    return None, {}


def _with_companions_of(
    adapters: Sequence[OpenAdapter], base: Checkpoint, files: Carried
) -> Carried:
    """What was saved with an adapter, such as a processor or a pooling, replaces the base's."""
    tokenizer = tokenizer_folder(base, adapters)
    for folder in (adapter.folder for adapter in adapters if adapter.has_own_folder):
        theirs = {p: f for p, f in carried(folder).items() if not _ONLY_THE_BASE_S.fullmatch(p)}
        # Files of two tokenizers must not mix: one's tokenizer.json would hide the other's tokens.
        loser = files if folder is tokenizer else theirs
        for path in list(filter(_OF_THE_TOKENIZER.fullmatch, loser)):
            del loser[path]
        files |= theirs
    return files


def _is_consolidated(file: ByteSource) -> bool:
    return os.path.basename(str(file)).startswith("consolidated")


def adapted_as_stored(
    base: Checkpoint, adapters: Sequence[OpenAdapter], layout: ToModelLayout | None
) -> Checkpoint:
    """Loading the result gives the weights that loading `base` with the adapters gives."""
    try:
        in_memory = layout(base) if layout else base
    except CheckpointError:  # No model can be built for it, so the files' names are all there is.
        in_memory = base
    expected, fitting = adapted_under_either_naming(in_memory, base, adapters)
    if layout is None or fitting is base:
        return expected
    changed = {name: value for name, value in expected.items() if value is not in_memory.get(name)}

    uses = Counter(map(id, base.values()))
    homes = {id(value): name for name, value in base.items() if uses[id(value)] == 1}
    if all(id(in_memory.get(name)) in homes for name in changed):  # At most renamed.
        tensors = {homes[id(in_memory[name])]: value for name, value in changed.items()}
        notes = expected.notes[len(in_memory.notes) :]
        result = derived(base, {**base.tensors, **tensors}, notes, expected.files)
        return dataclasses.replace(result, config=expected.config)

    rearranged = [name for name in changed if id(in_memory.get(name)) not in homes]
    refusal = CheckpointError(
        f"{base.source} stores {quote_some(rearranged, 2)} in another layout than the model has, "
        "and merge cannot write the adapter's change in that one; load the base with the adapter"
    )
    try:
        result = adapted(base, adapters)
        loaded = layout(result)
    except CheckpointError as error:
        raise refusal from error
    if not all(name in loaded and _agree(loaded[name], expected[name]) for name in expected):
        raise refusal
    return result


def _agree(one: LazyTensor, other: LazyTensor) -> bool:
    """But for the order of a sum, which may change the last bit."""
    if one is other or one.key() == other.key():
        return True
    if one.shape != other.shape:
        return False
    for start, shape in blocks(one.shape):
        left, right = (side.crop(start, shape).read() for side in (one, other))
        step = torch.finfo(left.dtype).eps if left.is_floating_point() else 0
        left, right = left.float(), right.float()
        if not torch.allclose(left, right, step, 1e-5 * float(right.abs().max()), equal_nan=True):
            return False
    return True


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
    layout: ToModelLayout | None = None,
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

    def write_model(model: Checkpoint, companions: Carried, folder: OutputPath) -> None:
        if isinstance(base, Pipeline):
            original, prefix = base.components()[folder.name], f"{folder.name}."
        else:
            original, prefix = base, ""
            companions = _with_companions_of(opened, base, companions)
        if MISTRAL_PARAMS in model.folder.names() and any(map(_is_consolidated, original.files)):
            companions[MISTRAL_PARAMS] = model.folder, MISTRAL_PARAMS
        copy_files(companions, folder, model.config)
        result = read_back(write_weights(original, model, folder, advance))
        written.update((prefix + name, value) for name, value in result.items())

    with atomic_folder(
        output, overwrite=overwrite, inputs=merged.files, needed_bytes=total, notes=notes
    ) as draft:
        write_folders(merged, draft, write_model)
        changes = validate(base, merged, written)
        files = files_under(draft)
    notes += left_behind(base.folder, files)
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
        config = with_setting(config, "vocab_size", embedding.shape[0])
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
            tensors[name] = cast(value, element)
    return dataclasses.replace(merged, tensors=tensors)
