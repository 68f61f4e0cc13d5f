"""What vLLM's own layers hold after our loader and after the default one."""

import json
import pkgutil
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
import vllm_on_cpu
from safetensors.torch import load_file, save_file
from vllm_loading import compare, filled, loaded, loader_for
from vllm_on_cpu import in_children, on_ranks

from engine_models import (
    DOWN,
    EXPERTS,
    KEY,
    LAYER,
    QUANTIZED,
    assert_same,
    changed,
    damaged_dense,
    damaged_experts,
    write_lora,
    write_model,
    write_quantized,
)
from shardload import CheckpointError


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
    unknown = {f"{LAYER}.mlp.dawn_proj.weight": torch.ones(1)}, "dawn_proj"
    small = {DOWN: torch.ones(128, 100)}, r"down_proj\.weight', of shape \[128, 100\]"
    cases = [*damaged_dense(), unknown, small]
    assert_refused(models / name, tmp_path, cases, tensor_parallel_size=size)


def test_missing_and_misfitting_experts_are_refused(models, tmp_path):
    down = f"{LAYER}.mlp.experts.1.down_proj.weight"
    cases = [
        *damaged_experts(),
        ({down: torch.ones(128, 80)}, r"down_proj\.weight', of shape \[128, 80\]"),
        ({down: torch.ones(128, 48)}, r"w2_weight' is missing .* experts 1$"),
    ]
    assert_refused(models / "qwen3_moe", tmp_path, cases)


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_a_missing_scale_is_refused(tmp_path, models, scheme):
    valid = write_quantized(tmp_path / "valid", scheme)
    tensors = load_file(valid / "model.safetensors")
    scales = [name for name in tensors if "scale" in name and name.startswith(LAYER)]
    cases = [({name: None}, "scale.*is missing") for name in scales]
    assert_refused(valid, tmp_path, cases, dtype="bfloat16")


def check_quantizing(config, cases):
    layer = filled(config, "auto").model.layers[0].mlp.down_proj
    assert layer.quant_method.uses_meta_device
    compare(config)
    for source, pattern in cases:
        with pytest.raises(CheckpointError, match=pattern):
            filled(config, source=source)


def test_weights_that_vllm_quantizes_are_checked(models, tmp_path):
    cases = [
        (changed(models / "qwen3", tmp_path / str(number), tensors), pattern)
        for number, (tensors, pattern) in enumerate(damaged_dense())
    ]
    on_ranks(
        check_quantizing, models / "qwen3", cases, quantization="fp8_per_block", dtype="bfloat16"
    )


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


def test_an_index_may_name_a_tied_head_that_is_not_stored(models, tmp_path):
    folder = shutil.copytree(models / "tied", tmp_path / "indexed")
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys([*load_file(shard), "lm_head.weight"], shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    on_ranks(compare, folder)


def check_four_bit_floats(config, tensor):
    default, ours = (
        dict(loader_for(config, name).get_all_weights(config.model_config, torch.nn.Module()))["f4"]
        for name in ("auto", "shardload")
    )
    assert (ours.dtype, ours.shape) == (default.dtype, default.shape)

    def take_it(model):
        model.register_buffer("codes", torch.zeros_like(tensor))
        load_others = model.load_weights

        def load_weights(weights):
            weights = dict(weights)
            model.codes.copy_(weights.pop("f4").view(torch.uint8))
            return load_others(weights.items())

        model.load_weights = load_weights

    assert torch.equal(filled(config, prepare=take_it).codes, tensor)


def test_four_bit_floats_arrive_as_from_the_default_loader(models, tmp_path):
    codes = torch.randint(256, (4, 8), dtype=torch.uint8)
    folder = changed(models / "qwen3", tmp_path / "f4", {"f4": codes.view(torch.float4_e2m1fn_x2)})
    on_ranks(check_four_bit_floats, folder, codes)


def test_torch_files_that_are_the_parts_of_one_model(models, tmp_path):
    weights = load_file(models / "qwen3/model.safetensors")
    down = {DOWN: weights.pop(DOWN)}
    for name, second in {"parts": down, "rivals": weights}.items():
        (tmp_path / name).mkdir()
        torch.save(weights, tmp_path / name / "first.pt")
        torch.save(second, tmp_path / name / "second.pt")
    on_ranks(compare, models / "qwen3", tmp_path / "parts")
    assert (
        "give the path of one" in on_ranks(refusals, models / "qwen3", [tmp_path / "rivals"])[0][0]
    )


def check_ignored_files(config, snapshot):
    target = "vllm.model_executor.model_loader.default_loader.download_weights_from_hf"
    with mock.patch(target, return_value=str(snapshot)) as download:
        compare(config, "owner/model")
    assert download.call_args.kwargs["ignore_patterns"] == ["*.bin"]


def test_vllm_downloads_the_files_if_some_are_to_be_ignored(models):
    with mock.patch("vllm.model_executor.model_loader.default_loader.list_filtered_repo_files"):
        on_ranks(check_ignored_files, models / "qwen3", models / "qwen3", ignore_patterns=["*.bin"])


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


def check_without_a_hook(config, owner, attribute):
    from shardload.serving.plugins.hooks import MissingHook

    owner = pkgutil.resolve_name(owner)
    delattr(next(c for c in getattr(owner, "__mro__", [owner]) if attribute in vars(c)), attribute)
    sys.modules.pop("shardload.serving.vllm.loader", None)
    with pytest.raises(MissingHook, match=rf"not work with vLLM 0\.3\d\.0: .*'{attribute}'"):
        loader_for(config, "shardload")
    assert loaded(config, "auto")


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        ("default_loader.DefaultModelLoader", "reload_model"),
        ("reload.inplace", "reload_weights_from_iterator"),
    ],
)
def test_a_release_that_lacks_a_hook_is_named(models, owner, attribute):
    owner = f"vllm.model_executor.model_loader.{owner}"
    on_ranks(check_without_a_hook, models / "qwen3", owner, attribute)


def warnings_of_registering_without_a_registry():
    from vllm.model_executor import model_loader

    from shardload.serving.vllm import plugin

    del model_loader.register_model_loader
    with mock.patch.object(plugin, "logger") as logger:
        plugin.register.__wrapped__()
    return str(logger.warning.call_args.args[1])


def test_registering_only_warns_if_it_cannot():
    (warning,) = in_children(warnings_of_registering_without_a_registry, ())
    assert re.search("not work with vLLM .*'register_model_loader'", warning)
