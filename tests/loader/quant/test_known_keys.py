"""Keys of quantization_config: those of the exporters load, and any other is refused by name."""

import json

import pytest
import torch
import transformers
from compressed_tensors import quantization

import shardload
from packed_models import (
    FORMATS,
    assert_holds_slices_of,
    packable_model,
    random_weight,
    save_packed,
    save_with,
)
from shardload import CheckpointError
from shardload.loader.quant.known_keys import KEYS
from shardload.loader.quant.methods import METHODS, read_method
from support import TOKENS, assert_close, reference_logits

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INVERSE = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}


def compressed(weights=(), group=(), **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, **dict(weights)}}}
    groups["group_0"].update(group)
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


EXPORTS = {
    "AutoGPTQ": GPTQ
    | {"damp_percent": 0.1, "desc_act": True, "static_groups": False, "true_sequential": True}
    | {"model_name_or_path": "m", "model_file_base_name": "model", "is_marlin_format": False},
    "transformers 4": GPTQ
    | {"batch_size": 1, "cache_block_outputs": True, "exllama_config": {"version": 1}}
    | {"use_cuda_fp16": False, "use_exllama": True, "disable_exllama": False, "dataset": "c4"},
    "GPTQModel": GPTQ
    | {"method": "gptq", "lm_head": False, "pack_dtype": "int32", "meta": {"any": {"note": 1}}}
    | {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 8, "mse": 2.4}}},
    "GPTQModel 4": GPTQ | {"hyb_act": False, "pack_dtype": "int32", "meta": {"v2": False}},
    "auto-round": GPTQ
    | {"autoround_version": "0.5.1", "act_bits": 16, "amp": True, "iters": 1000, "lr": 0.001}
    | {"enable_norm_bias_tuning": False, "extra_config": {"gate": {"bits": 16, "data_type": "fp"}}},
    "AutoAWQ": {"quant_method": "awq", "zero_point": True, "w_bit": 4, "version": "GEMM"}
    | {"q_group_size": 128, "do_fuse": False, "backend": "autoawq"},
    "DeepSeek": FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    "Qwen": FP8 | {"weight_per_tensor": False, "act_per_tensor": False},
    "llm-compressor": compressed(
        {"observer": "minmax", "observer_kwargs": {"any": 1}, "actorder": "weight"},
        {"input_activations": {"dynamic": True}},
        global_compression_ratio=1.46,
        sparsity_config={"format": "dense", "global_sparsity": 0.1},
        transform_config={"config_groups": {}},
    ),
    "ModelOpt": NVFP4 | {"producer": {"name": "modelopt"}, "kv_cache_quant_algo": "FP8"},
    "keys without a value": GPTQ | {"novel": None, "other": {}},
}


@pytest.mark.parametrize("exporter", EXPORTS)
def test_the_keys_of_exporters_are_known(exporter):
    assert read_method(EXPORTS[exporter], "m").weights({}) == []


@pytest.mark.parametrize(
    ("method", "name", "given"),
    [
        ("gptq", "GPTQConfig", {"bits": 4}),
        ("awq", "AwqConfig", {}),
        ("auto-round", "AutoRoundConfig", {}),
        ("fp8", "FineGrainedFP8Config", {}),
        ("fbgemm-fp8", "FbgemmFp8Config", {}),
        ("mxfp4", "Mxfp4Config", {}),
        ("bitsandbytes", "BitsAndBytesConfig", {}),
    ],
)
def test_every_key_of_the_installed_transformers_is_known(method, name, given):
    assert not getattr(transformers, name)(**given).to_dict().keys() - KEYS[method].keys()


def test_every_key_of_the_installed_compressed_tensors_is_known():
    top = KEYS["compressed-tensors"]
    group = top["config_groups"]["*"]
    assert not quantization.QuantizationConfig.model_fields.keys() - top.keys()
    assert not quantization.QuantizationScheme.model_fields.keys() - group.keys()
    of_codebooks = {"sub_block_structure"}
    assert quantization.QuantizationArgs.model_fields.keys() - group["weights"] <= of_codebooks
    assert KEYS.keys() == METHODS.keys()


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        *(({**stated, "novel": 1}, "'novel' is 1; .* not know") for stated, _ in FORMATS.values()),
        (FP8 | {"novel": False}, "'novel' is False"),
        (FP8 | {"weight_scale_semantics": "log2"}, "'weight_scale_semantics' is 'log2'"),
        (FP8 | {"dynamic": {"q": {"weight_scale_semantics": "inverse"}}}, "for all modules"),
        (FP8 | {"rotation": "hadamard"}, "'rotation' is 'hadamard'; .* rotated"),
        (GPTQ | {"rotation": "random"}, "rotated"),
        (GPTQ | {"spinquant_config": {"r4": True}}, "rotated"),
        (GPTQ | {"adapter": {"name": "lora", "path": "eora"}}, "--adapter"),
        (GPTQ | {"weight_scale_semantics": "inverse"}, "not know"),
        (GPTQ | {"dynamic": {"q": {"format": "gptq_v2"}}}, "'format' in 'dynamic.q'"),
        (GPTQ | {"extra_config": {"q": {"bits": 16, "rotation_config": {"a": 1}}}}, "rotated"),
        (NVFP4 | {"quantization": NVFP4 | {"weight_scale_encoding": "x"}}, "weight_scale_encoding"),
        (NVFP4 | {"quantized_layers": {"q": {"has_zero_point": True}}}, "has_zero_point"),
        (compressed({"novel": 1}), "'novel' in 'config_groups.group_0.weights'"),
        (compressed(group={"novel": 1}), "'novel' in 'config_groups.group_0'"),
        (compressed(transform_config={"novel": 1}), "'novel' in 'transform_config'"),
        (compressed(moe_sparsity_config={"a": 1}), "pruned"),
    ],
)
def test_other_keys_are_refused_by_name(stated, named):
    with pytest.raises(CheckpointError, match=named):
        read_method(stated, "m")


def test_a_key_that_only_the_exporter_s_own_file_has(tmp_path):
    save_packed(packable_model(), tmp_path, "gptq")
    apart = tmp_path / "quantize_config.json"
    apart.write_text(json.dumps(EXPORTS["AutoGPTQ"]))
    shardload.from_pretrained(tmp_path, device="cpu")
    apart.write_text(json.dumps(EXPORTS["AutoGPTQ"] | {"rotation": "hadamard"}))
    with pytest.raises(CheckpointError, match="rotated"):
        shardload.from_pretrained(tmp_path, device="cpu")


def test_a_key_in_the_state_of_a_bitsandbytes_weight(tmp_path):
    def quantize(layer):
        stored, values = random_weight("nf4", *layer.weight.shape)
        state = stored[name := "weight.quant_state.bitsandbytes__nf4"]
        text = bytes(state.tolist()).replace(b"{", b'{"novel": 1, ')
        return stored | {name: torch.tensor(list(text), dtype=torch.uint8)}, values

    save_with(packable_model(), tmp_path, FORMATS["nf4"][0], quantize)
    with pytest.raises(CheckpointError, match="'novel' is 1"):
        shardload.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize("method", ["row", "tensor", "block"])
def test_gptqmodel_s_fp8_is_divided_by_its_scales(tmp_path, method):
    def quantize(layer):
        weight = layer.weight.data.clone()
        weight[:8] *= 1e-12  # Dead rows, whose divisors are huge.
        rows, columns = {"row": (1, weight.shape[1]), "block": (8, 8)}.get(method, weight.shape)
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scale = 448 / blocks.abs().amax((1, 3), keepdim=True)
        codes = (blocks * scale).to(torch.float8_e4m3fn)
        stored = {"weight": codes.view(weight.shape), "weight_scale_inv": scale.squeeze()}
        return stored, (codes.float() / scale).view(weight.shape)

    stated = INVERSE | {"weight_scale_method": method}
    stated |= {"weight_block_size": [8, 8]} if method == "block" else {}
    reference = save_with(packable_model(), tmp_path / "q", stated, quantize)
    assert_holds_slices_of(reference, tmp_path / "q", sizes=(1, 3))
    packed = shardload.from_pretrained(tmp_path / "q", device="cpu", quantized="packed")
    assert_close(packed(torch.tensor(TOKENS)), reference_logits(reference))
