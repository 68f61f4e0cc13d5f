"""Settings whose names end in `_layers`, as `transformers_config` passes them on."""

import json

import pytest
import transformers

from shardload import CheckpointError
from shardload.parallel.models.swap import transformers_config


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("Gemma4TextConfig", {"num_kv_shared_layers": 0}),
        ("Qwen2Config", {"max_window_layers": 0}),
        ("Qwen3MoeConfig", {"mlp_only_layers": [0, 2]}),
    ],
)
def test_what_is_no_depth_may_be_zero_or_a_list(name, stated):
    config_class = getattr(transformers, name)
    ours = transformers_config(config_class, stated, "a test")
    assert ours.to_dict() == config_class(**stated).to_dict()


def test_gemma_4s_saved_config_keeps_only_the_own_settings_of_its_layers():
    original = transformers.Gemma4TextConfig(num_hidden_layers=6, global_head_dim=64)
    stated = json.loads(original.to_json_string())
    for overrides in stated["per_layer_config"].values():
        overrides["attn_implementation"] = "owner/kernel"
    assert transformers_config(type(original), stated, "a test").to_dict() == original.to_dict()


@pytest.mark.parametrize("depth", [0, 10**6, "2"])
def test_a_depth_is_still_checked(depth):
    with pytest.raises(CheckpointError, match="num_hidden_layers"):
        transformers_config(transformers.Qwen2Config, {"num_hidden_layers": depth}, "a test")
