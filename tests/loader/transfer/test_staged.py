"""The commit of a reload to a GPU, over a fake `torch.cuda`."""

import gc

import pytest
import torch
from safetensors.torch import save_file

from fake_cuda import FakeCuda
from shardload import CheckpointError
from shardload.loader.reload import stage_reload
from shardload.loader.transfer.cuda.ring import STAGES


@pytest.fixture
def turned(tmp_path):
    """A module with a strided parameter and a plain one, a file for it, and the file's values."""
    module, generator = torch.nn.Module(), torch.manual_seed(0)
    values = {name: torch.randn(70, 300, generator=generator) for name in ("turned", "plain")}
    module.turned = torch.nn.Parameter(torch.zeros(300, 70).T)
    module.plain = torch.nn.Parameter(torch.zeros(70, 300))
    save_file(values, tmp_path / "model.safetensors")
    return module, tmp_path / "model.safetensors", values


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("stalled", [None, "copies", "kernels"])
def test_it_goes_through_pinned_memory_and_allocates_nothing(
    turned, monkeypatch, stalled, in_memory
):
    module, path, values = turned
    with FakeCuda(stalled=stalled) as cuda:
        staged = stage_reload(module, values if in_memory else path)
        before = cuda.bytes_from_pinned
        assert cuda.pinned and not module.plain.any()
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda *_, **__: pytest.fail("it allocates"))
            staged.commit()
        assert cuda.bytes_from_pinned - before >= sum(value.nbytes for value in values.values())
        assert not cuda.pinned
    torch.testing.assert_close(dict(module.state_dict()), values, atol=0, rtol=0)


def test_a_full_device_fails_the_staging(turned, monkeypatch):
    module, _, values = turned
    empty = torch.empty

    def full(size, **options):
        if isinstance(size, tuple) and size[0] == STAGES:
            raise torch.OutOfMemoryError
        return empty(size, **options)

    del module.turned
    with FakeCuda() as cuda:
        monkeypatch.setattr(torch, "empty", full)
        with pytest.raises(CheckpointError, match=r"no memory for .* of staging"):
            stage_reload(module, {"plain": values["plain"]})
        assert not cuda.pinned
    assert not module.plain.any()


def test_a_reload_that_is_discarded_or_forgotten_unpins_its_ring(turned):
    module, path, _ = turned
    with FakeCuda() as cuda:
        discarded = stage_reload(module, path)
        discarded.discard()
        assert not cuda.pinned
        stage_reload(module, path)
        gc.collect()
        assert cuda.most_pinned and not cuda.pinned
