"""Whatever a loader does, it must not be able to tell that it is not run by a plain loop."""

import copy
import ctypes
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shardload import open_checkpoint
from shardload.loader.capture import operations
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import InMemory
from shardload.loader.core.report import LoadReport
from shardload.loader.core.values import Computed, Stored, row_major_strides
from shardload.loader.core.views import concatenate, permute
from shardload.loader.storage.read_context import ReadContext

SHAPE = (4, 6, 8)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Thirds:
    """A recipe whose result is wider than its dtype, as an adapter's is."""

    def __init__(self, source):
        self.source = source

    def inputs(self, start, shape):
        return [self.source.crop(start, shape)]

    def compute(self, start, shape, inputs, device):
        return inputs[0].float() / 3


class Remote(InMemory):
    def opened(self):
        def fill(offset, buffer):
            buffer[:] = self.read(offset, len(buffer))

        return nullcontext(fill)


def stored(tensor, kind=InMemory):
    data = memoryview(tensor.contiguous().view(torch.uint8).numpy().tobytes())
    shape = tuple(tensor.shape)
    return Stored(
        kind("memory", data), 0, shape, row_major_strides(shape), element_of(tensor.dtype)
    )


def weight(rng, path):
    """A lazy tensor of any kind, and its values."""
    values = torch.randn(SHAPE).to(rng.choice(FLOATS))
    match rng.randrange(8):
        case 0:
            return permute(stored(values.permute(2, 0, 1)), (1, 2, 0)), values
        case 1:
            dim = rng.randrange(3)
            return concatenate([stored(part) for part in values.chunk(2, dim)], dim), values
        case 2:
            lazy = Computed.whole(Thirds(stored(values)), SHAPE, element_of(values.dtype))
            return lazy, (values.float() / 3).to(values.dtype)
        case 3:
            return stored(values, Remote), values
        case 4:
            return stored(values), values
    save_file({"weight": values}, path)
    return open_checkpoint(path)["weight"], values


@pytest.fixture(scope="module")
def pool():
    """Its thread is there before any load."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


def on_a_thread(step, pool):
    results, inference = [], torch.is_inference_mode_enabled()

    def run():
        with torch.inference_mode(inference), torch.no_grad():
            results.append(step())

    if pool:
        pool.submit(run).result()
    else:
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    return results[0]


class Program:
    """Its choices depend only on the seed and on shapes."""

    def __init__(self, seed, model, pool):
        self.pool, self.has_threads = pool, seed % 3 == 0
        self.rng, self.model = random.Random(seed), model
        self.kept, self.addresses, self.seen = [], [], []

    def run(self, tensors):
        steps = [self.copy] * 8 + [self.derive] * 4
        steps += [self.compute, self.change, self.escape, self.read_back, self.overwrite]
        for tensor in tensors:
            self.kept = [*self.rng.sample(self.kept, min(len(self.kept), 2)), tensor]
            for _ in range(self.rng.randrange(8)):
                self.anywhere(self.rng.choice(steps))
                self.seen += [ctypes.string_at(*address) for address in self.addresses]

    def anywhere(self, step):
        if self.has_threads and self.rng.random() < 0.15:
            on_a_thread(step, self.rng.choice([self.pool, None]))
        else:
            step()

    def own(self):
        return self.rng.choice([self.kept[-1], *self.kept])

    def param(self):
        param = self.rng.choice(list(self.model.parameters()))
        return self.rng.choice([lambda: param.data, param.detach, lambda: param])()

    def view(self, tensor):
        rng = self.rng
        if not tensor.dim():
            return tensor.unsqueeze(0)
        dim = rng.randrange(tensor.dim())
        size = tensor.shape[dim]
        at = rng.randrange(size)
        views = [
            lambda: tensor.narrow(dim, at, rng.randint(1, size - at)),
            lambda: tensor[(slice(None),) * dim + (slice(at, None, rng.randint(1, 3)),)],
            lambda: tensor.select(dim, at),
            lambda: tensor[-1],
            lambda: tensor.unbind(dim)[at],
            lambda: rng.choice(tensor.chunk(2, dim=dim)),
            lambda: rng.choice(torch.split(tensor, [at + 1, size - at - 1], dim)[:1]),
            lambda: tensor.transpose(dim, 0),
            lambda: tensor.movedim(dim, -1),
            lambda: tensor.unsqueeze(dim).squeeze(-1),
            lambda: tensor.data,
            lambda: tensor.flatten(dim),
            lambda: tensor.reshape(size, -1),
        ]
        return rng.choice(views)()

    def place_for(self, shape):
        """A view of a parameter with this shape, if one is found."""
        rng, param = self.rng, self.param()
        place = param.permute(rng.sample(range(3), 3)) if rng.random() < 0.3 else param
        while place.dim() > len(shape):
            place = place.select(0, rng.randrange(len(place)))
        if place.dim() < len(shape) or any(a < b for a, b in zip(place.shape, shape, strict=True)):
            count = torch.Size(shape).numel()
            first = rng.randint(0, param.numel() - count)
            return param.view(-1)[first : first + count].view(shape)
        for dim, size in enumerate(shape):
            place = place.narrow(dim, rng.randint(0, place.shape[dim] - size), size)
        return place

    def copy(self):
        source = self.own()
        for _ in range(self.rng.randrange(3)):
            source = self.view(source)
        place = self.place_for(source.shape)
        if self.rng.random() < 0.8:
            place.copy_(source)
        elif self.rng.random() < 0.5:
            place[...] = source
        else:
            place.copy_(source[:1] if source.dim() else source)

    def derive(self):
        rng, tensor = self.rng, self.view(self.own())
        ways = [
            lambda: tensor,
            tensor.clone,
            tensor.contiguous,
            lambda: tensor.to(rng.choice(FLOATS)),
        ]
        self.kept.append(rng.choice(ways)())

    def compute(self):
        tensor = self.view(self.own())
        ways = [
            lambda: tensor * 2,
            lambda: nn.Parameter(tensor, requires_grad=False).data,
            lambda: torch.stack([tensor, tensor]).amax(0),
            lambda: torch.zeros_like(tensor),
            lambda: torch.empty(tensor.shape).copy_(tensor),
            lambda: torch.neg(tensor, out=torch.empty(tensor.shape, dtype=tensor.dtype)),
            lambda: tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).float() % 7,
            lambda: copy.deepcopy(tensor),
        ]
        self.kept.append(self.rng.choice(ways)())

    def change(self):
        tensor, other = self.view(self.own()), self.own()
        ways = [
            lambda: tensor.mul_(2),
            tensor.zero_,
            lambda: tensor.copy_(other.flatten()[0].clone()),
            lambda: torch._foreach_neg_([tensor]),
            lambda: self.kept.append(tensor.clone().unsqueeze_(0).transpose_(0, -1)),
            lambda: tensor.__setitem__(..., 3),
        ]
        self.rng.choice(ways)()

    def escape(self):
        tensor = self.rng.choice([self.own, self.param])()
        match self.rng.randrange(5):
            case 4:
                tensor.data_ptr()  # Native code cannot make a computed tensor read itself.
                capsule = torch.utils.dlpack.to_dlpack(tensor)
                self.seen.append(torch.from_dlpack(capsule).tolist())
            case 0:
                self.seen.append(tensor.tolist())
            case 1:
                self.seen.append(ctypes.string_at(tensor.data_ptr(), tensor.itemsize))
            case 2 if tensor.dtype is not torch.bfloat16:
                tensor.detach().numpy()[...] *= 2
            case 3:
                self.addresses.append(((param := self.param()).data_ptr(), param.nbytes))

    def read_back(self):
        place = self.view(self.param())
        self.seen.append(self.rng.choice([place.clone, place.max, place.double])().tolist())

    def overwrite(self):
        tensor = self.view(self.own())
        place = self.place_for(tensor.shape)
        ways = [
            place.zero_,
            place.neg_,
            lambda: place.add_(tensor),
            lambda: place.copy_(tensor + 1),
        ]
        self.rng.choice(ways)()


def new_model():
    params = [nn.Parameter(torch.ones(5, 8, 8, dtype=dtype)) for dtype in FLOATS]
    return nn.ParameterList(params)


def compare(seed, pool, folder):
    """Returns the report of our run."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    weights = [weight(rng, folder / f"{seed}-{n}.safetensors") for n in range(4)]
    plain, ours = Program(seed, new_model(), pool), Program(seed, new_model(), pool)
    with torch.no_grad():
        plain.run(values for _, values in weights)
    with CopyRecorder(ours.model, ReadContext(), LoadReport()) as recorder, recorder.watching():
        ours.run(recorder.feed(f"w{n}", lazy) for n, (lazy, _) in enumerate(weights))
    assert ours.seen == plain.seen, seed
    actuals, expecteds = ([*run.model.parameters(), *run.kept] for run in (ours, plain))
    for actual, expected in zip(actuals, expecteds, strict=True):
        assert actual.dtype is expected.dtype and torch.equal(actual, expected), seed
    return recorder.report


@pytest.mark.parametrize("inference", [False, True])
def test_random_programs_give_what_a_plain_loop_gives(monkeypatch, pool, tmp_path, inference):
    monkeypatch.setattr(operations, "_READ_COST", 1)  # So that small tensors are read in parts.
    first = 1000 * inference
    with torch.inference_mode(inference):
        reports = [compare(seed, pool, tmp_path) for seed in range(first, first + 60)]
    assert sum(report.planned_share > 0.1 for report in reports) > 15
    assert len({reason for report in reports for reason in report.bytes_unplanned}) > 10
