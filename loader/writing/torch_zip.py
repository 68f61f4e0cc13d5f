"""Writing a state dict as torch.save does. That function needs every tensor in memory at once."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import IO

import torch

from shardload.loader.core.surgery import tie_key
from shardload.loader.core.values import LazyTensor, row_major_strides
from shardload.loader.formats.torch_file.tensors import TYPED_STORAGES
from shardload.loader.writing.safetensors import Advance
from shardload.loader.writing.stream import stream_bytes
from shardload.loader.writing.targets import Target

_ALIGNMENT = 64  # torch.load(mmap=True) uses the data where it lies.
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_PADDING_FIELD = struct.Struct("<2sH")
_ZIP64_FROM_BYTES = 1 << 30
_STORAGE_CLASSES = {dtype: f"{name}Storage" for name, dtype in TYPED_STORAGES.items()}


def write_state_dict(
    path: Target, tensors: Mapping[str, LazyTensor], advance: Advance = lambda _: None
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
            _add(archive, file, name, len(data), [data], lambda _: None)
        for storage in storages.values():
            value = storage.value
            chunks = stream_bytes([(storage.name, value, value.element)])
            _add(archive, file, f"data/{storage.key}", value.nbytes, chunks, advance)
        _add(archive, file, "version", 2, [b"3\n"], lambda _: None)


def _add(
    archive: zipfile.ZipFile,
    file: IO[bytes],
    name: str,
    size: int,
    chunks: Iterable[bytes | memoryview],
    advance: Advance,
) -> None:
    entry, large = zipfile.ZipInfo(f"archive/{name}"), size >= _ZIP64_FROM_BYTES
    header = _LOCAL_HEADER_BYTES + len(entry.filename) + _PADDING_FIELD.size
    padding = -(file.tell() + header + large * _ZIP64_FIELD_BYTES) % _ALIGNMENT
    entry.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=large) as member:
        for chunk in chunks:
            advance(member.write(chunk))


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
        value = self.storage.value
        hooks: OrderedDict[int, object] = OrderedDict()
        view = (self.storage, 0, value.shape, row_major_strides(value.shape), False, hooks)
        if value.element.name in _STORAGE_CLASSES:
            return torch._utils._rebuild_tensor_v2, view
        return torch._utils._rebuild_tensor_v3, (*view, value.dtype)


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: object) -> tuple[object, ...] | None:
        if not isinstance(item, _Storage):
            return None
        if typed := _STORAGE_CLASSES.get(item.value.element.name):
            return "storage", getattr(torch, typed), item.key, "cpu", item.value.numel()
        return "storage", torch.UntypedStorage, item.key, "cpu", item.value.nbytes
