"""One wrong setting in the config of a model that transformers builds."""

import json
import math
import tempfile

import pytest
import torch
import transformers
from torch import nn

import shardload
from shardload import CheckpointError
from shardload.parallel.models import swap
from shrunk_models import shrunk_model
from support import assert_close, edit_json


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("shrunk")

    def with_settings(model_type, changes):
        if not (root / model_type).exists():
            shrunk_model(model_type).save_pretrained(root / model_type)
        checkpoint = shardload.open_checkpoint(root / model_type)
        return checkpoint.with_config({**checkpoint.config, **changes})

    return with_settings


def rope(**values):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **values}}


@pytest.mark.parametrize(
    ("model_type", "changes", "key"),
    [
        *(("gemma2", rope(rope_theta=v), "rope_theta") for v in (0, -1, "10000.0", math.nan)),
        ("gemma2", {"rope_parameters": None, "rope_theta": 0}, "rope_theta"),
        ("gemma2", rope(rope_type=None), "rope_type"),
        ("gemma2", rope(rope_type="linear", factor=0.0), "factor"),
        *(("gemma2", {"sliding_window": v}, "sliding_window") for v in (0, -1, None)),
        ("gemma2", {"num_key_value_heads": 0}, "num_key_value_heads"),
        ("gemma2", {"final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ("gemma2", {"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ("qwen2_moe", rope(rope_theta=0), "rope_theta"),
        *(("qwen2_moe", {"num_experts_per_tok": v}, "num_experts_per_tok") for v in (0, 9)),
        ("gpt2", {"activation_function": "GELU_NEW"}, "activation_function"),
        ("gpt2", {"vocab_size": -1}, "vocab_size"),
        ("gpt2", {"n_head": -4}, "n_head"),
        ("llama", {"hidden_act": "unheard_of"}, "hidden_act"),
    ],
)
def test_the_refusal_names_the_key_and_no_other(saved, model_type, changes, key):
    with pytest.raises(CheckpointError) as raised:
        shardload.from_pretrained(saved(model_type, changes))
    (problem,) = raised.value.problems
    assert f"{key}' is " in problem


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": None}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
        ("qwen2_moe", {"sliding_window": 0, "num_experts_per_tok": 8}),
    ],
)
def test_a_setting_may_be_turned_off(saved, model_type, changes):
    model = shardload.from_pretrained(saved(model_type, changes), device="cpu")
    assert model(torch.tensor([[1, 2]]), use_cache=False).logits.isfinite().all()


def test_a_buffer_that_is_computed_as_nan_is_refused():
    def construct(base):
        module = nn.Linear(2, 2)
        module.register_buffer("table", base ** torch.arange(0, 1, 0.5), persistent=False)
        module.register_buffer("mask", torch.tensor(-math.inf), persistent=False)
        return module

    assert swap.build_on_meta(lambda: construct(4.0), torch.float16, "x").table.tolist() == [1, 2]
    with pytest.raises(CheckpointError, match="table is not finite"):
        swap.build_on_meta(lambda: construct(-4.0), torch.float16, "x")


def test_the_public_builder_computes_the_buffers_that_transformers_does():
    reference = shrunk_model("gpt_bigcode")  # Its causal mask starts as `torch.ones`.
    model = swap.build_on_meta(lambda: type(reference)(reference.config), torch.float32, "x")
    assert dict(reference.named_buffers())
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def test_an_error_of_the_machine_is_not_blamed_on_the_config(saved, monkeypatch):
    checkpoint = saved("gpt2", {})
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    monkeypatch.setattr(transformers.GPT2Model, "post_init", lambda _: tempfile.gettempdir())
    with pytest.raises(CheckpointError, match=r"No usable temporary.*set TMPDIR") as raised:
        shardload.from_pretrained(checkpoint)
    assert "config" not in str(raised.value)


def test_a_swap_tables_config_has_the_rope_of_transformers_4(tmp_path):
    transformers.GemmaConfig().save_pretrained(tmp_path)
    older = {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(path := tmp_path / "config.json", rope_parameters=None, **older)
    stated = json.loads(path.read_text()) | {"attn_implementation": "eager"}
    config = swap.transformers_config(transformers.GemmaConfig, stated, "x")
    expected = transformers.GemmaConfig.from_pretrained(tmp_path).rope_parameters
    assert config.rope_parameters == expected and expected["factor"] == 8
    assert config._attn_implementation is None
    chosen = swap.transformers_config(type(config), stated, "x", also=["attn_implementation"])
    assert chosen._attn_implementation == "eager"
