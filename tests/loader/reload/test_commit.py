"""The commit of a reload into strided blocks of a GPU, for which the CPU stands in."""

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from shardload import CheckpointError
from shardload.loader.reload import commit, stage_reload

RESERVE = 1000


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.copied_bytes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default:
            self.copied_bytes.append(args[0].nbytes)
        else:
            assert function.is_view, f"{function} may allocate"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def turned(tmp_path, monkeypatch):
    """A module with a strided parameter, a file for it, and the file's values."""
    monkeypatch.setattr(commit, "RESERVE_BYTES", RESERVE)
    monkeypatch.setattr(commit, "_needs_reserve", lambda target: not target.is_contiguous())
    module, values = torch.nn.Module(), torch.randn(7, 300, generator=torch.manual_seed(0))
    module.weight = torch.nn.Parameter(torch.zeros(300, 7).T)
    save_file({"weight": values}, tmp_path / "model.safetensors")
    return module, tmp_path / "model.safetensors", values


def test_it_goes_in_bounded_pieces_and_allocates_nothing(turned):
    module, path, values = turned
    staged = stage_reload(module, path)
    with Operations() as seen:
        staged.commit()
    assert torch.equal(module.weight, values)
    assert max(seen.copied_bytes) == RESERVE


def test_a_full_device_fails_the_staging(turned, monkeypatch):
    module, path, _ = turned
    empty = torch.empty

    def full(*size, **options):
        if size == (RESERVE,):
            raise torch.OutOfMemoryError
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(CheckpointError, match="on the GPU, which is full"):
        stage_reload(module, path)
    assert not module.weight.any()
