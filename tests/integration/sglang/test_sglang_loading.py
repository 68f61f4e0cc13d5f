"""The plugin's checks, options and updates, inside SGLang's own loading code."""

import json
import re
import shlex
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.load_model_utils import (
    build_model_selection_load_config,
)
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import get_model, get_model_loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel, get_serving
from sglang_loading import compare, filled, loaded
from sglang_on_cpu import CPU, ModelConfig, building, import_models, in_children, on_ranks

from doc_blocks import doc_blocks
from engine_models import (
    DOWN,
    EXPERTS,
    HARMLESS_SETTINGS,
    KEY,
    assert_same,
    changed,
    damaged_dense,
    damaged_experts,
    other_configs,
    state_of,
    write_lora,
    write_model,
    write_quantized,
)
from shardload import CheckpointError
from shardload.serving.plugins.hooks import MissingHook

OURS = ["--load-format", "shardload"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import_models("llama", "mistral", "qwen3", "qwen3_moe")
    root = tmp_path_factory.mktemp("models")
    write_model(root / "llama", "llama")
    write_model(root / "qwen3_moe", "qwen3_moe", **EXPERTS)
    write_quantized(root / "fp8", "fp8")
    return root


def check_refusals(model_config, cases):
    for source, pattern in cases:
        with pytest.raises(CheckpointError, match=pattern):
            filled(model_config, source=source)


def too_small():
    tensors = {DOWN: torch.ones(128, 200), KEY: torch.ones(16, 128)}
    return [({name: tensor}, "too small a tensor") for name, tensor in tensors.items()]


def missing_scales():
    return [({f"{name}_scale": None}, r"weight_scale' is missing") for name in (DOWN, KEY)]


@pytest.mark.parametrize(
    ("name", "damage", "size"),
    [
        ("llama", damaged_dense, 1),
        ("llama", damaged_dense, 2),
        ("llama", too_small, 1),
        ("qwen3_moe", damaged_experts, 2),
        ("fp8", missing_scales, 1),
    ],
)
def test_missing_and_damaged_weights_are_refused(models, tmp_path, name, damage, size):
    cases = [
        (changed(models / name, tmp_path / str(number), tensors), pattern)
        for number, (tensors, pattern) in enumerate(damage())
    ]
    on_ranks(check_refusals, models / name, cases, size=size)


def check_enlarged(model_config):
    compare(adjust_config_with_unaligned_cpu_tp(model_config, LoadConfig(), 2))
    assert model_config.hf_config.intermediate_size > 200


def test_sizes_that_sglang_enlarges_are_padded(models, tmp_path):
    write_model(tmp_path, "llama", intermediate_size=200, num_key_value_heads=2)
    on_ranks(check_enlarged, tmp_path, size=2)


def check_options(model_config):
    default = loaded(model_config, "auto")  # It takes what we refuse.
    with pytest.raises(CheckpointError, match="gets NaN"):
        filled(model_config, allow_missing="*.down_proj.weight")
    with pytest.raises(CheckpointError, match="is missing"):
        filled(model_config, allow_values="model.norm")
    ours = loaded(model_config, allow_missing="*.down_proj.weight", allow_values="model.norm")
    assert_same(ours, default)
    with pytest.raises(
        CheckpointError, match="with the keys adapters, allow_missing, allow_values"
    ):
        filled(model_config, adapter="x")


def test_options(models, tmp_path):
    damage = {DOWN: None, "model.norm.weight": torch.full((128,), torch.nan)}
    on_ranks(check_options, changed(models / "llama", tmp_path / "damaged", damage))


def started(model_config):
    """The model and its updater, from the server's flags."""
    load_config = build_model_selection_load_config(None)
    model = get_model(model_config=model_config, load_config=load_config, device_config=CPU)
    updater = WeightUpdater(
        tp_rank=0,
        device="cpu",
        gpu_id=0,
        model_config=model_config,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=mock.Mock(),
        recapture_cuda_graph=mock.Mock(),
        get_model_runner=lambda: SimpleNamespace(load_config=load_config),
        weight_scope=lambda: building(model_config, load_config),
    )

    def update(source, load_format="shardload", **options):
        return updater.update_weights_from_disk(str(source), load_format, **options)

    return model, update, updater


def rejections(updater):
    """What the scheduler answers to each kind of update, before it starts one."""
    scheduler = mock.Mock(draft_worker=None)
    scheduler._select_runners.return_value = [("target", SimpleNamespace(weight_updater=updater))]
    kinds = [f"update_weights_from_{kind}" for kind in ("disk", "tensor", "distributed", "ipc")]
    ask = SchedulerWeightUpdaterManager._weight_update_error
    return [ask(scheduler, kind) for kind in (*kinds, "begin_weight_update")]


def assert_close(model, model_config, merged):
    """SGLang pads the vocabulary with zeros, so no element is left as it was allocated."""
    torch.testing.assert_close(state_of(model), loaded(model_config, "auto", merged))


def check_server(model_config, name, merged):
    model, update, updater = started(model_config)
    assert get_serving().served_model_name == name
    from_disk, *others = rejections(updater)
    succeeded, message = update(merged[1], "auto")
    assert from_disk is None and not succeeded
    assert all("adapters merged in" in reason for reason in (*others, message))
    assert_close(model, model_config, merged[0])
    assert update(name.replace("old", "new"))[0]
    assert_close(model, model_config, merged[1])


@pytest.mark.parametrize("in_store", [False, True], ids=["folder", "store"])
def test_the_documented_flags_merge_an_adapter_also_in_an_update(
    models, tmp_path, bucket, monkeypatch, in_store
):
    monkeypatch.chdir(tmp_path)
    bases = {
        name: write_model(tmp_path / name, "llama", seed=i) for i, name in enumerate(("old", "new"))
    }
    deltas = write_lora(tmp_path / "my-lora", bases["old"], ["k_proj", "up_proj", "o_proj"])
    merged = []
    for name, base in bases.items():
        sums = {key: base.get_parameter(key).data + delta / 2 for key, delta in deltas.items()}
        merged.append(changed(tmp_path / name, tmp_path / f"{name}-merged", sums))
    source, _ = (bucket.push(name, tmp_path / name) if in_store else name for name in bases)
    ((_, command),) = doc_blocks("guides/sglang.md", "Adapters in SGLang", "sh")
    words = shlex.split(command.replace("\\\n", ""))
    flags = [*words[words.index("my-model") + 1 :], "--dtype", "float32"]
    on_ranks(check_server, source, source, merged, size=2, flags=flags)


def check_updates(model_config, new, cases, resaved):
    model, update, updater = started(model_config)
    assert not any(rejections(updater))
    before = state_of(model)
    for source, pattern in cases:
        succeeded, message = update(source)
        assert not succeeded and re.search(pattern, message), message
        assert_same(state_of(model), before)
    # Rebalancing experts loads a few names, and leaves the others as they are.
    succeeded, message = update(new, weight_name_filter=lambda name: name == DOWN)
    assert succeeded, message
    assert_same(state_of(model), before | {DOWN: loaded(model_config, "auto", new)[DOWN]})
    for load_format in ("shardload", "auto"):
        assert update(resaved, load_format)[0]
        assert_same(state_of(model), loaded(model_config, "auto", new))


def test_a_refused_update_is_rolled_back_on_every_rank(models, tmp_path):
    write_model(tmp_path / "new", "llama", seed=1)
    half = torch.ones(128, 256)
    half[5, 200] = torch.nan  # Only the second rank reads it.
    cases = [
        (changed(tmp_path / "new", tmp_path / "missing", {KEY: None}), "missing its part 'k'"),
        (changed(tmp_path / "new", tmp_path / "half", {DOWN: half}), "gets NaN"),
        (tmp_path / "absent", "does not exist"),
        *other_configs(tmp_path / "new"),
    ]
    resaved = changed(tmp_path / "new", tmp_path / "resaved", {}, **HARMLESS_SETTINGS)
    on_ranks(check_updates, models / "llama", tmp_path / "new", cases, resaved, size=2, flags=OURS)


def check_stages(model_config, first, second, new):
    model, update, _ = started(model_config)
    before, is_first = state_of(model), get_parallel().pp_rank == 0
    assert not update(first)[0]
    assert_same(state_of(model), before)
    assert not model.__dict__.get("_weights_invalid_error")
    assert update(second)[0] == is_first
    assert is_first or "Earlier stages have new weights" in model._weights_invalid_error
    assert update(new)[0] and not model._weights_invalid_error
    assert_same(state_of(model), loaded(model_config, "auto", new))


def test_pipeline_stages_never_serve_a_mixture(models, tmp_path):
    write_model(new := tmp_path / "new", "llama", seed=1)
    first, second = (changed(new, tmp_path / n, {DOWN.replace("1", n): None}) for n in "01")
    on_ranks(check_stages, models / "llama", first, second, new, size=2, stages=2, flags=OURS)


def check_depths(model_config, deeper, declared):
    with pytest.raises(CheckpointError, match=r"'model\.layers\.2' is stored, but .* 2 layers"):
        filled(model_config, source=deeper)
    compare(model_config)
    default = loaded(model_config, "auto", deeper)
    assert_same(loaded(model_config, source=deeper, allow_missing="model.layers.2"), default)
    compare(ModelConfig(str(declared)))


@pytest.mark.parametrize("stages", [1, 2])
def test_layers_beyond_the_config_are_refused_on_every_stage(models, tmp_path, stages):
    write_model(tmp_path / "three", "llama", num_hidden_layers=3)
    deeper = changed(tmp_path / "three", tmp_path / "deeper", {}, num_hidden_layers=2)
    declared = changed(deeper, tmp_path / "declared", {}, num_nextn_predict_layers=1)
    on_ranks(check_depths, models / "llama", deeper, declared, stages=stages)


def check_sources(model_config, split, crowded):
    default = loaded(model_config, "auto")
    compare(model_config, crowded)
    head = DefaultModelLoader.Source(str(split / "head"), None, prefix="lm_head.")
    named = {"allow_patterns_overrides": ["parts/*.safetensors"], "secondary_weights": [head]}
    with mock.patch.multiple("sglang.srt.models.llama.LlamaForCausalLM", create=True, **named):
        assert_same(loaded(model_config, source=split), default)


def test_the_choice_of_files(models, tmp_path):
    weights = load_file(models / "llama/model.safetensors")
    crowded = shutil.copytree(models / "llama", tmp_path / "crowded")
    save_file({DOWN: torch.zeros(128, 256)}, crowded / "consolidated.safetensors")
    (crowded / "params.json").write_text("{}")
    for name in ("parts", "head"):
        (tmp_path / name).mkdir()
    save_file({"weight": weights.pop("lm_head.weight")}, tmp_path / "head/model.safetensors")
    save_file(weights, tmp_path / "parts/a.safetensors")
    on_ranks(check_sources, models / "llama", tmp_path, crowded)


def check_tie(model_config):
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' differs .* SGLang ties them"):
        filled(model_config)


def test_a_head_that_sglang_would_tie_away_is_refused(models, tmp_path):
    folder = changed(models / "llama", tmp_path / "tied", {}, tie_word_embeddings=True)
    on_ranks(check_tie, folder)
    untied = ["--json-model-override-args", json.dumps({"tie_word_embeddings": False})]
    on_ranks(compare, folder, flags=untied)


def check_draft(model_config, adapter, headless):
    model_config.is_draft_model = True
    ours = loaded(model_config, source=headless, adapters=str(adapter))
    assert_same(ours, loaded(model_config, "auto", headless))


def test_a_draft_model_needs_no_embeddings_and_gets_no_adapters(models, tmp_path):
    write_lora(tmp_path / "lora", write_model(tmp_path / "base", "llama"), ["up_proj"])
    absent = dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"])
    headless = changed(tmp_path / "base", tmp_path / "draft", absent)
    on_ranks(check_draft, tmp_path / "base", tmp_path / "lora", headless)


def names_that_sglang_reads_of_a_lora(_, path):
    """As it does for --lora-paths, with the server's config."""
    loader = DefaultModelLoader(build_model_selection_load_config(None))
    return {name for name, _ in loader._get_weights_iterator(loader.Source(path, None))}


def test_sglang_still_reads_its_own_loras(models, tmp_path):
    write_lora(tmp_path / "lora", write_model(tmp_path / "base", "llama"), ["up_proj"])
    flags = [*OURS, "--model-loader-extra-config", '{"allow_values": "model.norm"}']
    lora = str(tmp_path / "lora")
    (names,) = on_ranks(names_that_sglang_reads_of_a_lora, tmp_path / "base", lora, flags=flags)
    assert names == set(load_file(tmp_path / "lora/adapter_model.safetensors"))


def check_without_a_hook(model_config):
    del DefaultModelLoader._filter_mtp_weights
    with pytest.raises(MissingHook, match=r"not work with SGLang 1\.0\.1: .*_filter_mtp_weights"):
        get_model_loader(LoadConfig("shardload"))
    assert loaded(model_config, "auto")


def test_a_release_that_lacks_a_hook_is_named(models):
    on_ranks(check_without_a_hook, models / "llama")


def registering_again(without=None):
    for name in [name for name in sys.modules if name.startswith("shardload")]:
        del sys.modules[name]
    before = set(sys.modules)
    from shardload.serving.sglang import plugin

    if without:
        delattr(LoadConfig, without)
    with mock.patch.object(plugin, "logger") as logger:
        plugin.register()
    return set(sys.modules) - before, [str(call.args[1]) for call in logger.warning.mock_calls]


def test_registering_imports_nothing_heavy_and_only_warns_if_it_cannot():
    ((modules, warnings),) = in_children(registering_again, ())
    assert {name.partition(".")[0] for name in modules} <= {"shardload", *sys.stdlib_module_names}
    assert not warnings and not modules & {"shardload._engine", "shardload.serving.sglang.loader"}
    ((_, (warning,)),) = in_children(registering_again, ["_verify_load_format"])
    assert re.search("not work with SGLang .*_verify_load_format", warning)
