"""A small generated checkpoint, loaded through the transfer path and checked bit for bit."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from safetensors.torch import save

from shardload.loader.core.copies import Copy
from shardload.loader.core.files import InMemory
from shardload.loader.core.values import Stored
from shardload.loader.formats.safetensors import read_header
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import open_transfer, prepare_ring

_RING_BYTES = 1 << 20  # So small that every slot is used several times.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class SelfTest:
    tensors: int
    nbytes: int
    wrong: list[str]
    """The tensors that differ from a plain copy."""
    backends: dict[str, str]


@dataclass(frozen=True)
class _Case:
    """Columns `skip` and up of `values` go to a larger tensor, `margin` columns from its sides."""

    values: torch.Tensor
    dtype: torch.dtype
    skip: int = 0
    margin: int = 0

    def blank(self, device: torch.device | str) -> torch.Tensor:
        rows, columns = self.values.shape
        shape = (rows + 2, columns - self.skip + 2 * self.margin)
        return torch.full(shape, 7, dtype=self.dtype, device=device)

    def copy(self, name: str, stored: Stored, device: torch.device) -> Copy[Stored]:
        shape = (stored.shape[0], stored.shape[1] - self.skip)
        offset = stored.offset + self.skip * stored.element.size
        source = Stored(stored.file, offset, shape, stored.strides, stored.element)
        return Copy(name, source, self.blank(device), (1, self.margin))

    def plain_copy(self) -> torch.Tensor:
        tensor = self.blank("cpu")
        tensor[1:-1, self.margin : tensor.shape[1] - self.margin] = self.values[:, self.skip :]
        return tensor


def run_self_test(device: torch.device) -> SelfTest:
    cases = dict(_cases())
    data = save({name: case.values for name, case in cases.items()})
    stored, _ = read_header(InMemory("the self-test", memoryview(data)))
    copies = [case.copy(name, stored[name], device) for name, case in cases.items()]
    with (
        prepare_ring(device, _RING_BYTES // 2) as ring,
        open_transfer(device, ReadContext(), lambda _: None, ring) as transfer,
    ):
        if ring:
            ring.launcher.compile_now()
        # Apart, because slots without casts have a kernel of their own.
        for cast in (False, True):
            transfer.start([p for p in copies if (p.source.dtype != p.tensor.dtype) == cast])
    wrong = [
        copy.name
        for copy in copies
        if not torch.equal(_bits(copy.tensor), _bits(cases[copy.name].plain_copy()))
    ]
    nbytes = sum(copy.source.nbytes for copy in copies)
    return SelfTest(len(copies), nbytes, wrong, transfer.backends)


def _cases() -> Iterator[tuple[str, _Case]]:
    generator = torch.Generator().manual_seed(0)

    def random(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(rows, columns, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(dtype)

    yield "larger than the ring", _Case(random(1024, 1024, torch.bfloat16), torch.bfloat16)
    for source in _FLOATS:
        for target in _FLOATS:
            name = f"{source} to {target}".replace("torch.", "")
            yield f"{name}, aligned", _Case(random(96, 256, source), target, skip=128, margin=16)
            yield f"{name}, misaligned", _Case(random(37, 61, source), target, skip=2, margin=1)
    for expert in range(200):
        yield f"expert {expert}", _Case(random(8, 64, torch.bfloat16), torch.bfloat16)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().view(torch.uint8)
