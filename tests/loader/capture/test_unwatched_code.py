"""Loaders that leave torch's modes behind: for threads, native code and classes of their own."""

import contextlib
import ctypes
import logging
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shardload import CheckpointError, load_model, open_checkpoint
from shardload.loader.capture import recorder, transfers
from shardload.loader.capture.coverage import Layers
from shardload.loader.storage import prefetch
from shardload.serving.plugins.loading import Options, captured_load, engine_pipeline
from support import unmapped

NAMES = ("w0", "w1", "w2")
WHOLE = torch.arange(1024.0).view(32, 32)


@pytest.fixture
def path(tmp_path):
    save_file({name: WHOLE.clone() for name in NAMES}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture(params=[open_checkpoint, unmapped])
def source(request, path):
    return request.param(path)


def model_with(loader):
    model = nn.Module()
    for name in NAMES:
        setattr(model, name, nn.Parameter(torch.zeros(32, 32)))
        getattr(model, name).weight_loader = loader
    return model


def as_a_plugin(model, source):
    pipeline, layers = engine_pipeline(model, "", Options(), logging.root), Layers()
    layers.reported = ()
    with pipeline, captured_load(pipeline, layers, logging.root, quantized=False) as recorder:
        for name, weight in recorder.tensors(source.items()):
            getattr(model, name).weight_loader(getattr(model, name), weight)
            del weight  # One that is still held at the end is read whole.
    return recorder.report


@pytest.fixture(params=[load_model, as_a_plugin])
def load(request):
    return request.param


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


def test_another_thread_finds_the_copy_done(source, load, elsewhere):
    def loader(param, weight):
        param.data.copy_(weight)
        elsewhere(lambda: param.data.mul_(2))

    load(model := model_with(loader), source)
    assert_all(model, 2 * WHOLE)


def test_another_thread_may_copy(source, load, elsewhere):
    load(model := model_with(lambda p, w: elsewhere(lambda: p.data.copy_(w))), source)
    assert_all(model, WHOLE)


def test_a_large_copy_on_an_executor(tmp_path):
    model, values = nn.Linear(4096, 2048, bias=False), torch.randn(2048, 4096)
    save_file({"weight": values}, path := tmp_path / "model.safetensors")
    with ThreadPoolExecutor(1) as pool:
        model.weight.weight_loader = lambda p, w: pool.submit(p.data.copy_, w).result()
        for _ in range(2):  # The second load changes no value.
            load_model(model, path)
            assert torch.equal(model.weight, values)


def test_what_another_thread_leaves_out_is_refused(path, load, elsewhere):
    model = model_with(lambda p, w: elsewhere(lambda: p is model.w1 or p.data.copy_(w)))
    with pytest.raises(CheckpointError, match=r"'w1' (wrote nothing|is missing)"):
        load(model, open_checkpoint(path))


def test_what_another_thread_copies_is_checked(tmp_path, load, elsewhere):
    damaged = WHOLE.clone().index_fill_(0, torch.tensor(5), torch.nan)
    save_file({"w0": WHOLE, "w1": damaged, "w2": -WHOLE}, tmp_path / "model.safetensors")
    model = model_with(lambda p, w: elsewhere(lambda: p.data.copy_(w)))
    with pytest.raises(CheckpointError, match="'w1' gets NaN"):
        load(model, open_checkpoint(tmp_path))


@pytest.mark.parametrize("dim", [0, 1])
def test_another_thread_may_copy_a_part(path, elsewhere, dim):
    def loader(param, weight):
        own, other = zip(param.data.split([12, 20], dim), weight.split([12, 20], dim), strict=True)
        torch.Tensor.copy_(*own)
        elsewhere(lambda: torch.Tensor.copy_(*other))

    load_model(model := model_with(loader), path)
    assert_all(model, WHOLE)
    damaged = WHOLE.clone().index_fill_(0, torch.tensor(21), torch.nan)
    save_file({"w0": WHOLE, "w1": damaged, "w2": -WHOLE}, path)
    with pytest.raises(CheckpointError, match="'w1' gets NaN"):
        load_model(model_with(loader), path)


def test_columns_that_another_thread_leaves_out_are_refused(path, load, elsewhere):
    model = model_with(lambda p, w: elsewhere(lambda: p.data[:, :12].copy_(w[:, :12])))
    with pytest.raises(CheckpointError, match=r"'w1' (wrote nothing|is missing)"):
        load(model, open_checkpoint(path))


def test_a_loader_may_swap_its_parameter(source, load):
    model = model_with(lambda p, w: torch.utils.swap_tensors(p, nn.Parameter(w.clone())))
    load(model, source)
    assert_all(model, WHOLE)


def test_rows_that_are_only_changed_are_not_filled(path):
    def loader(param, weight):
        param.data[:16].copy_(weight[:16])
        param.data.add_(1)

    with pytest.raises(CheckpointError, match="left 512 of its 1,024 elements unwritten"):
        load_model(model_with(loader), path)


def test_views_of_one_buffer_are_each_compared_with_their_own_past(path, elsewhere):
    def loader(param, weight):
        elsewhere(lambda: param is left_out or param.data.copy_(weight))

    model = model_with(loader)
    for param, view in zip(model.parameters(), torch.randn(3, 32, 32), strict=True):
        param.data = view
    left_out = model.w1
    with pytest.raises(CheckpointError, match="'w1' wrote nothing"):
        load_model(model, path)
    left_out = None
    load_model(model, path)
    assert_all(model, WHOLE)


def test_another_thread_may_give_a_parameter_its_tensor(path, load, elsewhere):
    model = model_with(lambda p, w: elsewhere(lambda: setattr(p, "data", w)))
    load(model, open_checkpoint(path))
    os.truncate(path, 0)
    assert_all(model, WHOLE)


def test_an_earlier_view_finds_the_copy_done(source, load):
    def loader(param, weight):
        param.data.copy_(weight)
        seen.append(views[id(param)].max())
        views[id(param)] += 1

    model, seen = model_with(loader), []
    views = {id(param): param.detach().numpy() for param in model.parameters()}
    load(model, source)
    assert seen == [WHOLE.max()] * 3
    assert_all(model, WHOLE + 1)


def test_torchscript_finds_the_copy_done(source, load):
    double = torch.jit.CompilationUnit("def double(t):\n    return t.mul_(2)\n").double
    load(model := model_with(lambda p, w: double(p.data.copy_(w))), source)
    assert_all(model, 2 * WHOLE)


def test_native_code_may_copy_by_addresses(source, load):
    load(model := model_with(lambda p, w: ctypes.memmove(p.data_ptr(), w.data_ptr(), 4096)), source)
    assert_all(model, WHOLE)


def behind_torchs_back(tensor):
    """The export takes the address in C++, as an extension does."""
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))


def test_native_code_may_read_and_change_the_loaders_tensor(path, load):
    def loader(param, weight):
        behind_torchs_back(weight).numpy()[...] *= 2
        param.data.copy_(weight)

    stored = path.read_bytes()
    load(model := model_with(loader), open_checkpoint(path))
    assert_all(model, 2 * WHOLE)
    assert path.read_bytes() == stored


def test_native_code_gets_no_garbage_from_a_tensor_that_is_not_read(path, load):
    model = model_with(lambda param, weight: param.data.copy_(behind_torchs_back(weight)))
    with pytest.raises(CheckpointError, match=r"'w0'.*data_ptr\(\) first"):
        load(model, unmapped(path))


def test_a_profiler_changes_nothing(source, load):
    model = model_with(lambda param, weight: param.data.copy_(weight))
    sys.setprofile(profiler := lambda *_: None)
    try:
        report = load(model, source)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert report.planned_share == 1
    assert_all(model, WHOLE)


class Marked(nn.Parameter):
    def __init__(self, data):
        self.mark = "made"


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("make", [Marked, lambda w: w.as_subclass(Marked)])
def test_a_loader_may_make_its_own_kind_of_parameter(source, load, make, inference):
    names = iter(NAMES)
    model = model_with(lambda param, weight: setattr(model, next(names), make(weight.t())))
    with torch.inference_mode(inference):
        load(model, source)
    assert {type(param) for param in model.parameters()} == {Marked}
    assert hasattr(model.w2, "mark") == (make is Marked)
    assert_all(model, WHOLE.t())


def test_a_loader_cannot_hide_that_a_read_failed(path, load, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise CheckpointError("the disk failed")

    def loader(param, weight):
        with contextlib.suppress(Exception):
            param.data.copy_(weight)

    monkeypatch.setattr(transfers, "move_and_wait", fail_once)
    with pytest.raises(CheckpointError, match="the disk failed"):
        load(model_with(loader), unmapped(path))


@pytest.mark.parametrize("rows", [32, 8])
def test_a_cold_file_is_read_ahead_only_if_most_of_it_is_needed(path, monkeypatch, rows):
    def submit(job, table, buffers, *rest):
        if not buffers:
            starts.extend(table[:, 1])
        return real(job, table, buffers, *rest)

    real, starts = prefetch.Job.submit, []
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(prefetch, "_cold", lambda _: True)
    monkeypatch.setattr(recorder, "WINDOW_BYTES", 1024)
    monkeypatch.setattr(prefetch.Job, "submit", submit)
    model = model_with(lambda param, weight: param.data[:rows].copy_(weight[:rows]))
    as_a_plugin(model, open_checkpoint(path))
    assert bool(starts) == (rows == 32)
