"""Tensors in memory, where the sender's or the model's are on a GPU."""

import pytest
import torch
from gpu_support import GPU

import shardload
from sent_tensors import assert_holds
from support import tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("sender", "device"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("send", [dict, dict.items], ids=["mapping", "iterable"])
def test_a_reload_equals_a_load_from_files(tmp_path, sender, device, send):
    for seed in 0, 1:
        trained = tiny_model(seed=seed, intermediate_size=400)
        trained.save_pretrained(tmp_path / str(seed))
    options = {"group": shardload.ParallelGroup(1, 2), "device": device, "dtype": torch.bfloat16}
    model, expected = (shardload.from_pretrained(tmp_path / name, **options) for name in "01")
    tensors = dict(trained.to(sender).state_dict())
    shardload.reload(model, send(tensors))
    assert_holds(model, expected)
    shardload.load_model(model, tmp_path / "0")
    shardload.load_model(model, send(tensors))
    assert_holds(model, expected)
