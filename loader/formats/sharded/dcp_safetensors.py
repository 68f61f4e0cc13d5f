"""What DCP's HuggingFaceStorageWriter leaves: safetensors files with each rank's pieces.

They record where each piece starts, but neither the whole shapes nor the number of ranks. So
without the last rank's file the tensors only seem smaller, which the config has to show.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardload.loader.core.config import JsonObject, text_settings
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, refuse_placeholder
from shardload.loader.core.names import is_embedding
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.formats.families import PERHAPS_PARTS
from shardload.loader.formats.safetensors import SHARD_OF_A_RANK, read_header, saved_offsets
from shardload.loader.formats.shard import SNIFFED_BYTES, Merged
from shardload.loader.formats.sharded.pieces import (
    Pieces,
    SavedPiece,
    joined,
    lacks_files,
    require_few_pieces,
    require_few_ranks,
)

_NAME = re.compile(SHARD_OF_A_RANK)


def read(folder: Folder, key: str | None, config: JsonObject | None) -> Merged | None:
    numbers = {m[0]: tuple(map(int, m.groups())) for m in map(_NAME.fullmatch, folder.names()) if m}
    folder.fetch(list(numbers))
    files, count = [folder.file(name) for name in numbers], 0
    found: dict[str, list[SavedPiece]] = defaultdict(list)
    for file in files:
        pieces = _pieces_in(file)
        if pieces is None and file is files[0]:
            return None  # Another tool's files, with such names.
        if pieces is None:
            raise CheckpointError(f"{file} does not say where its pieces belong; copy it again")
        require_few_pieces(count := count + len(pieces), folder)
        for name, piece in pieces.items():
            found[name].append(piece)
    if not files:
        return None
    if key is not None:
        raise UsageError(
            f"{folder} has safetensors files, which have no keys; use a prefix instead"
        )
    ranks = _count_ranks(folder, list(numbers.values()), next(iter(found), ""))
    tensors = joined({name: Pieces(_extent(own), own) for name, own in found.items()}, folder)
    return Merged(tensors, tuple(files), _check_last_rank(folder, tensors, found, config, ranks))


def _pieces_in(file: ByteSource) -> dict[str, SavedPiece] | None:
    refuse_placeholder(file, file.read(0, SNIFFED_BYTES))
    tensors, metadata = read_header(file)
    if (starts := saved_offsets(file, metadata)) is None:
        return None
    for name, value in tensors.items():
        if name not in starts or len(starts[name]) != len(value.shape):
            raise CheckpointError(f"{file} does not say where its piece of {quote(name)} belongs")
    return {name: SavedPiece(starts[name], value) for name, value in tensors.items()}


def _extent(pieces: Sequence[SavedPiece]) -> Shape:
    """Empty pieces count too: they start at the tensor's end."""
    dims = range(len(pieces[0].start))
    return tuple(max(p.stop(dim) for p in pieces if dim < len(p.start)) for dim in dims)


def _count_ranks(folder: Folder, numbers: Sequence[tuple[int, ...]], example: str) -> int:
    """A rank writes only those of the numbered files for which it has pieces."""
    ranks, parts, totals = map(set, zip(*numbers, strict=True))
    require_few_ranks(max(ranks), folder)
    problems = [
        f"shard-{rank:05}-model-*.safetensors is missing, with pieces of tensors such as "
        + quote(example)
        for rank in range(1, max(ranks))
        if rank not in ranks
    ]
    problems += [
        f"shard-*-model-{part:05}-of-{max(totals):05}.safetensors is missing"
        for part in range(1, max(totals) + 1)
        if part not in parts
    ]
    refuse_if(problems, lacks_files(folder))
    return int(max(ranks))


def _check_last_rank(
    folder: Folder,
    tensors: Mapping[str, LazyTensor],
    pieces: Mapping[str, Sequence[SavedPiece]],
    config: JsonObject | None,
    ranks: int,
) -> list[Note]:
    """The config knows the size of the embedding. A load compares the other shapes too."""
    settings = text_settings(config or {})
    rows, width = settings.get("vocab_size"), settings.get("hidden_size")
    tables = {n: v for n, v in tensors.items() if is_embedding(n) and len(v.shape) == 2}
    following = f"shard-{ranks + 1:05}-model-*.safetensors"
    if tables and isinstance(rows, int):
        name = max(tables, key=lambda name: tables[name].numel())
        if (found := tables[name].shape[0]) < rows:
            raise CheckpointError(
                f"{lacks_files(folder)}: {quote(name)} has {found:,} of the config's {rows:,} "
                f"rows, as if {following} were missing"
            )
        is_wide = tables[name].shape[1] == (width or tables[name].shape[1])
        if is_wide and _speaks_for_all(len(pieces[name]), pieces.values(), ranks):
            return []
    return [Note("warning", following, PERHAPS_PARTS)]


def _speaks_for_all(count: int, others: Collection[Sequence[SavedPiece]], ranks: int) -> bool:
    """Whether a whole embedding of `count` pieces shows that the other tensors are whole.

    Ranks with copies of a piece take turns to save them, so the last may have none of this one's.
    """
    if count == 1:
        return False
    if count == ranks and all(len(own) > 1 or len(own[0].start) < 2 for own in others):
        return True
    return not any(len(own) % count for own in others)
