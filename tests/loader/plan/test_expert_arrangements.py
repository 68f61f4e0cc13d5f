"""Experts one by one or stacked, either way round, in floats or quantized."""

import copy
import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import shardload
from packed_models import FORMATS, assert_same_on_every_rank, random_weight, save_tensors
from shardload import CheckpointError
from support import assert_close, randomise, tiny_model

COUNT = 3
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
TRANSPOSED = ("llama4_text", "gpt_oss")


@functools.cache
def model_of(kind, width=96):
    if kind == "qwen3_vl_moe":
        rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
        text = SIZES | {"vocab_size": 32, "num_experts": COUNT, "moe_intermediate_size": width}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [], "patch_size": 2}
        config = transformers.Qwen3VLMoeConfig(
            text_config=text | {"rope_parameters": rope}, vision_config=vision
        )
        return randomise(transformers.Qwen3VLMoeForConditionalGeneration(config))
    if kind.startswith("qwen"):
        own = {"num_experts": COUNT, "moe_intermediate_size": width}
        return tiny_model(kind, **SIZES, **own, shared_expert_intermediate_size=8)
    return tiny_model(kind, **SIZES, num_local_experts=COUNT, intermediate_size=width)


def save(folder, model, tensors, stated=None):
    config = json.loads(model.config.to_json_string())
    return save_tensors(folder, tensors, config | {"quantization_config": stated})


def projections(model, halved):
    """For each stack, its prefix and name, and its parts as [experts, outputs, inputs]."""
    for name, tensor in model.state_dict().items():
        prefix, _, last = name.rpartition(".experts.")
        if prefix and not last.endswith("bias"):
            tensor = tensor.mT if model.config.model_type in TRANSPOSED else tensor
            names = ("gate_proj", "up_proj") if halved and last == "gate_up_proj" else (last,)
            yield name, f"{prefix}.experts.", zip(names, tensor.chunk(len(names), 1), strict=True)


def rearranged(model, form, halved, turned=False, store=lambda weight: {"weight": weight}):
    """`form` names a module. `store` may change the weight that it gets, which is the model's."""
    tensors = dict(model.state_dict())
    for name, prefix, parts in projections(model, halved):
        del tensors[name]
        bias = tensors.pop(f"{name}_bias", None)
        for part, stack in parts:
            stack = stack.mT if turned else stack
            if "{n}" not in form:
                tensors[prefix + form.format(part=part)] = stack
                tensors |= {} if bias is None else {f"{name}_bias": bias}
                continue
            for n, weight in enumerate(stack):
                stored = store(weight) | ({} if bias is None else {"bias": bias[n]})
                module = prefix + form.format(part=part, n=n)
                tensors |= {f"{module}.{key}": value for key, value in stored.items()}
    return tensors


def assert_loads(tmp_path, model, tensors, stated=None, sizes=(2,), **options):
    plain = save(tmp_path / "plain", model, model.state_dict())
    folder = save(tmp_path / "given", model, tensors, stated)
    assert_same_on_every_rank(folder, plain, sizes, **options)
    return folder


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize("form", ["{n}.{part}", "{part}.{n}", "{part}", "{part}.weight"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe", "llama4_text", "qwen3_vl_moe"])
def test_floats(tmp_path, kind, form, halved, turned):
    model = model_of(kind)
    folder = save(tmp_path, model, rearranged(model, form, halved, turned))
    loaded = shardload.from_pretrained(folder, device="cpu").state_dict()
    stacks = {name: value for name, value in model.state_dict().items() if ".experts." in name}
    torch.testing.assert_close({name: loaded[name] for name in stacks}, stacks, atol=0, rtol=0)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize(
    ("kind", "form"), [("qwen3_moe", "{part}"), ("gpt_oss", "{part}"), ("gpt_oss", "{part}s.{n}")]
)
def test_a_square_follows_the_other_projection(tmp_path, kind, form, width, turned):
    model = model_of(kind, width)
    assert_loads(tmp_path, model, rearranged(model, form, False, turned), expert_parallel=turned)


def test_single_experts_that_are_all_square_are_linear_layers(tmp_path):
    model = model_of("llama4_text", 64)
    assert_loads(tmp_path, model, rearranged(model, "{n}.{part}", True))


@pytest.mark.parametrize(
    ("kind", "form", "halved", "scheme"),
    [
        ("llama4_text", "{n}.{part}", True, "gptq-reordered"),
        ("llama4_text", "{n}.{part}", True, "nvfp4"),
        ("qwen3_vl_moe", "{n}.{part}", True, "awq"),
        ("qwen3_moe", "{n}.{part}", False, "bitsandbytes-int8"),
        ("gpt_oss", "{part}s.{n}", False, "nf4-nested"),
    ],
)
def test_quantized_one_by_one(tmp_path, kind, form, halved, scheme):
    model, seeds = copy.deepcopy(model_of(kind)), iter(range(100))

    def store(weight):
        stored, values = random_weight(scheme, *weight.shape, next(seeds))
        weight.copy_(values)
        return stored

    tensors = rearranged(model, form, halved, store=store)
    if kind == "gpt_oss":  # As Unsloth publishes it.
        tensors = {name.replace("router.", "router.linear."): t for name, t in tensors.items()}
    folder = assert_loads(tmp_path, model, tensors, FORMATS[scheme][0], sizes=(3,))
    if kind != "qwen3_moe":
        packed = shardload.from_pretrained(folder, device="cpu", quantized="packed")
        tokens = torch.tensor([[3, 1, 4, 1, 5]])
        with torch.no_grad():
            assert_close(packed(tokens).logits, model(tokens).logits)


def test_the_zero_biases_that_autogptq_gives_experts(tmp_path):
    model = copy.deepcopy(model_of("qwen2_moe"))

    def store(weight):
        stored, values = random_weight("gptq", *weight.shape)
        weight.copy_(values)
        return stored | {"bias": torch.zeros(len(weight))}

    tensors = rearranged(model, "{n}.{part}", True, store=store)
    assert_loads(tmp_path, model, tensors, FORMATS["gptq"][0], sizes=(1,))


def test_a_trainers_prefix_a_plain_model_and_a_reload(tmp_path):
    for kind in ("qwen3_moe", "llama4_text"):
        model = model_of(kind)
        tensors = {f"module.{n}": t for n, t in rearranged(model, "{part}.{n}", True).items()}
        folder = assert_loads(tmp_path, model, tensors, sizes=(1,))
        shardload.load_model(other := randomise(copy.deepcopy(model), seed=1), folder)
        assert_close(other.state_dict(), model.state_dict())
        name = next(name for name in tensors if name.endswith("experts.down_proj.1.weight"))
        shardload.reload(other, {name: -tensors[name]}, partial=True)
        stack = name.removeprefix("module.").removesuffix(".1.weight")
        signs = torch.tensor([1, -1, 1])[:, None, None]
        assert_close(other.get_parameter(stack), model.get_parameter(stack) * signs)


@pytest.mark.parametrize(
    ("kind", "form", "halved", "part", "columns"),
    [
        ("gpt_oss", "{part}s.{n}", False, "gate_up_proj", slice(None)),
        # Half of the transposed stack has the shape of the adapter's product.
        ("llama4_text", "{n}.{part}", True, "up_proj", slice(32, None)),
    ],
)
def test_a_lora_on_a_single_expert(tmp_path, kind, form, halved, part, columns):
    model = model_of(kind, 32)
    tensors = rearranged(model, form, halved)
    name = next(n for n in tensors if n.endswith(f"experts.{form.format(part=part, n=1)}.weight"))
    up, down = torch.randn(len(tensors[name]), 2), torch.randn(2, 64)
    key = "base_model.model." + name.removesuffix("weight")
    (lora := tmp_path / "lora").mkdir()
    save_file(
        {f"{key}lora_A.weight": down, f"{key}lora_B.weight": up}, lora / "adapter.safetensors"
    )
    adapter = shardload.Adapter(lora / "adapter.safetensors", alpha=2)
    folder = save(tmp_path / "base", model, tensors)
    loaded = shardload.from_pretrained(folder, device="cpu", adapters=[adapter])
    stack = name.partition("experts.")[0] + "experts.gate_up_proj"
    expected = model.get_parameter(stack).detach().clone()
    expected[1, :, columns] += (up @ down).T
    assert_close(loaded.state_dict()[stack], expected)


def without(ending):
    return lambda tensors: {n: t for n, t in tensors.items() if not n.endswith(ending)}


def also(name, *shape):
    return lambda tensors: (
        tensors | {f"model.layers.0.feed_forward.experts.{name}": torch.ones(shape)}
    )


@pytest.mark.parametrize(
    ("kind", "width", "form", "change", "message"),
    [
        ("gpt_oss", 96, "{n}.{part}", without("bias"), "even and odd rows"),
        ("llama4_text", 64, "{part}", dict, "may be stored transposed"),
        ("llama4_text", 96, "{n}.{part}", without("s.1.up_proj.weight"), "of expert 1 is missing"),
        ("llama4_text", 96, "{part}", without("experts.up_proj"), "gate_proj and up_proj"),
        ("llama4_text", 96, "{n}.{part}", also("3.w2.weight", 64, 96), "3 is one too many"),
        ("llama4_text", 96, "{n}.{part}", also("2.w2.weight", 64, 96), "drop one"),
        ("llama4_text", 96, "{n}.{part}", also("down_proj", 3, 96, 64), "both stored"),
        ("llama4_text", 96, "{n}.{part}", also("2.down_proj.weight", 64, 9), r"shape \[64, 9\]"),
        ("llama4_text", 96, "{n}.{part}", also("2.down_proj.bias", 64), "has no place"),
    ],
)
def test_what_is_ambiguous_or_incomplete_is_refused(tmp_path, kind, width, form, change, message):
    model = model_of(kind, width)
    save(tmp_path, model, change(rearranged(model, form, True)))
    with pytest.raises(CheckpointError, match=message):
        shardload.from_pretrained(tmp_path, device="cpu")
