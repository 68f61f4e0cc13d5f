"""The keys of config.json, against the installed transformers."""

import dataclasses
import inspect
import re
import sys

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, modeling_rope_utils

import shardload
from shardload import CheckpointError
from shardload.parallel.models.config_fields import DECODER_FIELDS
from shardload.parallel.models.decoder_config import FAMILIES
from shardload.parallel.models.rope import ROPE_FIELDS
from support import TOKENS, assert_close, cli, edit_json, reference_logits, tiny_model

LENGTH = "original_max_position_embeddings"
LONG = TOKENS * 4


def keys_read_by(*modules):
    """A config keeps any key, so code can act on some that no class declares."""
    source = "".join(map(inspect.getsource, modules))
    return set(re.findall(r'(?:get|has)attr\((?:self\.)?config, "(\w+)"', source))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_field_of_the_config_is_honoured_refused_or_harmless(model_type):
    config = CONFIG_MAPPING[model_type]
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config]
    names = {field.name for field in dataclasses.fields(config)}
    names |= {*config().to_dict(), *config.attribute_map}
    names |= keys_read_by(sys.modules[model.__module__], transformers.masking_utils)
    assert DECODER_FIELDS.unlisted(names) == []


def test_every_key_that_loading_acts_on_is_listed():
    names = keys_read_by(transformers.PreTrainedModel.from_pretrained, transformers.cache_utils)
    created = inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    names |= set(re.findall(r'kwargs\.(?:pop|get)\("([a-z]\w+)"', created))
    read = inspect.getsource(transformers.PreTrainedConfig.get_config_dict)
    names |= set(re.findall(r'config_dict\["(\w+)"\]', read))
    assert {"transformers_weights", "per_layer_config", "configuration_files"} <= names
    assert DECODER_FIELDS.unlisted(names) == []


def test_every_rope_type_and_parameter_is_listed():
    functions = modeling_rope_utils.ROPE_INIT_FUNCTIONS
    assert ROPE_FIELDS.keys() == {"default", *functions}
    for kind, function in functions.items():
        read = re.findall(r'rope_parameters\w*(?:\[|\.get\()"(\w+)"', inspect.getsource(function))
        assert read and ROPE_FIELDS[kind].unlisted(read) == []
    for name in modeling_rope_utils.RopeParameters.__annotations__:
        assert any(not fields.unlisted([name]) for fields in ROPE_FIELDS.values()), name


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


@pytest.mark.parametrize(
    ("changes", "warning", "limit"),
    [
        (rope("yarn", factor=4.0, attn_factor=0.878, **{LENGTH: 256}), "'attn_factor'", None),
        (rope("linear", factor=4.0, beta_fast=8.0), "'beta_fast'", None),
        (rope("yarn", factor=4.0, extrapolation_factor=1, **{LENGTH: 256}), None, None),
        (rope("default", mrope_section=[1, 1, 2]), None, None),
        (rope("dynamic", factor=4.0) | {"max_position_embeddings": 48}, "is 48 tokens", 48),
        (
            rope("longrope", short_factor=[1, 2, 3, 5], long_factor=[9] * 4, **{LENGTH: 48}),
            "is 48 tokens",
            48,
        ),
        ({"dual_chunk_attention_config": {"chunk_size": 48, "local_size": 8}}, "is 48 tokens", 48),
        ({"attention_chunk_size": 48}, "is 48 tokens", 48),
        ({"per_layer_config": {"0": {}, "1": {"rms_norm_eps": 1e-6}}}, None, None),
        ({"scale_emb": 12}, "'scale_emb'", None),
        ({"sliding_window": 4}, "class that saved the model", None),
        ({"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}}, "own code", None),
        *(
            ({"architectures": [name], "embedding_multiplier": 1.0}, None, None)
            for name in ("LLaMAForCausalLM", "FSDPLlamaForCausalLM", "MistralForCausalLM")
        ),
        *(
            ({"architectures": [n]}, None, None)
            for n in ("llamaforcausallm", "AutoModelForCausalLM")
        ),
        ({"architectures": None, "residual_multiplier": 1, "sliding_window": 4096}, None, None),
        ({"unsloth_version": "2025.1", "logit_scale": 1.0, "use_mrope": False}, None, None),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_unusual_settings_give_the_logits_of_transformers(llama, recwarn, changes, warning, limit):
    edit_json(llama / "config.json", **changes)
    model = shardload.from_pretrained(llama, device="cpu")
    reasons = list(model.load_report.warnings.values())
    assert [warning in reason for reason in reasons] == [True] * bool(warning)
    assert len([w for w in recwarn if "the config of" in str(w.message)]) == len(reasons)
    reference = AutoModelForCausalLM.from_pretrained(llama, trust_remote_code=False)
    assert_close(model(torch.tensor(LONG)), reference_logits(reference, LONG))
    assert model.text_limits.max_length == (limit or 1024)
    if limit:
        with pytest.raises(CheckpointError, match="context of 48"):
            model(torch.tensor([*LONG, 1]))
        assert len(shardload.generate(model, LONG[:45]).token_ids) == 3


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"architectures": ["GraniteForCausalLM"], "logits_scaling": 8}, "logits_scaling"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "architectures"),
        ({"architectures": None, "scale_emb": 12}, "scale_emb"),
        ({"architectures": ["AutoModelForCausalLM"], "scale_emb": 12}, "scale_emb"),
        ({"architectures": ["MistralForCausalLM"], "sliding_window": 4}, "sliding_window"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (rope("linear", factor=4.0, factr=8.0), "factr"),
        (rope("yarn", factor=4.0, apply_yarn_scaling=False), "apply_yarn_scaling"),
    ],
)
def test_a_model_that_other_code_made_is_refused(llama, changes, key):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(CheckpointError, match=f"'{key}' is"):
        shardload.from_pretrained(llama)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_plan_gives_the_warnings_of_a_load(llama, flags):
    edit_json(llama / "config.json", scale_emb=12)
    result = cli("plan", llama, "--tp", 2, *flags)
    assert result.returncode == 0 and result.stderr.count("warning: the config of") == 1


def test_huge_sizes_are_refused_before_memory_is_taken(llama):
    edit_json(llama / "config.json", hidden_size=2**30, intermediate_size=2**30)
    with pytest.raises(CheckpointError, match="past the limit"):
        shardload.from_pretrained(llama)
    edit_json(llama / "config.json", model_type="clip_text_model", max_position_embeddings=2**30)
    edit_json(llama / "config.json", hidden_size=9, hidden_act="gelu")
    with pytest.raises(CheckpointError, match="1,073,741,824 positions; the limit is"):
        shardload.from_pretrained(llama)


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"head_dim": None}, "'head_dim' is missing from the config, so it is 2, but .* need 8"),
        ({"head_dim": 4}, "'head_dim' is 4 in .* need 8, or 18 attention heads and 6 KV heads"),
        ({"num_key_value_heads": None}, "'num_key_value_heads' is missing .* need 3"),
        ({"num_attention_heads": 6}, "'num_attention_heads' is 6 .* need 9"),
        ({"vocab_size": 32}, "'vocab_size' is 32 .* need 37"),
        ({"intermediate_size": 40}, "'intermediate_size' is 40 .* need 41"),
        ({"num_hidden_layers": 1}, "'num_hidden_layers' is 1 .* need 2"),
    ],
)
def test_the_setting_that_explains_the_shapes_is_named_first(tmp_path, changes, hint):
    tiny_model("mistral").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError) as raised:
        shardload.from_pretrained(tmp_path)
    assert re.match(hint, raised.value.problems[0])
    assert "the config" not in raised.value.problems[1]
