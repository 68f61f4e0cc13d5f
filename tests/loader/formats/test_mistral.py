"""Mistral's own format, against transformers' models and against Mistral's own arithmetic."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import shardload
from packed_models import FORMATS, random_weight
from shardload import CheckpointError
from support import TOKENS, assert_close, cli, edit_json, randomise

PARAMS = {"dim": 16, "n_layers": 2, "head_dim": 8, "hidden_dim": 32, "n_heads": 4}
PARAMS |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 40, "rope_theta": 100.0}
CONFIG = {"hidden_size": 16, "num_hidden_layers": 2, "head_dim": 8, "intermediate_size": 32}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
CONFIG |= {"vocab_size": 40, "sliding_window": None, "rope_theta": 100.0}

LENGTH = {"original_max_position_embeddings": 4}
YARN = {"factor": 8, "alpha": 1, "beta": 2, **LENGTH}
ROPE = {"rope_type": "yarn", "factor": 8.0, "beta_slow": 1.0, "beta_fast": 2.0, **LENGTH}
ROPE |= {"rope_theta": 100.0}
SCALED = {"yarn": YARN | {"apply_scale": False}, "llama_4_scaling": {"beta": 0.5, **LENGTH}}
SCALED_ROPE = ROPE | {"attention_factor": 1.0, "llama_4_scaling_beta": 0.5}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
LATENT |= {"v_head_dim": 6}
TWO_OF_FOUR = {"num_experts": 4, "num_experts_per_tok": 2}
SHARED = {"expert_hidden_dim": 12, "num_shared_experts": 1, "first_k_dense_replace": 1}
SHARED |= {"routed_scale": 1.5, "route_every_n": 1, "expert_parallel": 8, "num_expert_groups": 1}
EYES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_channels": 3}
EYES |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2, "rope_theta": 50.0}
MERGING = {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "adapter_bias": False}
MERGING |= {"add_pre_mm_projector_layer_norm": True}
IMAGE = 39

# The additions to params.json, and the same model in transformers.
MODELS = {
    "plain": ({}, "mistral", {}),
    "window": ({"sliding_window": "3"}, "mistral", {"sliding_window": 3}),
    "yarn": ({"yarn": YARN}, "mistral", {"rope_parameters": ROPE}),
    "pattern": (
        {"sliding_window": [None, 3]},
        "ministral",
        {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "scaled": (
        SCALED | {"tied_embeddings": True},
        "ministral3",
        {"rope_parameters": SCALED_ROPE, "tie_word_embeddings": True},
    ),
    "experts": ({"moe": TWO_OF_FOUR}, "mixtral", {"num_local_experts": 4}),
    "latent": (
        SCALED | LATENT | {"n_kv_heads": 4, "moe": TWO_OF_FOUR | SHARED},
        "mistral4",
        LATENT
        | {"rope_parameters": SCALED_ROPE, "num_key_value_heads": 4, "moe_intermediate_size": 12}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
        | {"routed_scaling_factor": 1.5},
    ),
    "pixtral": (
        {"vision_encoder": EYES | {"image_token_id": IMAGE}},
        "llava",
        {"vision_feature_select_strategy": "full"},
    ),
    "merging": (
        {"vision_encoder": EYES | MERGING | {"image_token_id": IMAGE}},
        "mistral3",
        {"spatial_merge_size": 2, "multimodal_projector_bias": False, "tie_word_embeddings": False},
    ),
}
MODELS["latent, with plain queries"] = tuple(
    each if each == "mistral4" else each | {"q_lora_rank": None} for each in MODELS["latent"]
)
WORDS = """model.language_model.= model.= embed_tokens=tok_embeddings lm_head=output
    self_attn=attention q_proj=wq k_proj=wk v_proj=wv o_proj=wo q_a_proj=wq_a q_b_proj=wq_b
    kv_a_proj_with_mqa=wkv_a_with_mqa kv_b_proj=wkv_b _a_layernorm=_a_norm gate_proj=w1 up_proj=w3
    down_proj=w2 input_layernorm=attention_norm post_attention_layernorm=ffn_norm
    vision_tower=vision_encoder multi_modal_projector.linear_1=vision_language_adapter.w_in
    multi_modal_projector.linear_2=vision_language_adapter.w_out mlp=feed_forward
    multi_modal_projector.norm=pre_mm_projector_norm multi_modal_projector.="""


def reference(kind, settings):
    if kind in ("llava", "mistral3"):
        config = transformers.AutoConfig.for_model(
            kind,
            text_config={"model_type": "mistral", **CONFIG},
            vision_config={"model_type": "pixtral", "hidden_act": "silu", **EYES},
            **{"vision_feature_layer": -1, "image_token_index": IMAGE, **settings},
        )
        return randomise(transformers.AutoModelForImageTextToText.from_config(config))
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIG | settings)))
    return randomise(getattr(transformers, f"{kind.title()}ForCausalLM")(config))


def mistrals_tensors(model):
    tensors = {}
    for name, value in model.named_parameters():
        for pair in WORDS.split():
            name = name.replace(*pair.split("="))
        if model.config.model_type == "mistral4":
            name = re.sub(r"feed_forward\.(?!w\d)", "", name)
        elif re.search(r"\.w[qk]\.", name):
            value = value.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
        if ".experts." not in name:
            tensors[name] = value
            continue
        for index, expert in enumerate(value):
            parts = {"w2": expert} if name.endswith("w2") else {"w1": expert[: len(expert) // 2]}
            parts |= {} if "w2" in parts else {"w3": expert[len(expert) // 2 :]}
            stem = name.rpartition(".")[0]
            tensors |= {f"{stem}.{index}.{key}.weight": part for key, part in parts.items()}
    return {name: value.detach().clone().contiguous() for name, value in tensors.items()}


def write(folder, tensors, **params):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    save_file(tensors, folder / "consolidated.safetensors")
    return folder


@torch.no_grad()
def logits(model):
    tokens, images = TOKENS, {}
    if vision := getattr(model.config, "vision_config", None):
        tokens = TOKENS + [IMAGE] * (16 // getattr(model.config, "spatial_merge_size", 1) ** 2)
        pixels = torch.arange(192.0).reshape(1, 3, 8, 8).sin()
        images = {"pixel_values": pixels, "image_sizes": torch.tensor([[vision.image_size] * 2])}
    result = model(torch.tensor([tokens]), **images)
    return getattr(result, "logits", result)[0]


def loaded_logits(group, source, **options):
    return logits(shardload.from_pretrained(source, group=group, device="cpu", **options))


@pytest.fixture(scope="module")
def plain():
    return reference("mistral", {})


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_is_the_model_of_transformers(ranks, tmp_path, name):
    params, kind, settings = MODELS[name]
    model = reference(kind, settings)
    folder = write(tmp_path, mistrals_tensors(model), **params)
    for ours in ranks.run(2, loaded_logits, folder):
        assert_close(ours, logits(model))


def test_neighbouring_rows_rotate_together(plain, tmp_path):
    """One layer's attention, with the rotation as Mistral computes it: on complex numbers."""
    tensors = mistrals_tensors(plain)
    model = shardload.from_pretrained(write(tmp_path, tensors), device="cpu")
    seen = []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, x, y: seen.extend((x[0], y)))
    logits(model)
    weight = {key: tensors[f"layers.0.attention.w{key}.weight"] for key in "qkvo"}
    q, k, v = ((seen[0] @ weight[key].T).unflatten(1, (-1, 8)).transpose(0, 1) for key in "qkv")
    turns = torch.exp(1j * torch.arange(12.0)[:, None] * 100 ** -(torch.arange(4) / 4))
    q, k = (torch.view_as_complex(each.unflatten(2, (4, 2))) * turns for each in (q, k))
    q, k = (torch.view_as_real(each).flatten(2) for each in (q, k))
    heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_close(seen[1], heads.transpose(0, 1).flatten(1) @ weight["o"].T)


FP8 = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
BLOCKS = {"qscheme_weight": "BLOCK", "qscheme_act": "BLOCK", "block_size_in": 16}


def write_fp8(folder, tensors, rows, scheme):
    """Replaces `tensors` with the values that the files stand for. `rows` share a scale."""
    stored, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"\.w\w\.", name)]:
        height, width = tensors[name].shape
        grid = (height // (rows or height), width // scheme.get("block_size_in", width))
        scale = torch.rand(grid, generator=generator) + 0.5
        stored[name] = tensors[name].to(torch.float8_e4m3fn)
        whole = torch.kron(scale, torch.ones(height // grid[0], width // grid[1]))
        tensors[name] = stored[name].float() * whole
        stored[name.replace("weight", "qscale_weight")] = scale if rows else scale.reshape(())
        stored[name.replace("weight", "qscale_act")] = torch.tensor(0.5)
    return write(folder, stored, quantization=FP8 | scheme)


@pytest.mark.parametrize("quantized", ["dequantize", "packed"])
@pytest.mark.parametrize(
    ("rows", "scheme"), [(0, {}), (1, {}), (8, BLOCKS | {"block_size_out": 8})]
)
def test_fp8_scales_follow_their_rows(plain, tmp_path, rows, scheme, quantized):
    tensors = mistrals_tensors(plain)
    folder = write_fp8(tmp_path / "fp8", tensors, rows, scheme)
    expected = loaded_logits(None, write(tmp_path / "floats", tensors))
    assert_close(loaded_logits(None, folder, quantized=quantized), expected)


def test_scales_of_the_inputs_keep_their_order(tmp_path):
    """Q is square in most releases, so it has as many of these as rows."""
    tensors = mistrals_tensors(reference("mistral", {"hidden_size": 32}))
    stem, scales = "layers.0.attention.wq.", torch.linspace(0.5, 2, 32)
    codes = tensors[f"{stem}weight"].to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": torch.tensor(1.0), "pre_quant_scale": scales}
    stored = tensors | {stem + part: value for part, value in parts.items()}
    stated = {"quant_method": "modelopt", "quant_algo": "FP8"}
    folder = write(tmp_path / "fp8", stored, dim=32, quantization_config=stated)
    floats = write(tmp_path / "floats", tensors | {f"{stem}weight": codes.float() * scales}, dim=32)
    assert_close(loaded_logits(None, folder), loaded_logits(None, floats))


def test_codes_that_are_not_stored_by_row_are_refused(plain, tmp_path):
    stored, _ = random_weight("nf4", 32, 16)
    stored = {f"layers.0.attention.wq.{part}": value for part, value in stored.items()}
    write(tmp_path, mistrals_tensors(plain) | stored, quantization_config=FORMATS["nf4"][0])
    with pytest.raises(CheckpointError, match=r"(?s)cannot be reordered.*wq\.weight"):
        shardload.from_pretrained(tmp_path)


def test_scales_that_cut_a_head_are_refused(plain, tmp_path):
    write_fp8(tmp_path, mistrals_tensors(plain), 4, BLOCKS | {"block_size_out": 4})
    with pytest.raises(CheckpointError, match=r"(?s)cannot be reordered.*wq\.qscale_weight"):
        shardload.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"nope": "rope,nope"}, "nope"),
        ({"causal": False}, "causal"),
        ({"activation": "gelu"}, "activation"),
        ({"sliding_window": [3, 4]}, "sliding_window"),
        ({"yarn": YARN | {"gamma": 2}}, "gamma"),
        ({"moe": TWO_OF_FOUR | {"routed_scale": 2}}, "routed_scale"),
        ({"moe": TWO_OF_FOUR, **SCALED}, "only one of"),
        ({"quantization": {"qformat_weight": "int4"}}, "qformat_weight"),
        ({"n_heads": None}, "n_heads"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(plain, tmp_path, params, named):
    with pytest.raises(CheckpointError, match=rf"(?s)params\.json.*{named}"):
        shardload.from_pretrained(write(tmp_path, mistrals_tensors(plain), **params))


def test_shards_beside_the_other_format(plain, tmp_path):
    tensors = mistrals_tensors(plain)
    write(tmp_path, tensors).joinpath("consolidated.safetensors").unlink()
    files = {n: f"consolidated-0000{1 + ('.0.' in n)}-of-00002.safetensors" for n in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    index = tmp_path / "consolidated.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert_close(loaded_logits(None, tmp_path), logits(plain))

    other = randomise(reference("mistral", {}), seed=1)
    other.save_pretrained(tmp_path)
    edit_json(tmp_path / "params.json", unheard_of=1)  # config.json now describes both.
    assert_close(loaded_logits(None, tmp_path), logits(other))
    assert_close(loaded_logits(None, index), logits(plain))


def test_convert_and_load_model_give_each_reader_its_own_names(plain, tmp_path):
    tensors = mistrals_tensors(plain)
    folder = write(tmp_path / "own", tensors)
    assert cli("convert", folder, "--output", tmp_path / "usual").returncode == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "usual")
    assert_close(logits(theirs), logits(plain))
    shardload.load_model(randomise(theirs, seed=1), folder)
    assert_close(logits(theirs), logits(plain))

    native = nn.Module()
    for name, value in tensors.items():
        owner = native
        for part in name.split(".")[:-1]:
            owner = owner._modules.setdefault(part, nn.Module())
        owner.weight = nn.Parameter(torch.zeros_like(value))
    shardload.load_model(native, folder)
    assert_close(native.state_dict(), tensors)
