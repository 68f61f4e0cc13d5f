"""Tiny checkpoints with sizes that vLLM and SGLang accept, and ways to change them."""

import json
import shutil
import traceback
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertModel

from shardload.loader.capture.recorder import CopyRecorder
from shrunk_models import shrunk_model
from support import edit_json, tiny_model

SIZES = {
    "vocab_size": 100,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # Two ranks share it.
    "head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LAYER = "model.layers.1"
DOWN, KEY = f"{LAYER}.mlp.down_proj.weight", f"{LAYER}.self_attn.k_proj.weight"


def write_model(folder, model_type, **settings):
    model = tiny_model(model_type, **SIZES | settings)
    model.save_pretrained(folder)
    return model


def changed(original, folder, tensors, **config):
    """A copy of a checkpoint with other tensors and settings. None removes a tensor."""
    shutil.copytree(original, folder)
    weights = load_file(original / "model.safetensors") | tensors
    save_file({n: t for n, t in weights.items() if t is not None}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def write_lora(folder, model, modules):
    """A PEFT adapter of rank 2 and alpha 4. Returns what it adds to each weight."""
    folder.mkdir()
    tensors, deltas = {}, {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in modules:
            rows, columns = module.weight.shape
            down, up = torch.randn(2, columns) / 4, torch.randn(rows, 2) / 4
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            deltas[f"{name}.weight"] = 2 * up @ down
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": modules}
    edit_json(folder / "adapter_config.json", **config)
    return deltas


def assert_same(ours, default):
    torch.testing.assert_close(ours, default, atol=0, rtol=0, equal_nan=True)


def damaged_dense():
    """Changes to a model of `write_model`, each with a pattern for the message that refuses it."""
    return [
        ({DOWN: None}, r"layers\.1\.mlp\.down_proj\.weight' is missing"),
        ({KEY: None}, r"layers\.1\.self_attn\.(qkv|k)_proj\.weight' is missing"),
        ({"lm_head.weight": None}, r"'lm_head\.weight' is missing"),
        ({"model.norm.weight": None}, r"norm\.weight' is missing"),
        ({DOWN: torch.ones(128, 258)}, r"down_proj\.weight' has the shape \[128, 258\]"),
        ({KEY: torch.ones(64, 128)}, r"k_proj\.weight' has the shape \[64, 128\]"),
        ({DOWN: torch.ones(128, 256, dtype=torch.int8)}, "looks quantized"),
        ({DOWN: torch.full((128, 256), torch.nan)}, r"down_proj\.weight' gets NaN"),
        ({"model.norm.weight": torch.full((128,), 1e30)}, r"norm\.weight' gets a value of"),
        ({KEY.replace("weight", "bias"): torch.ones(32)}, r"k_proj\.bias' is not zero"),
        ({DOWN.replace("weight", "bias"): torch.ones(128)}, r"down_proj\.bias' is not zero"),
        ({f"{LAYER}.post_feedforward_layernorm.weight": torch.ones(128)}, "post_feedforward"),
        ({f"{DOWN}_scale_inv": torch.ones(1, 2)}, "weight_scale_inv"),
        ({DOWN.replace("1", "2"): torch.ones(128, 256)}, r"layers\.2"),
    ]


HARMLESS_SETTINGS = {"transformers_version": "4.40.0", "use_cache": False}


def other_configs(original):
    """Folders whose tensors fit the model but mean something else, with patterns for refusals."""
    settings = {
        "rope_theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        "rms_norm_eps": {"rms_norm_eps": 0.1},
        "quantization": {"quantization_config": QUANTIZED["fp8"][1]},
    }
    return [
        (changed(original, original.with_name(key), {}, **config), f"(?s)another model.*{key}")
        for key, config in settings.items()
    ]


def damaged_experts():
    down = f"{LAYER}.mlp.experts.1.down_proj.weight"

    def without(experts, *parts):
        names = (f"{LAYER}.mlp.experts.{e}.{part}_proj.weight" for e in experts for part in parts)
        return dict.fromkeys(names)

    return [
        (without([2], "down"), r"w2_weight' is missing .* experts 2$"),
        (without([3], "up"), r"w13_weight' is missing .* experts 3$"),
        (without(range(4), "up"), r"w13_weight' is missing .* experts 0, 1, 2, 3$"),
        (without(range(4), "down"), r"w2_weight' is missing$"),
        ({down: torch.ones(128, 64, dtype=torch.int8)}, "looks quantized"),
    ]


def fp8_tensors(weight, block=None):
    scale = {"weight_scale": torch.tensor(0.5)}
    if block:
        scale = {"weight_scale_inv": torch.rand([-(-size // block) for size in weight.shape])}
    return {"weight": weight.to(torch.float8_e4m3fn), **scale}


def packed(*shape):
    return torch.randint(2**30, shape, dtype=torch.int32)


def awq_tensors(weight):
    rows, columns = weight.shape
    return {
        "weight": None,
        "qweight": packed(columns, rows // 8),
        "qzeros": packed(columns // 32, rows // 8),
        "scales": torch.rand(columns // 32, rows).bfloat16(),
    }


def gptq_tensors(weight):
    rows, columns = weight.shape
    return {
        "weight": None,
        "qweight": packed(columns // 8, rows),
        "qzeros": packed(columns // 32, rows // 8),
        "scales": torch.rand(columns // 32, rows).bfloat16(),
        "g_idx": torch.arange(columns, dtype=torch.int32) // 32,
        "bias": torch.zeros(rows),
    }


def int8_tensors(weight):
    return {"weight": (weight * 100).to(torch.int8), "weight_scale": torch.rand(len(weight), 1)}


INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
QUANTIZED = {
    "fp8": (fp8_tensors, {"quant_method": "fp8", "activation_scheme": "dynamic"}),
    "fp8 blocks": (
        lambda weight: fp8_tensors(weight, 128),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "gptq": (
        gptq_tensors,
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True},
    ),
    "awq": (
        awq_tensors,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ),
    "int8": (
        int8_tensors,
        {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "ignore": ["lm_head"],
            "config_groups": {
                "all": {
                    "targets": ["Linear"],
                    "weights": INT8 | {"strategy": "channel"},
                    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
                }
            },
        },
    ),
}


def write_quantized(folder, scheme, model_type="qwen3", **settings):
    """Its projections have random codes. Two ranks can split them by blocks."""
    sizes = {"num_key_value_heads": 4, "head_dim": 64}
    experts = EXPERTS | {"moe_intermediate_size": 256} if model_type == "qwen3_moe" else {}
    plain = folder.with_name(f"{folder.name}-plain")
    write_model(plain, model_type, **sizes | experts | settings)
    quantize, config = QUANTIZED[scheme]
    tensors = {
        name.removesuffix("weight") + attribute: tensor
        for name, weight in load_file(plain / "model.safetensors").items()
        if name.endswith("_proj.weight")
        for attribute, tensor in quantize(weight).items()
        if attribute != "bias" or ".experts." not in name
    }
    if experts:  # As in released models, the routers stay as they are.
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
        key = "ignore" if "ignore" in config else "modules_to_not_convert"
        config = config | {key: ["lm_head", *routers]}
    return changed(plain, folder, tensors, quantization_config=config)


def write_many_experts(folder, scheme=None):
    """Each of two layers has 16."""
    if scheme:
        return write_quantized(folder, scheme, "qwen3_moe", num_experts=16)
    write_model(folder, "qwen3_moe", **EXPERTS | {"num_experts": 16, "moe_intermediate_size": 256})
    return folder


def experts_seen(config, compare):
    """How many experts of a layer the engine's own loader gets in the last load of `compare`."""
    real = CopyRecorder.feed
    with mock.patch.object(CopyRecorder, "feed", autospec=True, side_effect=real) as feed:
        compare(config)
    names = (call.args[1] for call in feed.mock_calls if call.args[0] is feed.call_args.args[0])
    parts = {name.split(".")[5] for name in names if name.startswith(f"{LAYER}.mlp.experts.")}
    return sum(map(str.isdigit, parts))


def write_mxfp4(folder):
    """gpt-oss, with its experts packed as they are in the released files."""
    plain, tensors = folder.with_name(f"{folder.name}-plain"), {}
    write_model(plain, "gpt_oss", num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2)
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = weight.shape
            blocks = experts, rows, columns // 32
            tensors[name] = None
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 125, blocks, dtype=torch.uint8)
    return changed(plain, folder, tensors, quantization_config={"quant_method": "mxfp4"})


def write_sentence_transformer(folder):
    """vLLM reads the last layer by itself, from a subfolder."""
    config = BertConfig(**SIZES, num_hidden_layers=1)
    BertModel(config).save_pretrained(folder)
    parts = {
        "Transformer": ("", None),
        "Pooling": ("1_Pooling", {"pooling_mode_mean_tokens": True}),
        "Dense": ("2_Dense", {"in_features": 128, "out_features": 16, "bias": False}),
    }
    modules = []
    for kind, (path, config) in parts.items():
        modules.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    save_file({"linear.weight": torch.randn(16, 128)}, folder / "2_Dense/model.safetensors")
    return folder


_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 256,
}
# Keys that released configs have and that the engines read, but that transformers does not write.
_RELEASED_KEYS = {
    "deepseek_v3": {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        "rope_parameters": _YARN,
    },
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe": {"head_dim": 16},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_next": {"full_attention_interval": 2},
}


def write_shrunk(folder, model_type, task="causal"):
    model = shrunk_model(model_type, task).bfloat16()
    model.config.get_text_config().update(_RELEASED_KEYS.get(model_type, {}))
    model.save_pretrained(folder)
    if model_type in ("gemma3", "llava"):  # The engines know only the released names.
        weights, tower = load_file(folder / "model.safetensors"), "vision_tower."
        renamed = {n.replace(tower, f"{tower}vision_model."): t for n, t in weights.items()}
        save_file(renamed, folder / "model.safetensors")
    return folder


def failures(function, cases):
    """For each of the named cases, how `function(*case)` failed. So they can share one launch."""
    found = dict.fromkeys(cases, "")
    for name, case in cases.items():
        try:
            function(*case)
        except Exception:
            found[name] = traceback.format_exc()
    return found


def overwrite(model):
    """So that what no loader writes is the same in all models."""
    for param in model.parameters():
        param.data.reshape(-1).view(torch.uint8).fill_(0x7F)


def state_of(model):
    return {
        name: tensor.reshape(-1).view(torch.uint8) if tensor.itemsize == 1 else tensor
        for name, tensor in ((name, param.data.clone()) for name, param in model.named_parameters())
    }
