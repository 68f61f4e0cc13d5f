"""Writing safetensors and torch files from lazy tensors, in bounded memory."""

from __future__ import annotations

import io
import itertools
import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from shardload._engine import start_writeback
from shardload.loader.core.checkpoint import tie_key
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import BY_CODE, FP4_PAIR, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import MAX_HEADER_BYTES, CheckpointError, quote
from shardload.loader.core.host import naming_limits
from shardload.loader.core.values import (
    Joined,
    LazyTensor,
    Shape,
    Stored,
    blocks,
    is_transposed,
    row_major_strides,
)
from shardload.loader.formats.safetensors import LENGTH_BYTES, METADATA
from shardload.loader.formats.torch_file.tensors import TYPED_STORAGES
from shardload.loader.storage.job import CopyTable, Job
from shardload.loader.storage.ranges import fetched_ahead, remote_needs
from shardload.loader.storage.read_context import ReadContext

if TYPE_CHECKING:
    import torch


class OutputPath(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Self: ...

    def __truediv__(self, name: str, /) -> Self: ...

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None: ...

    def open(self, mode: Literal["xb"]) -> IO[bytes]:
        """A new file. It may be unable to seek."""


BUFFER_BYTES = 16 << 20
_WORTH_A_WRITEBACK = 1 << 20

_Entry = tuple[str, LazyTensor, ElementType]


class _Piece(NamedTuple):
    name: str
    value: LazyTensor
    element: ElementType
    offset: int
    """In the buffer, in bytes."""


def stream_bytes(tensors: Iterable[_Entry], streams: int = 1) -> Generator[memoryview, None, None]:
    """Row-major bytes of each (name, value, type to store). Close it if it is not used up.

    A chunk lasts until the next is asked for, and meanwhile that one is being read.
    `streams` is how many of these run side by side, and so share the memory for fetching.
    """
    buffers, reading = np.empty((2, BUFFER_BYTES), np.uint8), ReadContext()
    batches = fetched_ahead(
        list(_batches(tensors)),
        lambda batch: remote_needs(*(piece.value for piece in batch[0])),
        reading,
        streams=streams,
    )
    ready = None
    with closing(batches):
        for (pieces, used), buffer in zip(batches, itertools.cycle(buffers)):
            with _filling(buffer, pieces, reading):
                if ready is not None:
                    yield ready
            reading.check_values()
            ready = buffer[:used].data
    assert ready is not None
    yield ready


def _batches(tensors: Iterable[_Entry]) -> Iterator[tuple[list[_Piece], int]]:
    """Pieces that fill a buffer, with the bytes that they use of it."""
    pieces: list[_Piece] = []
    used = 0
    for name, value, element in tensors:
        if element.bits % 8 and isinstance(value, Stored):  # Packed types pass through as bytes.
            element = BY_CODE["U8"]
            value = Stored(value.file, value.offset, (value.nbytes,), (1,), element)
        for start, shape in blocks(value.shape, BUFFER_BYTES // element.size):
            block = value.crop(start, shape)
            size = block.numel() * element.size
            if used + size > BUFFER_BYTES or used % element.size:
                yield pieces, used
                pieces, used = [], 0
            pieces.append(_Piece(name, block, element, used))
            used += size
    yield pieces, used


@contextmanager
def _filling(
    buffer: NDArray[np.uint8], pieces: Sequence[_Piece], reading: ReadContext
) -> Iterator[None]:
    """The engine works during the block. Copies and casts need no torch, whose import is slow."""
    if not all(_is_plain(piece.value) for piece in pieces):
        import torch

        from shardload.loader.transfer.moving import moving_on_the_cpu

        memory = torch.from_numpy(buffer)
        with moving_on_the_cpu([_as_copy(piece, memory) for piece in pieces], reading):
            yield
        return
    with naming_limits(), Job(reading, lambda _: None) as job:
        table = CopyTable(job)
        number = table.add_buffer((buffer.ctypes.data, buffer.nbytes))
        for name, value, element, offset in pieces:
            strides = row_major_strides(value.shape)
            for part, first in _placed_parts(value, strides):
                table.add(name, part, number, offset + first * element.size, strides, element)
        table.submit()
        yield
        job.wait()


def _is_plain(value: LazyTensor) -> bool:
    """Neither computed nor transposed."""
    if isinstance(value, Joined):
        return all(map(_is_plain, value.parts))
    return isinstance(value, Stored) and not is_transposed(value)


def _placed_parts(
    value: LazyTensor, strides: Shape, first: int = 0
) -> Iterator[tuple[Stored, int]]:
    """Those of a plain value, each with the place of its first element."""
    if isinstance(value, Joined):
        for position, part in value.placed_parts():
            yield from _placed_parts(part, strides, first + position * strides[value.dim])
    elif isinstance(value, Stored) and all(value.shape):
        yield value, first


def _as_copy(piece: _Piece, memory: torch.Tensor) -> Copy[LazyTensor]:
    name, value, element, offset = piece
    target = memory[offset : offset + value.numel() * element.size]
    return Copy.whole(name, value, target.view(element.dtype).view(value.shape))


MAX_SHARD_BYTES = 5_000_000_000
_MAX_SHARD_TENSORS = 100_000  # Keeps a header well within the format's limit.

Advance = Callable[[int], None]
"""Gets the bytes of tensor data written since its last call."""


def counting(progress: Callable[[int, int], None] | None, total: int) -> Advance:
    """Tells `progress` the bytes written so far, and `total`."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    return advance


def stored_type(value: LazyTensor, floats: ElementType | None) -> ElementType:
    return floats if floats and value.element in PLAIN_FLOATS else value.element


def stored_bytes(value: LazyTensor, floats: ElementType | None) -> int:
    return value.numel() * stored_type(value, floats).bits // 8


def write_file(
    path: OutputPath,
    tensors: Mapping[str, LazyTensor],
    *,
    metadata: Mapping[str, str] | None = None,
    floats: ElementType | None = None,
    advance: Advance = lambda _: None,
) -> None:
    """Write one new file. `floats` is the type that every plain float becomes."""
    if METADATA in tensors:
        raise CheckpointError(f"safetensors reserves the name {quote(METADATA)}; rename it")
    entries = [(name, value, stored_type(value, floats)) for name, value in tensors.items()]
    entries.sort(key=lambda entry: -entry[2].bits)  # Widest first, so that all are aligned.
    header: dict[str, object] = {METADATA: {"format": "pt", **(metadata or {})}}
    end = 0
    for name, value, element in entries:
        start, end = end, end + stored_bytes(value, floats)
        *rows, last = value.shape or (1,)
        shape = (*rows, 2 * last) if element is FP4_PAIR else value.shape
        header[name] = {"dtype": element.code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"the header of {path.name} would pass {MAX_HEADER_BYTES:,} bytes")
    with path.open("xb") as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        _write_tensors(entries, file.write, file, advance)


def _write_tensors(
    tensors: Iterable[_Entry], write: Callable[[memoryview], int], file: IO[bytes], advance: Advance
) -> None:
    """`write` leads to `file`, whose disk then works all along, and not only at the final sync."""
    with closing(stream_bytes(tensors)) as chunks:
        for chunk in chunks:
            advance(write(chunk))
            if isinstance(file, io.BufferedWriter) and len(chunk) >= _WORTH_A_WRITEBACK:
                start_writeback(file.fileno())


def write_shards(
    folder: OutputPath,
    tensors: Mapping[str, LazyTensor],
    *,
    stem: str = "model",
    max_shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
    floats: ElementType | None = None,
    advance: Advance = lambda _: None,
) -> None:
    """Write shards and their index, named as transformers and diffusers name them."""
    limit = max_shard_bytes or MAX_SHARD_BYTES
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = total = 0
    for name, value in tensors.items():
        size = stored_bytes(value, floats)
        if shards[-1] and (filled + size > limit or len(shards[-1]) == _MAX_SHARD_TENSORS):
            shards.append({})
            filled = 0
        shards[-1][name] = value
        filled, total = filled + size, total + size
    owners: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{stem}{numbering}.safetensors"
        write_file(path, shard, metadata=metadata, floats=floats, advance=advance)
        owners |= dict.fromkeys(shard, path.name)
    index = {"metadata": {"total_size": total}, "weight_map": owners}
    write_json(folder / f"{stem}.safetensors.index.json", index)


def write_json(path: OutputPath, content: object) -> None:
    with path.open("xb") as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


_ALIGNMENT = 64  # torch.load(mmap=True) uses the data where it lies.
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_PADDING_FIELD = struct.Struct("<2sH")
_ZIP64_FROM_BYTES = 1 << 30
_STORAGE_CLASSES = {dtype: f"{name}Storage" for name, dtype in TYPED_STORAGES.items()}


def write_state_dict(
    path: OutputPath, tensors: Mapping[str, LazyTensor], advance: Advance = lambda _: None
) -> None:
    """Write one new file. Tied tensors, which are the same view of a file, stay tied."""
    storages: dict[object, _Storage] = {}
    state = {}
    for name, value in tensors.items():
        storage = storages.setdefault(tie_key(value), _Storage(str(len(storages)), name, value))
        state[name] = _Tensor(storage)
    pickled = io.BytesIO()
    _Pickler(pickled, protocol=2).dump(state)

    with path.open("xb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in ("data.pkl", pickled.getvalue()), ("byteorder", b"little"):
            with _member(archive, file, name, len(data)) as member:
                member.write(data)
        for storage in storages.values():
            value = storage.value
            with _member(archive, file, f"data/{storage.key}", value.nbytes) as member:
                _write_tensors([(storage.name, value, value.element)], member.write, file, advance)
        with _member(archive, file, "version", 2) as member:
            member.write(b"3\n")


def _member(archive: zipfile.ZipFile, file: IO[bytes], name: str, size: int) -> IO[bytes]:
    entry, large = zipfile.ZipInfo(f"archive/{name}"), size >= _ZIP64_FROM_BYTES
    header = _LOCAL_HEADER_BYTES + len(entry.filename) + _PADDING_FIELD.size
    padding = -(file.tell() + header + large * _ZIP64_FIELD_BYTES) % _ALIGNMENT
    entry.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    return archive.open(entry, "w", force_zip64=large)


@dataclass(frozen=True)
class _Storage:
    key: str
    name: str
    value: LazyTensor


@dataclass(frozen=True)
class _Tensor:
    """Pickles as the tensor that fills its storage."""

    storage: _Storage

    def __reduce__(self) -> tuple[object, ...]:
        import torch

        value = self.storage.value
        hooks: OrderedDict[int, object] = OrderedDict()
        view = (self.storage, 0, value.shape, row_major_strides(value.shape), False, hooks)
        if value.element.name in _STORAGE_CLASSES:
            return torch._utils._rebuild_tensor_v2, view
        return torch._utils._rebuild_tensor_v3, (*view, value.dtype)


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: object) -> tuple[object, ...] | None:
        import torch

        if not isinstance(item, _Storage):
            return None
        if typed := _STORAGE_CLASSES.get(item.value.element.name):
            return "storage", getattr(torch, typed), item.key, "cpu", item.value.numel()
        return "storage", torch.UntypedStorage, item.key, "cpu", item.value.nbytes
