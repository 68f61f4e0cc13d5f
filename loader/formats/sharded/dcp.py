"""torch.distributed.checkpoint: a pickle `.metadata` says where each tensor's chunks lie."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.errors import MAX_HEADER_BYTES, CheckpointError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, InMemory, read_whole, refuse_placeholder
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.formats import safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES, Merged, require_one_step
from shardload.loader.formats.sharded.pieces import (
    Pieces,
    SavedPiece,
    blaming,
    count_of,
    fields_of,
    is_a,
    joined,
    lacks_files,
    list_of,
    named,
    shape_of,
    step_in,
)
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC
from shardload.loader.formats.torch_file.pickles import (
    Call,
    Damaged,
    Global,
    PickleBudget,
    read_pickle,
    safe_key,
)
from shardload.loader.formats.torch_file.tensors import (
    Unsupported,
    element_named,
    is_tensor,
    read_zip,
    view_of,
)
from shardload.loader.formats.torch_file.weights import find_weights
from shardload.loader.formats.weight_files import path_inside
from shardload.loader.storage.ranges import Range, Window, read_at_once
from shardload.loader.storage.sources import open_file

# Where the values of DCP's chunks lie. Each chunk is a whole zip of torch.save, within a file.
# The metadata tells neither where in its zip the values start, nor their strides. The zip's first
# bytes do, and they are the same for chunks of one form. So those bytes are read for every chunk,
# and only one zip of each form is parsed.

_HEAD_BYTES = 1024  # The values start at about byte 700.
_NOWHERE = InMemory("an empty chunk", memoryview(b""))


class ChunkRange(NamedTuple):
    path: str
    offset: int
    length: int


class Chunk(NamedTuple):
    name: str
    start: Shape
    shape: Shape
    element: ElementType
    place: ChunkRange | None
    """None if it is empty."""


def views_of(
    chunks: Sequence[Chunk], files: Mapping[str, ByteSource]
) -> list[tuple[Stored, bytes]]:
    """Each with the first bytes of its values. The chunks lie within their files."""

    def head_of(place: ChunkRange) -> Range:
        return Range(files[place.path], place.offset, min(place.length, _HEAD_BYTES))

    heads = read_at_once(head_of(chunk.place) for chunk in chunks if chunk.place)
    forms: dict[tuple[object, ...], tuple[bytes, Stored]] = {}
    views = []
    for chunk in chunks:
        _, _, shape, element, place = chunk
        if place is None:
            views.append((Stored(_NOWHERE, 0, shape, row_major_strides(shape), element), b""))
            continue
        file, head, form = files[place.path], heads[head_of(place)], (shape, element, place.length)
        prefix, inner = forms.get(form) or (b"", None)
        if inner is None or len(prefix) < inner.offset or not head.startswith(prefix):
            with blaming(file, chunk.name):
                inner = _parsed(chunk, Window(Range(file, place.offset, place.length)), head)
            forms[form] = head[: inner.offset], inner
        view = Stored(file, place.offset + inner.offset, shape, inner.strides, element)
        views.append((view, head[inner.offset : inner.offset + element.size]))
    return views


def _parsed(chunk: Chunk, window: Window, head: bytes) -> Stored:
    """Its view of `window`."""
    if not head.startswith(ZIP_MAGIC):
        if safetensors.is_header(head):
            raise Unsupported(
                "was saved with FileSystemWriter's serialization_format SAFETENSORS; "
                "save it with the default, or with HuggingFaceStorageWriter"
            )
        raise Damaged(f"its chunk at {list(chunk.start)} is not where .metadata puts it")
    value, locate = read_zip(window, PickleBudget(window))
    if not is_tensor(value):
        raise Damaged(f"its chunk at {list(chunk.start)} is no tensor")
    view = view_of(value, locate)
    if view.file is not window:
        raise Damaged(f"its chunk at {list(chunk.start)} is compressed")
    if (view.shape, view.element) != (chunk.shape, chunk.element):
        raise Damaged(
            f"its chunk at {list(chunk.start)} is {view.element.name} {list(view.shape)}, but "
            f".metadata says {chunk.element.name} {list(chunk.shape)}"
        )
    return view


METADATA = ".metadata"

_MAX_STEPS = 50_000_000  # A chunk takes about 90, and 220 bytes.
_METADATA_OF_A_RANK = re.compile(r"__\d+\.metadata")
_STATE = ".state."  # Between the names of an optimizer and of a parameter.
_TENSOR = "a tensor of the metadata"  # No pickle can make this a call's name: it has no dot.

_Places = dict[tuple[str, Shape | None], ChunkRange]


@gc_paused()
def read(folder: Folder, key: str | None, config: JsonObject | None) -> Merged:
    file = _metadata_file(folder)
    data, budget = read_whole(file, MAX_HEADER_BYTES), PickleBudget(file, _MAX_STEPS)
    refuse_placeholder(file, data[:SNIFFED_BYTES])
    with blaming(file):
        metadata = fields_of(read_pickle(data, 0, budget).value, "its content")
        entries = named(metadata.get("state_dict_metadata"), "its list of tensors")
        state = _nested(entries, metadata.get("planner_data"), budget)
        weights, notes = find_weights(state, key, file, budget, _is_tensor)
        places = _places(metadata.get("storage_data"), budget)
    shapes, chunks = {}, []
    for name, call in weights.items():
        (stored_name,) = call.arguments
        with blaming(file, name):
            entry = fields_of(entries[stored_name], "its entry")
            shapes[name] = shape_of(entry.get("size"), "its shape")
            chunks += _chunks(name, stored_name, entry, places, budget)
    files = _files(folder, chunks)
    ends = _ends(places)
    _require_finished(folder, files, ends, chunks)
    tensors = {name: Pieces(shape, []) for name, shape in shapes.items()}
    for chunk, (view, _) in zip(chunks, views_of(chunks, files), strict=True):
        tensors[chunk.name].pieces.append(SavedPiece(chunk.start, view))
    with blaming(file):
        _require_apart(places)
        counters = _counters(entries, places, files, budget)
    refuse_if(
        [
            f"{quote(path)} has {own.size:,} bytes, but {METADATA} says {ends[path]:,}"
            for path, own in files.items()
            if own.size > ends[path]
        ],
        f"the files of {folder} disagree; take all from one save",
    )
    _require_one_step(counters, files)
    return Merged(joined(tensors, folder), (file, *files.values()), notes)


def _metadata_file(folder: Folder) -> ByteSource:
    names = folder.names()
    if f"{METADATA}.tmp" in names:
        raise CheckpointError(
            f"{folder} holds an unfinished save: {METADATA}.tmp is still there; "
            "let the save finish, or take an earlier one"
        )
    if METADATA in names:
        return open_file(folder, METADATA)
    if any(map(_METADATA_OF_A_RANK.fullmatch, names)):
        raise CheckpointError(
            f"{folder} was saved with use_collectives=False, so nothing says whether all ranks' "
            "files are there; load it in the trainer, and save it without that option"
        )
    raise CheckpointError(
        f"{folder} has .distcp files but no {METADATA}, which is written last; let the save "
        "finish. If this is a copy, copy that hidden file too"
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.name == _TENSOR


def _nested(entries: Mapping[str, Any], paths: Any, budget: PickleBudget) -> dict[Any, Any]:
    """The state as the trainer gave it. DCP joins the keys with dots, and notes where they met."""
    root: dict[Any, Any] = {}
    for name, entry in entries.items():
        path = paths.get(name) if isinstance(paths, dict) else None
        *parents, last = path if isinstance(path, tuple) and path else (name,)
        budget.spend(1 + len(parents))
        level: Any = root
        for parent in parents:
            level = level.setdefault(safe_key(parent), {}) if isinstance(level, dict) else None
        if not isinstance(level, dict) or safe_key(last) in level:
            raise Damaged(f"{quote(name)} lies where another entry does")
        is_tensor = is_a(entry, "TensorStorageMetadata")
        if not is_tensor and not is_a(entry, "BytesStorageMetadata"):
            raise Damaged(f"{quote(name)} is neither a tensor nor bytes")
        level[safe_key(last)] = Call(_TENSOR, (name,)) if is_tensor else None
    return root


def _places(table: Any, budget: PickleBudget) -> _Places:
    places: _Places = {}
    for key, value in fields_of(table, "its table of files").items():
        budget.spend(1)
        index, info = fields_of(key, "a chunk's name"), fields_of(value, "a chunk's place")
        name, start, path = index.get("fqn"), index.get("offset"), info.get("relative_path")
        if not isinstance(safe_key(name), str) or not isinstance(safe_key(path), str):
            raise Damaged("its table of files has an invalid name")
        if info.get("transform_descriptors"):
            raise Unsupported(
                "describes compressed or otherwise transformed chunks; load it in the trainer, "
                "and save it without extensions"
            )
        offset = count_of(info.get("offset"), "a chunk's offset")
        place = ChunkRange(str(path), offset, count_of(info.get("length"), "a chunk's length"))
        places[str(name), None if start is None else shape_of(start, "a chunk's start")] = place
    return places


def _chunks(
    name: str, stored_name: str, entry: Mapping[Any, Any], places: _Places, budget: PickleBudget
) -> list[Chunk]:
    element, chunks = _element(entry.get("properties")), []
    for listed in list_of(entry.get("chunks"), "its list of chunks"):
        budget.spend(10)
        fields = fields_of(listed, "a chunk")
        start = shape_of(fields.get("offsets"), "a chunk's start")
        shape = shape_of(fields.get("sizes"), "a chunk's shape")
        if (place := places.get((stored_name, start))) is None and 0 not in shape:
            raise Damaged(f"no file is named for its chunk at {list(start)}")
        chunks.append(Chunk(name, start, shape, element, None if 0 in shape else place))
    if not chunks:
        raise Damaged("it has no chunks")
    return chunks


def _element(properties: Any) -> ElementType:
    match properties:
        case Call(state=(Global(dtype), *_) | {"dtype": Global(dtype)}):
            return element_named(dtype)
    raise Damaged("its dtype is missing or invalid")


def _holders(chunks: list[Chunk]) -> dict[str, Chunk]:
    """Each file that has some of the model, with its last chunk."""
    placed = sorted((chunk.place, n) for n, chunk in enumerate(chunks) if chunk.place)
    return {place.path: chunks[n] for place, n in placed}


def _files(folder: Folder, chunks: list[Chunk]) -> dict[str, ByteSource]:
    """By their names in the metadata. A file with nothing but trainer state is not among them."""
    holders, present = _holders(chunks), set(folder.names())
    paths = {listed: path_inside(folder, listed) for listed in holders}
    refuse_if(
        [quote(listed) for listed, path in paths.items() if not path],
        f"the {METADATA} of {folder} points outside its checkpoint",
    )
    refuse_if(
        [
            f"{quote(path)} is missing, with a piece of {quote(holders[listed].name)}"
            for listed, path in paths.items()
            if path not in present and "/" not in path
        ],
        lacks_files(folder),
    )
    folder.fetch(list(paths.values()))
    return {listed: folder.file(path) for listed, path in paths.items()}


def _ends(places: _Places) -> dict[str, int]:
    return {place.path: place.offset + place.length for place in sorted(places.values())}


def _require_apart(places: _Places) -> None:
    """A chunk does not hold its name, so one with another's offset would get that one's values."""
    ordered = sorted((place, name) for (name, _), place in places.items())
    for (place, name), (following, other) in itertools.pairwise(ordered):
        if place.path == following.path and place.offset + place.length > following.offset:
            raise Damaged(f"{quote(name)} and {quote(other)} overlap in {quote(place.path)}")


def _require_finished(
    folder: Folder, files: Mapping[str, ByteSource], ends: Mapping[str, int], chunks: list[Chunk]
) -> None:
    """A save over an older one leaves the old metadata in place until its end."""
    if short := [path for path, file in files.items() if file.size < ends[path]]:
        holders = _holders(chunks)
        raise CheckpointError(
            f"the save in {folder} is unfinished, or its copy is; let it finish, or copy it again:",
            [
                f"{quote(path)} has {files[path].size:,} of {ends[path]:,} bytes, and should hold "
                f"a piece of {quote(holders[path].name)}"
                for path in short
            ],
        )


def _counters(
    entries: Mapping[str, Any],
    places: _Places,
    files: Mapping[str, ByteSource],
    budget: PickleBudget,
) -> list[Chunk]:
    """Those of Adam's scalars `step` that share a file with the model."""
    return [
        chunk
        for (name, start), place in places.items()
        if start == () and place.path in files and name.endswith(".step") and _STATE in f".{name}"
        for chunk in _chunks(name, name, fields_of(entries.get(name), "an entry"), places, budget)
        if chunk.place == place
    ]


def _require_one_step(counters: Sequence[Chunk], files: Mapping[str, ByteSource]) -> None:
    """The counter of a parameter that had no gradient lags, which is no fault.

    So an optimizer's counters tell a file's step only if there are several, and no file's differ.
    """
    found: dict[str, dict[ByteSource, list[int | None]]] = defaultdict(lambda: defaultdict(list))
    for chunk, (view, data) in zip(counters, views_of(counters, files), strict=True):
        optimizer = f".{chunk.name}".partition(_STATE)[0]
        found[f"{optimizer}{_STATE}*.step"[1:]][view.file].append(step_in(view, data))
    for name, by_file in found.items():
        if all(len(set(steps)) == 1 for steps in by_file.values()):
            require_one_step((f, {name: steps[0]}) for f, steps in by_file.items() if steps[1:])
