"""Packed models in the other things that a model is used for."""

import contextlib
import copy
import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

import shardload
from adapter_support import edit_tensors, logits_of, train
from gguf_files import quantized_as, write_model
from packed_models import FORMATS, packable_model, random_weight, save_packed, save_tensors
from quantized_models import to_fp8
from shardload import CheckpointError
from shardload.loader.core.errors import UsageError
from shardload.loader.quant.packed_weight import PackedWeight, is_packed
from support import TOKENS, assert_close, reference_logits, tiny_model

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 8]}
DOWN, KEY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj"


def load(source, quantized="packed", **options):
    return shardload.from_pretrained(source, device="cpu", quantized=quantized, **options)


def logits(model):
    return (
        reference_logits(model) if hasattr(model, "can_generate") else model(torch.tensor(TOKENS))
    )


def save_fp8(model, folder):
    """Stacks of experts too. `model` gets the values."""
    stored = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3 or name.endswith("_proj.weight"):
            matrices = parameter.view(-1, *parameter.shape[-2:])
            parts = zip(*(to_fp8(matrix, (16, 8)) for matrix in matrices), strict=True)
            codes, scales, values = (torch.stack(part).squeeze(0) for part in parts)
            stored[name], stored[f"{name}_scale_inv"], parameter.data = codes, scales, values
    config = json.loads(model.config.to_json_string())
    return save_tensors(folder, stored, config | {"quantization_config": FP8})


@pytest.fixture
def never_expanded(monkeypatch):
    monkeypatch.setattr(PackedWeight, "expanded", lambda self: pytest.fail(f"expanded {self}"))


def test_generation_expands_no_whole_weight(tmp_path, never_expanded):
    path = write_model(tmp_path / "m.gguf", packable_model("llama"), quantized_as("Q8_0"))
    packed, dense = (
        shardload.generate(load(path, mode, dtype="float32"), TOKENS, max_tokens=4).token_ids
        for mode in ("packed", "dequantize")
    )
    assert packed == dense


def logits_before_and_after(group, first, second):
    model = load(first, group=group)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(PackedWeight, "expanded")
        before = logits(model)
    shardload.reload(model, second)
    return before, logits(model)


def test_experts_that_run_their_own_code(ranks, tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 32, "intermediate_size_mlp": 32}
    sizes |= {"num_local_experts": 2, "num_hidden_layers": 1, "head_dim": 8}
    models = [tiny_model("llama4_text", seed, **sizes) for seed in (0, 1)]
    folders = [save_fp8(model, tmp_path / str(n)) for n, model in enumerate(models)]
    for found in ranks.run(2, logits_before_and_after, *folders):
        assert_close(list(found), [reference_logits(model) for model in models])


def test_gpt2_s_turned_weights(ranks, tmp_path):
    model = tiny_model("gpt2", hidden_size=64, num_attention_heads=4, num_hidden_layers=1)
    stored = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        if ".c_" in name and parameter.dim() == 2:
            parts, values = random_weight("awq", *stored.pop(name).shape[::-1])
            stored |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
            parameter.data = values.T.contiguous()
    config = json.loads(model.config.to_json_string()) | {"quantization_config": FORMATS["awq"][0]}
    folder = save_tensors(tmp_path, stored, config)
    for found, _ in ranks.run(2, logits_before_and_after, folder, folder):
        assert_close(found, reference_logits(model))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "olmoe"])
def test_a_lora_on_stacked_experts(tmp_path, model_type):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = packable_model(model_type, head_dim=16, **sizes)
    folder, stacks = save_fp8(model, tmp_path / "q"), ["experts.gate_up_proj", "experts.down_proj"]
    tuned = train(model, tmp_path / "a", target_modules=["o_proj"], target_parameters=stacks)
    packed = load(folder, adapters=[tmp_path / "a"])
    assert is_packed(packed.model.layers[0].mlp.experts.down_proj)
    assert_close(logits(packed), logits_of(tuned))


def test_what_a_load_may_miss_keeps_its_values(tmp_path):
    first = save_packed(packable_model(), tmp_path / "a", "awq")
    second = save_packed(packable_model(), tmp_path / "b", "awq", seed=1)
    edit_tensors(
        tmp_path / "b/model.safetensors",
        lambda t: {name: t[name] for name in t if not name.startswith((DOWN, KEY))},
    )
    for module in (DOWN, KEY):
        second.get_submodule(module).weight.data = first.get_submodule(module).weight.data
    model = load(tmp_path / "a")
    shardload.load_model(model, tmp_path / "b", allow_missing=[f"{DOWN}.*", "*.k_proj.*", "*qkv*"])
    assert_close(logits(model), reference_logits(second))


@pytest.mark.parametrize("partial", [False, True])
def test_reloads_from_memory(tmp_path, partial):
    reference = save_packed(packable_model(), tmp_path, "awq")
    model, weights = load(tmp_path), copy.deepcopy(reference).state_dict()
    given = {name: weights[name] for name in ([f"{KEY}.weight"] if partial else weights)}
    for _ in range(2):  # As a trainer does it: the same tensors, with new values.
        given[f"{KEY}.weight"] *= 1.5
        reference.get_submodule(KEY).weight.data *= 1.5
        shardload.reload(model, given, partial=partial)
        assert_close(logits(model), reference_logits(reference))
    sent = weakref.ref(given[f"{KEY}.weight"].untyped_storage())
    del given, weights
    gc.collect()
    assert sent() is None


@pytest.mark.parametrize(
    ("name", "part"),
    [("nvfp4", "weight_scale"), ("nf4", "weight.absmax"), ("awq", "scales"), ("fp8", "weight")],
)
def test_nan_is_refused(tmp_path, name, part):
    model = packable_model()
    save_fp8(model, tmp_path) if name == "fp8" else save_packed(model, tmp_path, name)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"{DOWN}.{part}"].view(-1)[7] = torch.nan
    save_tensors(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()})
    with pytest.raises(CheckpointError, match=r"down_proj.*NaN"):
        load(tmp_path)


@pytest.mark.parametrize("mode", ["packed", "dequantize"])
@pytest.mark.parametrize(
    ("name", "part"),
    [
        *[("gptq", "scales"), ("gptq-reordered", "scales"), ("awq", "scales")],
        *[("nvfp4", "weight_scale_2"), ("nf4-nested", "weight.nested_absmax")],
        *[("bitsandbytes-int8", "SCB"), ("fp8", "weight_scale_inv")],
    ],
)
def test_values_that_overflow_the_dtype_are_refused(tmp_path, name, part, mode):
    model = packable_model()
    save_fp8(model, tmp_path) if name == "fp8" else save_packed(model, tmp_path, name)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"{DOWN}.{part}"].view(-1)[0] = 30_000 if part == "scales" else 1e6
    save_tensors(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()})
    with pytest.raises(CheckpointError, match=f"'{DOWN}.weight' has values too large for float16"):
        load(tmp_path, mode, dtype="float16")
    assert load(tmp_path, mode, dtype="bfloat16").get_submodule(DOWN).weight.isfinite().all()


@pytest.mark.parametrize(("value", "fits"), [(6e4, True), (1e5, False)])
def test_a_gguf_weight_near_the_end_of_float16(tmp_path, value, fits):
    model = packable_model("llama")
    model.get_submodule(DOWN).weight.data[3, 5] = value
    path = write_model(tmp_path / "m.gguf", model, quantized_as("Q8_0"))
    with contextlib.nullcontext() if fits else pytest.raises(CheckpointError, match="too large"):
        assert load(path, dtype="float16").get_submodule(DOWN).weight.isfinite().all()


def test_a_lora_that_overflows_is_refused(tmp_path):
    train(save_packed(packable_model(), tmp_path / "q", "awq"), tmp_path / "a")
    with pytest.raises(CheckpointError, match="too large for float16"):
        load(tmp_path / "q", dtype="float16", adapters=[shardload.Adapter(tmp_path / "a", 1e8)])


def test_save_pretrained_is_refused_before_it_writes(tmp_path):
    save_packed(packable_model("granite"), tmp_path / "q", "awq")
    with pytest.raises(UsageError, match="cannot write packed weights"):
        load(tmp_path / "q").save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    load(tmp_path / "q", "dequantize").save_pretrained(tmp_path / "out")
    assert_close(logits(load(tmp_path / "out")), logits(load(tmp_path / "q")))


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
def test_compiled(tmp_path, model_type, never_expanded):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = packable_model(model_type, **sizes)
    packed = load(save_fp8(model, tmp_path))
    torch._dynamo.reset()
    compiled = torch.compile(packed, backend="eager")
    assert_close(compiled(torch.tensor(TOKENS)), reference_logits(model))
