"""The two containers of torch.save, and the tensors in them as views of the file."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

from shardload.loader.core.dtypes import BY_NAME, ElementType
from shardload.loader.core.errors import MAX_DIMENSIONS, CheckpointError, quote, quote_some
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC, Archive
from shardload.loader.formats.torch_file.pickles import (
    MAX_KEY_CHARACTERS,
    MAX_PICKLE_BYTES,
    Call,
    Damaged,
    EndedEarly,
    Global,
    Persistent,
    Pickle,
    PickleBudget,
    read_pickle,
)

MAX_EXPANDED_BYTES = 1 << 30
"""For a view that repeats its values: a file of a few bytes could otherwise fill any memory."""

TYPED_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
}
"""The dtype of each of torch's `<name>Storage` classes."""
_STORAGE_TYPES = {**TYPED_STORAGES, "Untyped": "uint8"}
_REBUILD = "torch._utils._rebuild_"
_SUBCLASS = "torch._tensor._rebuild_from_type"
# These take the tensor as their first argument.
_WRAPPERS = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
_MAX_WRAPPERS = 4
_UNSUPPORTED = {
    "sparse_tensor": "is sparse; save it after .to_dense()",
    "qtensor": "is quantized by torch.ao; save it after .dequantize()",
    "meta_tensor_no_storage": "was saved from the meta device, and has no values",
    "wrapper_subclass": "is a tensor subclass such as DTensor; save it as a plain, whole tensor",
}


class Unsupported(Exception):
    """Continues a sentence about a tensor that is sound, but not plain."""


class Storage(NamedTuple):
    key: str
    element: ElementType
    nbytes: int


Locate = Callable[[Storage], tuple[ByteSource, int]]
"""Where the bytes of a storage start. It has checked that all of them are there."""


def is_tensor(value: Any) -> TypeGuard[Call]:
    return isinstance(value, Call) and value.name.startswith((_REBUILD, _SUBCLASS))


def storage_of(reference: Any) -> Storage:
    match reference:
        case Persistent(("storage", Global(kind), str(key), _, count, *_)) if (
            is_count(count) and len(key) <= MAX_KEY_CHARACTERS
        ):
            name = _STORAGE_TYPES.get(kind.rpartition(".")[2].removesuffix("Storage"))
            if name is None:
                raise Unsupported(f"is in a {quote(kind)}, which is not supported")
            return Storage(key, BY_NAME[name], count * BY_NAME[name].size)
    raise Damaged("a reference to a storage is invalid")


def view_of(call: Call, locate: Locate) -> Stored:
    kind, arguments = _unwrapped(call)
    match kind, arguments:
        case "tensor" | "tensor_v2", (reference, first, shape, strides, *rest):
            storage = storage_of(reference)
            element, flags = storage.element, rest[2:3]
        case "tensor_v3", (reference, first, shape, strides, _, _, Global(dtype), *flags):
            storage, element = storage_of(reference), element_named(dtype)
        case _:
            raise Unsupported(_UNSUPPORTED.get(kind, f"is not a plain tensor, but a {quote(kind)}"))
    if flags and flags[0]:
        raise Unsupported("is a negated or conjugated view; save it after .clone()")
    if not (is_count(first) and is_shape(shape) and is_shape(strides)):
        raise Damaged("its shape, strides or offset are invalid")
    if len(shape) != len(strides) or math.prod(filter(None, shape)) >= 2**56:
        raise Damaged(f"no tensor has the shape {list(shape)} and the strides {list(strides)}")
    first += _window_start(reference)
    file, start = locate(storage)
    if 0 in shape:
        return Stored(file, start, shape, row_major_strides(shape), element)
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * element.size > storage.nbytes:
        raise Damaged(f"it reaches past the {storage.nbytes:,} bytes of its storage")
    value = Stored(file, start + first * element.size, shape, strides, element)
    if value.nbytes > max(storage.nbytes, MAX_EXPANDED_BYTES):
        raise Unsupported(f"is a view that expands past the limit of {MAX_EXPANDED_BYTES:,} bytes")
    return value


def _unwrapped(call: Call) -> tuple[str, tuple[Any, ...]]:
    name, arguments = call.name, call.arguments
    for _ in range(_MAX_WRAPPERS):
        match arguments:
            case (Global(inner), _, tuple(given), _) if name.startswith(_SUBCLASS):
                name, arguments = inner, given
            case (Call() as data, *_) if name.removeprefix(_REBUILD) in _WRAPPERS:
                name, arguments = data.name, data.arguments
    return name.removeprefix(_REBUILD), arguments[:8]


def _window_start(reference: Persistent) -> int:
    """In the oldest files, a storage could be a window on another."""
    match reference.id[5:6]:
        case () | (None,):
            return 0
        case ((_, int(start), _),) if is_count(start):
            return start
    raise Damaged("a reference to a storage is invalid")


def element_named(dtype: str) -> ElementType:
    element = BY_NAME.get(dtype.removeprefix("torch."))
    if element is None or element.bits % 8:
        raise Unsupported(f"has the dtype {quote(dtype)}, which is not supported")
    return element


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**56


def is_shape(values: Any) -> TypeGuard[Shape]:
    return type(values) is tuple and len(values) <= MAX_DIMENSIONS and all(map(is_count, values))


LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_LEGACY_VERSION = 1001
_COUNT_BYTES = 8
_FIRST_WINDOW_BYTES = 1 << 18


def read_container(file: ByteSource, start: bytes, budget: PickleBudget) -> tuple[Any, Locate]:
    return (read_zip if start.startswith(ZIP_MAGIC) else _read_legacy)(file, budget)


def read_zip(file: ByteSource, budget: PickleBudget) -> tuple[Any, Locate]:
    archive = Archive(file)
    if archive.start:  # A zip is read from its end, which would give the second one's values.
        raise Damaged("another zip follows its own")
    pickles = [name for name in archive.members if f"/{name}".endswith("/data.pkl")]
    if len(pickles) != 1:
        raise CheckpointError(
            f"{file} is a zip of {quote_some(archive.members, 4)}, not one file of torch.save; "
            "unpack it, and give the checkpoint in it"
        )
    top = pickles[0].removesuffix("data.pkl")
    if f"{top}constants.pkl" in archive.members:
        raise CheckpointError(f"{file} is a TorchScript program; save its state_dict() instead")
    if f"{top}byteorder" in archive.members:
        _require_little_endian(file, archive.read(f"{top}byteorder", 64).strip() == b"little")
    data = archive.read(pickles[0], MAX_PICKLE_BYTES)
    if archive.members[pickles[0]].CRC not in (0, zlib.crc32(data)):  # torch may leave it at 0.
        raise Damaged("its pickle does not match its checksum")

    @functools.cache
    def locate(storage: Storage) -> tuple[ByteSource, int]:
        name = f"{top}data/{storage.key}"
        if name not in archive.members:
            raise Damaged(f"its storage {quote(name)} is missing")
        if (size := archive.members[name].file_size) != storage.nbytes:
            raise Damaged(f"its storage {quote(name)} has {size:,} bytes, not {storage.nbytes:,}")
        return archive.locate(name)

    return read_pickle(data, 0, budget).value, locate


def _read_legacy(file: ByteSource, budget: PickleBudget) -> tuple[Any, Locate]:
    """Five pickles, then for each storage its element count and its bytes."""
    magic, version, system, content, keys = _leading_pickles(file, budget)
    if (magic.value, version.value) != (LEGACY_MAGIC, _LEGACY_VERSION):
        raise Damaged("it has an unknown version of the format before torch 1.6")
    if not isinstance(system.value, dict) or not isinstance(keys.value, list):
        raise Damaged("its header is invalid")
    _require_little_endian(file, system.value.get("little_endian") is True)
    storages: dict[str, Storage] = {}
    for reference in content.references:
        match reference:
            case Persistent(("storage", *_)):  # Others hold the source code of a module's class.
                try:
                    storage = storage_of(reference)
                except Unsupported as problem:
                    raise CheckpointError(f"a tensor of {file} {problem}") from None
                storages.setdefault(storage.key, storage)
    starts, position = {}, keys.end
    for key in keys.value:
        if not isinstance(key, str) or key not in storages:
            raise Damaged("it lists a storage that nothing uses")
        starts[key] = position + _COUNT_BYTES
        position = starts[key] + storages[key].nbytes
    if position > file.size:
        raise Damaged(f"it is truncated, with {file.size:,} of {position:,} bytes")

    @functools.cache
    def locate(storage: Storage) -> tuple[ByteSource, int]:
        if storage.key not in starts or storage.nbytes != storages[storage.key].nbytes:
            raise Damaged(f"its storage {quote(storage.key)} is missing")
        start = starts[storage.key]
        count = int.from_bytes(file.read(start - _COUNT_BYTES, _COUNT_BYTES), "little")
        if count * storages[storage.key].element.size != storage.nbytes:
            raise Damaged(f"its storage {quote(storage.key)} has another size than declared")
        return file, start

    return content.value, locate


def _leading_pickles(file: ByteSource, budget: PickleBudget) -> list[Pickle]:
    """Nothing says where they end, so a growing part of the file is tried."""
    pickles: list[Pickle] = []
    data = file.read(0, _FIRST_WINDOW_BYTES)
    while len(pickles) < 5:
        try:
            pickles.append(read_pickle(data, pickles[-1].end if pickles else 0, budget))
        except EndedEarly:
            if len(data) >= file.size:
                raise
            if len(data) >= MAX_PICKLE_BYTES:
                raise CheckpointError(
                    f"the pickle of {file} passes the limit of {MAX_PICKLE_BYTES:,} bytes"
                ) from None
            data = file.read(0, min(4 * len(data), MAX_PICKLE_BYTES))
    return pickles


def _require_little_endian(file: ByteSource, is_little: bool) -> None:
    if not is_little:
        raise CheckpointError(f"{file} is big-endian; load it with torch and save it again")
