"""A name for the weights in memory, which is the `system_fingerprint` of answers.

It covers every value. A path says nothing of files that were rewritten, an ETag differs among
copies, and samples would miss a change to one small tensor.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shardload._engine import checksums
from shardload.loader.plan.entries import find_entries
from shardload.loader.plan.model import with_defaults
from shardload.loader.quant.packed_weight import HeldPart, is_packed
from shardload.loader.state import version_of

_ROW_BYTES = 1 << 14
_ROWS_IN_A_LAUNCH = 1024
_DECODED_ROWS = 64


class Fingerprinter:
    """It keeps each tensor's digest, so that an adapter swap reads only what it has changed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._digests: dict[Hashable, bytes] = {}

    @torch.no_grad()
    def take(self) -> str:
        """All ranks make this call, after a load and before the model runs again."""
        known, self._digests = self._digests, {}

        def digest(key: Hashable, compute: Callable[[Any], bytes], value: object) -> bytes:
            self._digests[key] = found = known.get(key) or compute(value)
            return found

        whole = hashlib.sha256()
        first_names: dict[Hashable, str] = {}
        for name, entry in find_entries(with_defaults(self._model).loaded_module).by_name.items():
            tensor, first = entry.tensor, first_names.setdefault(entry.memory, name)
            whole.update(f"{name} {first} {tensor.dtype} {list(tensor.shape)}".encode())
            if first != name:  # It is tied.
                continue
            if is_packed(tensor):
                parts = (digest(part, _of_part, part) for part in tensor.matrices.parts())
                whole.update(b"".join(sorted(parts)))
            elif tensor.is_inference():  # torch counts no writes to it.
                whole.update(_of_tensor(tensor))
            else:
                whole.update(digest((name, version_of(tensor)), _of_tensor, tensor))
        group, own = self._model.parallel_group, torch.tensor(list(whole.digest()))
        of_all = group.all_gather(own, [len(own)] * group.size)
        return f"fp_{hashlib.sha256(bytes(of_all.tolist())).hexdigest()[:16]}"


def _of_part(held: HeldPart) -> bytes:
    digest = hashlib.sha256(repr((held.part.place, held.part.scale)).encode())
    block = held.block
    assert dataclasses.is_dataclass(block)
    for field in dataclasses.fields(block):
        value = getattr(block, field.name)
        for each in value if isinstance(value, list | tuple) else [value]:
            digest.update(_of_tensor(each) if isinstance(each, torch.Tensor) else b"")
    if held.part.kind == "codes":  # The same codes mean other values under another scheme.
        digest.update(_of_tensor(block.rows(0, min(_DECODED_ROWS, block.size[0]), torch.float32)))
    return digest.digest()


def _of_tensor(tensor: torch.Tensor) -> bytes:
    """Its bytes are first reduced where they lie, since requests wait for this after a reload."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    sums = checksums((data.data_ptr(), len(data)), 0) if data.is_cpu else _row_sums(data)
    return hashlib.sha256(numpy.asarray(sums, numpy.uint64).tobytes()).digest()


def _row_sums(data: torch.Tensor) -> NDArray[numpy.int64]:
    """A multilinear hash modulo 2^64 of each row of 32-bit words. On a CPU it would be slow."""
    factors, sums = _factors(data.device), []
    for run in data.split(_ROWS_IN_A_LAUNCH * _ROW_BYTES):
        if (missing := -len(run) % _ROW_BYTES) or run.storage_offset() % 4:
            run = functional.pad(run, (0, missing or _ROW_BYTES))[: len(run) + missing]
        words = run.view(torch.int32).view(-1, len(factors))
        sums.append(words.long().mul_(factors).sum(1))
    return torch.cat(sums).cpu().numpy()


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    data = bytearray(hashlib.shake_128(b"shardload").digest(2 * _ROW_BYTES))
    return (torch.frombuffer(data, dtype=torch.int64) | 1).to(device)
