"""What vLLM's own layers hold after our loader and after the default one."""

import copy
import re
import shutil
import sys

import pytest
import torch
import vllm_on_cpu
from safetensors.torch import load_file, save_file
from vllm_models import EXPERTS, changed, write_lora, write_model
from vllm_on_cpu import in_children, on_ranks

from shardload import CheckpointError

LAYER = "model.layers.1"
DOWN, KEY = f"{LAYER}.mlp.down_proj.weight", f"{LAYER}.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    vllm_on_cpu.import_models()
    root = tmp_path_factory.mktemp("models")
    for model_type in ("qwen3", "llama", "mistral"):
        write_model(root / model_type, model_type)
    write_model(root / "qwen3_moe", "qwen3_moe", **EXPERTS)
    write_model(root / "tied", "qwen2", tie_word_embeddings=True)
    write_model(root / "wide", "qwen3", intermediate_size=8192)  # Its copies go to our engine.
    return root


def loader_for(config, load_format, **options):
    from vllm.model_executor.model_loader import get_model_loader

    load_config = copy.copy(config.load_config)
    load_config.load_format, load_config.model_loader_extra_config = load_format, options
    return get_model_loader(load_config)


def loaded(config, load_format="shardload", source=None, prepare=None, **options):
    """The parameters as bytes. vLLM's later repacking needs kernels that this wheel lacks."""
    loader = loader_for(config, load_format, **options)
    model_config = copy.copy(config.model_config)
    model_config.model = str(source or model_config.model)
    config.compilation_config.static_forward_context.clear()
    model = loader.create_model(config, model_config)
    for param in model.parameters():
        param.data.reshape(-1).view(torch.uint8).fill_(0x7F)
    if prepare:
        prepare(model)
    loader.load_weights(model, model_config)
    return {
        name: param.data.reshape(-1).view(torch.uint8) if param.itemsize == 1 else param.data
        for name, param in model.named_parameters()
    }


def assert_same(ours, default):
    torch.testing.assert_close(ours, default, atol=0, rtol=0, equal_nan=True)


def compare(config, source=None):
    assert_same(loaded(config, source=source), loaded(config, "auto"))


def refusals(config, sources):
    """Our message for each source, or None where it loads."""
    messages = []
    for source in sources:
        try:
            loaded(config, source=source)
            messages.append(None)
        except CheckpointError as error:
            messages.append(str(error))
    return messages


def assert_refused(original, tmp_path, cases, **settings):
    """Each case has the changed tensors, and a pattern for the message that every rank gives."""
    sources = [changed(original, tmp_path / str(n), case) for n, (case, _) in enumerate(cases)]
    for messages in on_ranks(refusals, original, sources, **settings):
        for message, (_, pattern) in zip(messages, cases, strict=True):
            assert re.search(pattern, message or ""), (pattern, message)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {}),
        ("tied", {"tensor_parallel_size": 2}),
        ("wide", {"tensor_parallel_size": 2}),
        ("wide", {"dtype": "bfloat16"}),
        ("qwen3_moe", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_parameters_equal_those_of_the_default_loader(models, name, settings):
    filtered = {"enable_ep_weight_filter": True} if "enable_expert_parallel" in settings else {}
    on_ranks(compare, models / name, **settings, **filtered)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_missing_and_oversized_weights_are_refused(models, tmp_path, name, size):
    cases = [
        ({DOWN: None}, r"layers\.1\.mlp\.down_proj\.weight' is missing"),
        ({KEY: None}, r"layers\.1\.self_attn\.(qkv|k)_proj\.weight' is missing"),
        ({"lm_head.weight": None}, r"'lm_head\.weight' is missing"),
        ({"model.norm.weight": None}, r"norm\.weight' is missing"),
        ({DOWN: torch.ones(128, 258)}, r"down_proj\.weight' has the shape \[128, 258\]"),
        ({KEY: torch.ones(64, 128)}, r"k_proj\.weight' has the shape \[64, 128\]"),
        ({DOWN: torch.ones(128, 100)}, r"down_proj\.weight', of shape \[128, 100\]"),
        ({DOWN: torch.ones(128, 256, dtype=torch.int8)}, "looks quantized"),
        ({DOWN: torch.full((128, 256), torch.nan)}, r"down_proj\.weight' gets NaN"),
        ({"model.norm.weight": torch.full((128,), 1e30)}, r"norm\.weight' gets a value of"),
        ({f"{LAYER}.mlp.dawn_proj.weight": torch.ones(1)}, "dawn_proj"),
        ({KEY.replace("weight", "bias"): torch.ones(32)}, r"k_proj\.bias' is not zero"),
        ({DOWN.replace("weight", "bias"): torch.ones(128)}, r"down_proj\.bias' is not zero"),
    ]
    assert_refused(models / name, tmp_path, cases, tensor_parallel_size=size)


def test_missing_and_misfitting_experts_are_refused(models, tmp_path):
    down = f"{LAYER}.mlp.experts.1.down_proj.weight"

    def without(experts, *parts):
        names = (f"{LAYER}.mlp.experts.{e}.{part}_proj.weight" for e in experts for part in parts)
        return dict.fromkeys(names)

    cases = [
        (without([2], "down"), r"w2_weight' is missing .* experts 2$"),
        (without([3], "up"), r"w13_weight' is missing .* experts 3$"),
        (without(range(4), "up"), r"w13_weight' is missing .* experts 0, 1, 2, 3$"),
        (without(range(4), "down"), r"w2_weight' is missing$"),
        ({down: torch.ones(128, 80)}, r"down_proj\.weight', of shape \[128, 80\]"),
        ({down: torch.ones(128, 48)}, r"w2_weight' is missing .* experts 1$"),
        ({down: torch.ones(128, 64, dtype=torch.int8)}, "looks quantized"),
    ]
    assert_refused(models / "qwen3_moe", tmp_path, cases)


def fp8_tensors(weight, block=None):
    scale = {"weight_scale": torch.tensor(0.5)}
    if block:
        scale = {"weight_scale_inv": torch.rand([-(-size // block) for size in weight.shape])}
    return {"weight": weight.to(torch.float8_e4m3fn), **scale}


def packed(*shape):
    return torch.randint(2**30, shape, dtype=torch.int32)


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


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_quantized_models_load_unless_a_scale_is_missing(tmp_path, models, scheme, monkeypatch):
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel

    # vLLM builds such a layer only on a CPU that could run it, but loading runs nothing.
    monkeypatch.setattr(CPUFp8BlockScaledMMKernel, "is_supported", lambda *_: (True, None))
    quantize, config = QUANTIZED[scheme]
    write_model(tmp_path / "plain", "qwen3", num_key_value_heads=4, head_dim=64)
    tensors = {
        name.removesuffix("weight") + attribute: tensor
        for name, weight in load_file(tmp_path / "plain/model.safetensors").items()
        if name.endswith("_proj.weight")
        for attribute, tensor in quantize(weight).items()
    }
    valid = changed(tmp_path / "plain", tmp_path / "valid", tensors, quantization_config=config)
    on_ranks(compare, valid, dtype="bfloat16", tensor_parallel_size=2)
    scales = [name for name in tensors if "scale" in name and name.startswith(LAYER)]
    cases = [({name: None}, "scale.*is missing") for name in scales]
    assert_refused(valid, tmp_path, cases, dtype="bfloat16")


def test_our_choice_of_files(models, tmp_path):
    original, weights = models / "mistral", load_file(models / "mistral/model.safetensors")
    crowded, pickled, pointer = (shutil.copytree(original, tmp_path / name) for name in "abc")
    for name in ("consolidated.safetensors", "adapter_model.safetensors"):
        save_file({DOWN: torch.zeros(128, 256)}, crowded / name)
    (pickled / "model.safetensors").unlink()
    torch.save(weights, pickled / "pytorch_model.bin")
    (pointer / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for source in (crowded, pickled):
        on_ranks(compare, original, source)
    assert "git lfs pull" in on_ranks(refusals, original, [pointer])[0][0]


def test_mistral_params_choose_the_consolidated_file(models, tmp_path):
    folder = changed(models / "mistral", tmp_path / "both", {DOWN: torch.zeros(128, 256)})
    shutil.copy(models / "mistral/model.safetensors", folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    on_ranks(compare, models / "mistral", folder)


def test_the_consolidated_index_without_its_shards_is_passed_over(models, tmp_path):
    folder = shutil.copytree(models / "mistral", tmp_path / "partial")
    (folder / "params.json").write_text("{}")
    index = '{"weight_map": {"output.weight": "consolidated-00001-of-00002.safetensors"}}'
    (folder / "consolidated.safetensors.index.json").write_text(index)
    on_ranks(compare, models / "mistral", folder)


def check_further_sources(config, split):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    def name_sources(model):
        model.allow_patterns_overrides = ["parts/*.safetensors"]
        model.is_unused_checkpoint_weight = lambda name: name == "unused"
        head = DefaultModelLoader.Source(str(split), None, subfolder="head", prefix="lm_head.")
        model.secondary_weights = [head]

    assert_same(loaded(config, source=split, prepare=name_sources), loaded(config, "auto"))


def test_sources_that_the_model_names(models, tmp_path):
    weights = load_file(models / "qwen3/model.safetensors")
    (tmp_path / "parts").mkdir()
    (tmp_path / "head").mkdir()
    save_file({"weight": weights.pop("lm_head.weight")}, tmp_path / "head/model.safetensors")
    save_file({DOWN: weights.pop(DOWN)}, tmp_path / "parts/a.safetensors")
    save_file(weights, tmp_path / "parts/b.safetensors")
    save_file({"unused": torch.ones(1)}, tmp_path / "parts/c.safetensors")
    on_ranks(check_further_sources, models / "qwen3", tmp_path)


def check_adapter(config, adapter, merged):
    ours = loaded(config, adapters=[str(adapter)])
    torch.testing.assert_close(ours, loaded(config, "auto", merged))
    # vLLM's reload asks for the tensors alone, and may keep them all.
    loader = loader_for(config, "shardload", adapters=str(adapter))
    again = dict(loader.get_all_weights(config.model_config, torch.nn.Module()))
    torch.testing.assert_close(again, load_file(merged / "model.safetensors"))
    config.model_config.runner_type = "draft"
    assert_same(loaded(config, adapters=[str(adapter)]), loaded(config, "auto"))


def test_adapters_are_merged(models, tmp_path):
    model = write_model(tmp_path / "base", "llama")
    deltas = write_lora(tmp_path / "lora", model, ["k_proj", "up_proj", "o_proj"])
    sums = {name: model.get_parameter(name).data + delta for name, delta in deltas.items()}
    merged = changed(tmp_path / "base", tmp_path / "merged", sums)
    on_ranks(check_adapter, tmp_path / "base", tmp_path / "lora", merged, tensor_parallel_size=2)


def check_ties_in_torch_files(config, shared, equal, different, adapter):
    compare(config, shared)
    compare(config, equal)
    for options in ({"source": different}, {"source": shared, "adapters": str(adapter)}):
        with pytest.raises(CheckpointError, match=r"'lm_head\.weight' differs"):
            loaded(config, **options)


def test_a_head_that_vllm_would_tie_away_is_refused(models, tmp_path):
    model = write_model(tmp_path / "base", "qwen3", tie_word_embeddings=True)
    write_lora(tmp_path / "lora", model, ["lm_head"])
    weights, table = model.state_dict(), model.lm_head.weight.data
    heads = {"shared": table, "equal": table.clone(), "different": table + 1}
    for name, head in heads.items():
        model.config.save_pretrained(tmp_path / name)
        torch.save(weights | {"lm_head.weight": head}, tmp_path / name / "pytorch_model.bin")
    folders = [tmp_path / name for name in (*heads, "lora")]
    on_ranks(check_ties_in_torch_files, folders[0], *folders)
    on_ranks(compare, tmp_path / "different", hf_overrides={"tie_word_embeddings": False})


def check_options(config):
    # What we refuse, vLLM's default loader takes.
    allowed = ["*.down_proj.weight", "*.qkv_proj.bias"]
    ours = loaded(config, allow_missing=allowed, allow_values="model.norm")
    assert_same(ours, loaded(config, "auto"))
    for options in ({"adapter": "x"}, {"adapters": [1]}, {"adapters": {"x": 1}}):
        with pytest.raises(CheckpointError, match="adapters"):
            loader_for(config, "shardload", **options)


def test_options(models, tmp_path):
    damage = {DOWN: None, DOWN.replace("1", "0"): torch.ones(128, 300)}
    damage[KEY.replace("weight", "bias")] = torch.ones(32)
    damage["model.norm.weight"] = torch.full((128,), torch.nan)
    on_ranks(check_options, changed(models / "qwen3", tmp_path / "damaged", damage))


def modules_that_registering_imports():
    import vllm.model_executor.model_loader  # noqa: F401

    for name in [name for name in sys.modules if name.startswith("shardload")]:
        del sys.modules[name]
    before = set(sys.modules)
    from shardload.serving.vllm.plugin import register

    register()
    register()
    return set(sys.modules) - before


def test_registering_imports_nothing_heavy():
    (modules,) = in_children(modules_that_registering_imports, ())
    assert {name.partition(".")[0] for name in modules} <= {"shardload", *sys.stdlib_module_names}
    assert not modules & {"shardload._engine", "shardload.serving.vllm.loader"}
