"""Loaders that leave torch's modes behind: for threads, extensions and classes of their own."""

import contextlib
import logging
import queue
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shardload import CheckpointError, load_model, open_checkpoint
from shardload.loader.capture import stream
from shardload.loader.capture.coverage import Layers
from shardload.loader.storage import prefetch
from shardload.serving.plugins.loading import Options, captured_load, engine_pipeline

NAMES = ("w0", "w1", "w2")
WHOLE = torch.arange(1024.0).view(32, 32)


@pytest.fixture
def path(tmp_path):
    save_file({name: WHOLE.clone() for name in NAMES}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def model_with(loader):
    model = nn.Module()
    for name in NAMES:
        setattr(model, name, nn.Parameter(torch.zeros(32, 32)))
        getattr(model, name).weight_loader = loader
    return model


def as_a_plugin(model, path):
    pipeline = engine_pipeline(model, "", Options(), logging.root)
    with pipeline, captured_load(pipeline, Layers(), logging.root, quantized=False) as recorder:
        for name, weight in recorder.tensors(open_checkpoint(path).items()):
            getattr(model, name).weight_loader(getattr(model, name), weight)
    return recorder.report


@pytest.fixture(params=[load_model, as_a_plugin])
def load(request):
    yield request.param
    assert sys.getprofile() is None


def assert_all(model, expected):
    assert all(torch.equal(param, expected) for param in model.parameters())


@pytest.fixture(params=["new", "pool", "queue"])
def elsewhere(request):
    """Runs a step on another thread."""

    def on_a_new_thread(step):
        (thread := threading.Thread(target=step)).start()
        thread.join()

    def serve():
        for step in iter(steps.get, None):
            step()
            steps.task_done()

    steps = queue.Queue()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(serve)
        pool.submit(int).result()
        yield {
            "new": on_a_new_thread,
            "pool": lambda step: pool.submit(step).result(),
            "queue": lambda step: (steps.put(step), steps.join()),
        }[request.param]
        steps.put(None)


def test_another_thread_finds_the_copy_done(path, load, elsewhere):
    def loader(param, weight):
        param.data.copy_(weight)
        elsewhere(lambda: param.data.mul_(2))

    report = load(model := model_with(loader), path)
    assert "a loader runs on another thread" in report.bytes_unplanned
    assert_all(model, 2 * WHOLE)


def test_another_thread_may_give_a_parameter_its_tensor(path, load, elsewhere):
    load(model := model_with(lambda p, w: elsewhere(lambda: setattr(p, "data", w))), path)
    assert_all(model, WHOLE)


def test_an_extension_finds_the_copy_done(path, load, monkeypatch):
    def loader(param, weight):
        param.data.copy_(weight)
        sums.append(zlib.crc32(memory[id(param)]))

    monkeypatch.setattr(zlib.crc32, "__module__", "an_extension")
    model, sums = model_with(loader), []
    memory = {id(param): param.detach().numpy() for param in model.parameters()}
    load(model, path)
    assert sums == [zlib.crc32(WHOLE.numpy())] * 3


def test_torchscript_finds_the_copy_done(path, load):
    double = torch.jit.CompilationUnit("def double(t):\n    return t.mul_(2)\n").double
    load(model := model_with(lambda p, w: double(p.data.copy_(w))), path)
    assert_all(model, 2 * WHOLE)


def test_native_code_finds_values_in_the_loaders_tensor(path, load):
    def loader(param, weight):
        param.data.copy_(torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.t())))

    load(model := model_with(loader), path)
    assert_all(model, WHOLE.t())


def test_nothing_is_deferred_under_a_profiler(path, load):
    model = model_with(lambda param, weight: param.data.copy_(weight))
    sys.setprofile(profiler := lambda *_: None)
    try:
        report = load(model, path)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert report.bytes_unplanned["a loader runs under a profiler"] == 3 * WHOLE.nbytes
    assert_all(model, WHOLE)


class Marked(nn.Parameter):
    def __init__(self, data):
        self.mark = "made"


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "make",
    [Marked, lambda w: torch.Tensor._make_subclass(Marked, w), lambda w: w.as_subclass(Marked)],
)
def test_a_loader_may_make_its_own_kind_of_parameter(path, load, make, inference):
    names = iter(NAMES)
    model = model_with(lambda param, weight: setattr(model, next(names), make(weight.t())))
    with torch.inference_mode(inference):
        load(model, path)
    assert {type(param) for param in model.parameters()} == {Marked}
    assert hasattr(model.w2, "mark") == (make is Marked)
    assert_all(model, WHOLE.t())


def test_a_loader_cannot_hide_that_other_loaders_copies_were_lost(path, load, monkeypatch):
    def fail_once(batch):
        monkeypatch.undo()
        raise CheckpointError("the disk failed")

    def loader(param, weight):
        param.data.copy_(weight)
        with contextlib.suppress(Exception):
            param.sum()

    monkeypatch.setattr(stream, "sort_out", fail_once)
    with pytest.raises(CheckpointError, match="the disk failed"):
        load(model_with(loader), path)


@pytest.mark.parametrize("computes", [False, True])
def test_the_file_is_read_ahead_only_of_loaders_that_wait(path, load, monkeypatch, computes):
    def submit(job, rows, buffers, *rest):
        if not buffers:
            starts.extend(rows[:, 1])
        return real(job, rows, buffers, *rest)

    def loader(param, weight):
        param.data.copy_(weight * 1 if computes else weight)
        if computes and param is model.w0:
            assert max(starts) >= end_of_w0

    real, starts, model = prefetch.Job.submit, [], model_with(loader)
    end_of_w0 = path.stat().st_size - 2 * WHOLE.nbytes
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(prefetch.Job, "submit", submit)
    load(model, path)
    assert bool(starts) == computes
    assert_all(model, WHOLE)
