"""Which tensors an engine may leave unused."""

import logging
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shardload import CheckpointError, open_checkpoint
from shardload.loader.capture.coverage import Layers
from shardload.serving.plugins.loading import Options, captured_load, engine_pipeline

UP = "mlp.up_proj.weight"
BODY = [f"model.layers.{layer}.{UP}" for layer in range(2)]


def load(tmp_path, taken, dropped, **config):
    save_file({name: torch.ones(4) for name in (*taken, *dropped)}, tmp_path / "model.safetensors")
    model, layers = nn.ParameterList(torch.zeros(4) for _ in taken), Layers()
    layers.config = SimpleNamespace(num_hidden_layers=2, **config)
    pipeline = engine_pipeline(model, "", Options(), logging.root)
    with pipeline, captured_load(pipeline, layers, logging.root, quantized=False) as recorder:
        for name, tensor in recorder.tensors(open_checkpoint(tmp_path).items()):
            if name in taken:
                model[taken.index(name)].data.copy_(tensor)
    return model


@pytest.mark.parametrize(
    ("taken", "dropped", "config"),
    [
        (BODY[:1], BODY[1], {}),
        (BODY, f"model.layers.2.{UP}", {"num_nextn_predict_layers": 1}),
        (BODY, f"model.layers.4.{UP}", {"num_mtp_modules": 3}),
        (BODY, f"mtp.layers.2.{UP}", {}),
        (BODY, f"talker.model.layers.5.{UP}", {}),
        ([f"vision_tower.layers.1.{UP}"], f"vision_tower.layers.2.{UP}", {}),
        ([f"vpm.layers.3.{UP}"], f"vpm.layers.4.{UP}", {}),
        (BODY, "model.layers.1.mlp.experts.3.up_proj.weight", {}),
        (BODY, "model.layers.1.self_attn.k_proj.weight", {"num_kv_shared_layers": 1}),
        (BODY, "model.layers.1.self_attn.rotary_emb.inv_freq", {}),
        (BODY, "model.layers.1.self_attn.k_scale", {}),
    ],
)
def test_what_valid_checkpoints_have_to_spare(tmp_path, taken, dropped, config):
    assert all(param.eq(1).all() for param in load(tmp_path, taken, [dropped], **config))


@pytest.mark.parametrize(
    ("taken", "dropped", "config", "pattern"),
    [
        (BODY, f"model.layers.2.{UP}", {}, r"'model\.layers\.2' is stored"),
        (BODY[:1], f"model.layers.2.{UP}", {}, r"'model\.layers\.2' is stored"),
        (BODY, f"model.layers.3.{UP}", {"num_nextn_predict_layers": 1}, r"layers\.3' is stored"),
        (["h.0.fc.weight"], "h.2.fc.weight", {}, r"'h\.2' is stored"),
        (BODY, "model.layers.1.self_attn.q_norm.weight", {}, r"q_norm\.weight' has no place"),
        (BODY, "model.layers.1.mlp.gate.e_score_correction_bias", {}, "bias' has no place"),
    ],
)
def test_what_would_change_the_model(tmp_path, taken, dropped, config, pattern):
    with pytest.raises(CheckpointError, match=pattern):
        load(tmp_path, taken, [dropped], **config)
