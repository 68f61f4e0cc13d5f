"""Writing safetensors. The library's writer needs every tensor of a file in memory at once."""

import json
from collections.abc import Callable, Mapping

from shardload.loader.core.dtypes import FP4_PAIR, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.limits import MAX_HEADER_BYTES
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.safetensors import LENGTH_BYTES, METADATA
from shardload.loader.writing.stream import stream_bytes
from shardload.loader.writing.targets import Target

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
    path: Target,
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
        for chunk in stream_bytes(entries):
            advance(file.write(chunk))


def write_shards(
    folder: Target,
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


def write_json(path: Target, content: object) -> None:
    with path.open("xb") as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
