"""An adapter held against its config. peft loads the same files, and is the reference."""

import copy
import dataclasses
import functools
import json
import random
import shutil
import warnings
from unittest import mock

import loralib
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

import shardload
from adapter_support import adapted, edit_tensors, logits_of, saved, train
from shardload import Adapter, CheckpointError
from shardload.loader.adapters.peft_config import FIELDS, LoraConfig
from shardload.loader.adapters.targets import Expression, Overrides
from support import assert_close, cli, edit_json, our_logits, tiny_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """A Llama with biases, whose q_proj and o_proj are square."""
    sizes = {"hidden_size": 24, "head_dim": 4, "num_attention_heads": 6, "num_key_value_heads": 3}
    model = tiny_model("llama", attention_bias=True, **sizes)
    return model, saved(model, tmp_path_factory.mktemp("square"))


def by_peft(model, folder):
    """Its logits, and whether it warned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
    return logits_of(loaded), bool(caught)


def warnings_of(base, *adapters):
    return " ".join(n.reason for n in adapted(base, *adapters).notes if n.kind == "warning")


def drop(folder, part):
    edit_tensors(folder / WEIGHTS, lambda old: {k: v for k, v in old.items() if part not in k})


def test_every_field_of_pefts_config_is_honoured_refused_or_harmless():
    assert FIELDS.unlisted(field.name for field in dataclasses.fields(peft.LoraConfig)) == []


UNASKED, NO_LORA = "does not ask for .*", "promises a LoRA for .*"
EDITED = {
    "narrowed": ({}, {"target_modules": ["q_proj", "up_proj"]}, UNASKED + "down_proj"),
    "narrowed by a pattern": ({}, {"target_modules": r".*\.1\..*_proj"}, UNASKED + "layers.0"),
    "all-linear": ({"target_modules": r".*(proj|head)"}, {"target_modules": "all-linear"}, "head"),
    "excluded": ({}, {"exclude_modules": ["v_proj"]}, UNASKED + "v_proj"),
    "excluded by a pattern": ({}, {"exclude_modules": ".*mlp.*"}, UNASKED + "mlp"),
    "one layer": ({}, {"layers_to_transform": 0}, UNASKED + "layers.1"),
    "named layers": ({}, {"layers_to_transform": [1], "layers_pattern": "layers"}, "layers.0"),
    "with its bias": ({"bias": "lora_only"}, {"exclude_modules": ["o_proj"]}, UNASKED + "o_proj"),
    "widened": ({"target_modules": ["q_proj"]}, {"target_modules": ".*[qk]_proj"}, NO_LORA + "k_"),
    "more layers": ({"layers_to_transform": [0]}, {"layers_to_transform": None}, NO_LORA + "s.1"),
    "lora_bias off": (
        {"target_modules": ["q_proj"], "lora_bias": True},
        {"lora_bias": False},
        UNASKED + "lora_B.bias",
    ),
    "lora_bias on": ({"target_modules": ["q_proj"]}, {"lora_bias": True}, "promises a LoRA bias"),
}
IDLE = {
    "rank_pattern": ({}, {"rank_pattern": {"q_porj": 2}}, "'q_porj' in rank_pattern"),
    "alpha_pattern": ({}, {"alpha_pattern": {"q_proj": 1, "x+": 2}}, r"matches 'x\+' in alpha"),
    "exclude_modules": ({}, {"exclude_modules": ["q_porj"]}, "'q_porj' in exclude_modules"),
    "target_parameters": ({}, {"target_parameters": ["experts.w"]}, "in target_parameters"),
}


@pytest.mark.parametrize(("options", "changes", "message"), EDITED.values(), ids=EDITED)
def test_a_config_that_is_not_the_files_is_refused(options, changes, message, square, tmp_path):
    model, base = square
    train(model, tmp_path, **options)
    assert warnings_of(base, tmp_path) == ""
    edit_json(tmp_path / CONFIG, **changes)
    with pytest.raises(CheckpointError, match=message):
        adapted(base, tmp_path)


def test_keys_that_are_left_out_as_the_refusal_says_give_pefts_result(square, tmp_path):
    model, base = square
    train(model, tmp_path)
    edit_json(tmp_path / CONFIG, layers_to_transform=[0])
    part = shardload.open_checkpoint(tmp_path).ignore("*.layers.1.*")
    assert_close(our_logits(None, base, adapters=[part]), by_peft(model, tmp_path)[0])


@pytest.mark.parametrize(("options", "changes", "message"), IDLE.values(), ids=IDLE)
def test_a_setting_that_matches_nothing_gives_pefts_result_and_a_warning(
    options, changes, message, square, tmp_path
):
    model, base = square
    train(model, tmp_path, **options)
    assert warnings_of(base, tmp_path) == ""
    edit_json(tmp_path / CONFIG, **changes)
    expected, warned = by_peft(model, tmp_path)
    assert warned
    with pytest.warns(UserWarning, match=message):
        assert_close(our_logits(None, base, adapters=[tmp_path]), expected)


@pytest.mark.parametrize(
    ("options", "lost", "message"),
    [
        ({}, "layers.1.", NO_LORA + "layers.1"),
        ({}, "layers.0.mlp.up_proj", NO_LORA + "layers.0.mlp.up_proj"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens", NO_LORA + "embed_tokens"),
        ({"bias": "all"}, "k_proj.base_layer.bias", "a trained bias for .*k_proj.bias"),
        ({"bias": "lora_only"}, "k_proj.base_layer.bias", "a trained bias for .*k_proj.bias"),
        ({}, "v_proj", NO_LORA + "v_proj"),
    ],
)
def test_a_file_that_lacks_a_part_is_refused(options, lost, message, square, tmp_path):
    model, base = square
    train(model, tmp_path, **options)
    drop(tmp_path, lost)
    with pytest.raises(CheckpointError, match=message):
        adapted(base, tmp_path)


def test_biases_that_older_releases_of_peft_did_not_save(square, tmp_path):
    model, base = square
    train(model, tmp_path, bias="lora_only")
    drop(tmp_path, ".bias")
    with pytest.raises(CheckpointError, match='set bias to "none"'):
        adapted(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", bias="none")
    assert_close(our_logits(None, base, adapters=[tmp_path]), by_peft(model, tmp_path)[0])


@pytest.mark.parametrize(
    ("extra", "config", "outcome"),
    [
        ("model.vision_tower.encoder.layers.0.self_attn.q_proj", {}, "promises a LoRA"),
        ("model.layers.1.mlp.experts.0.up_proj", {}, "promises a LoRA"),
        ("model.layers.2.self_attn.q_proj", {"text_config": {"num_hidden_layers": 2}}, ""),
        ("model.layers.2.self_attn.k_proj", {"num_kv_shared_layers": 1}, ""),
        ("model.layers.2.self_attn.q_proj", {"num_kv_shared_layers": 1}, None),
        ("model.layers.2.self_attn.k_proj", {}, None),
    ],
)
def test_what_training_cannot_have_adapted_is_not_lost(extra, config, outcome, square, tmp_path):
    model, folder = square
    train(model, tmp_path / "lora")
    save_file({f"{extra}.weight": torch.ones(24, 24)}, path := tmp_path / "extra.safetensors")
    base = shardload.open_checkpoint(folder).overlay(path, allow_new=True)
    base = base.with_config({"num_hidden_layers": 3, **config})
    if outcome is None:
        with pytest.raises(CheckpointError, match=NO_LORA + extra):
            adapted(base, tmp_path / "lora")
    else:
        warned = warnings_of(base, tmp_path / "lora")
        assert outcome in warned and bool(outcome) == bool(warned)


def test_a_lora_that_has_lost_its_decoder_is_refused(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 8}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    base = saved(model, tmp_path / "base")
    train(model, tmp_path, target_modules=["q"])
    assert warnings_of(base, tmp_path) == ""
    drop(tmp_path, ".decoder.")
    with pytest.raises(CheckpointError, match=NO_LORA + "decoder"):
        adapted(base, tmp_path)


@pytest.mark.parametrize("length", [0, 5])
def test_factors_that_were_not_gathered_are_not_blamed_on_the_config(length, square, tmp_path):
    model, base = square
    train(model, tmp_path)
    edit_tensors(tmp_path / WEIGHTS, lambda old: {key: torch.ones(length) for key in old})
    with pytest.raises(CheckpointError, match=rf"lora_A.* shape \[{length}\].* ZeRO-3 or FSDP"):
        adapted(base, tmp_path)


def test_a_given_alpha_completes_a_config_that_has_none(square, tmp_path):
    model, base = square
    expected = logits_of(train(model, tmp_path))
    edit_json(tmp_path / CONFIG, lora_alpha=None)
    assert_close(our_logits(None, base, adapters=[Adapter(tmp_path, alpha=5)]), expected)


@pytest.mark.parametrize(("module", "bias"), [("embed_proj", False), ("time_embed", True)])
def test_loralibs_square_linear_is_no_embedding_for_its_name(module, bias, tmp_path):
    layer = loralib.Linear(4, 4, r=2, lora_alpha=2, bias=bias)
    torch.nn.init.normal_(layer.lora_B)
    state = {f"{module}.{name}": value.clone() for name, value in layer.state_dict().items()}
    save_file(
        {k: v for k, v in state.items() if "lora" not in k}, base := tmp_path / "b.safetensors"
    )
    save_file({k: v for k, v in state.items() if "lora" in k}, tmp_path / WEIGHTS)
    merged = adapted(base, Adapter(tmp_path / WEIGHTS, alpha=2))[f"{module}.weight"]
    layer.eval()  # It merges.
    assert_close(merged.read(), layer.weight)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "1.input_layernorm"),
        ({"trainable_token_indices": [3, 4]}, "trainable_tokens"),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [3]}}, "lm_head"),
    ],
)
def test_a_file_that_lacks_what_peft_needs_is_refused(options, lost, square, tmp_path):
    model, base = square
    train(model, tmp_path, **options)
    drop(tmp_path, lost)
    with pytest.raises(KeyError):
        by_peft(model, tmp_path)
    with pytest.raises(CheckpointError, match=f"{next(iter(options))} has .* the file lacks"):
        adapted(base, tmp_path)


def test_parts_of_the_base_that_training_never_built_are_not_missed(square, tmp_path):
    model, original = square
    train(model, tmp_path / "lora", modules_to_save=["input_layernorm"])
    base = shutil.copytree(original, tmp_path / "base")
    extra = {"model.layers.2.input_layernorm.weight": torch.ones(24)}
    extra["mtp.layers.0.self_attn.q_proj.weight"] = torch.ones(24, 24)
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | extra)
    assert warnings_of(base, tmp_path / "lora") == ""
    tower = {"vision.0.input_layernorm.weight": torch.ones(24)}
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | tower)
    assert "a trained copy for 'vision.0" in warnings_of(base, tmp_path / "lora")


@pytest.mark.parametrize("head", ["lm_head", "embed_out"])
def test_a_head_that_transformers_renames_as_it_loads(head, tmp_path):
    model = tiny_model("gpt_neox", hidden_size=18, num_hidden_layers=1)
    base = saved(model, tmp_path / "base")
    lora = train(model, tmp_path / "lora", target_modules=["dense"], modules_to_save=[head])
    expected = lora.merge_and_unload().get_output_embeddings().weight
    assert torch.equal(adapted(base, tmp_path / "lora")["embed_out.weight"].read(), expected)


HARMLESS = {
    "fan_in_fan_out": ({}, {"fan_in_fan_out": True}),
    "fan_in_fan_out, squares": ({"target_modules": ["q_proj"]}, {"fan_in_fan_out": True}),
    "velora": ({"velora_config": {"num_groups": 2}}, {}),
    "monteclora": ({"monteclora_config": {"num_samples": 2}}, {}),
    "unsloth": ({}, {"auto_mapping": {"unsloth_fixed": True}, "unsloth_training_method": "lora"}),
    "3.0 for 3": ({"layers_to_transform": [1]}, {"layers_to_transform": [1.0]}),
    "unknown, unset": ({}, {"use_mora": False, "next_config": None}),
}


@pytest.mark.parametrize(("options", "changes"), HARMLESS.values(), ids=HARMLESS)
def test_harmless_settings_give_pefts_result_in_silence(options, changes, square, tmp_path):
    model, base = square
    train(model, tmp_path, **options)
    edit_json(tmp_path / CONFIG, **changes)
    assert warnings_of(base, tmp_path) == ""
    assert_close(our_logits(None, base, adapters=[tmp_path]), by_peft(model, tmp_path)[0])


def test_fan_in_fan_out_without_the_bases_config_goes_by_the_shapes(square, tmp_path):
    model, folder = square
    base = shardload.open_checkpoint(folder).with_config({})
    name = "model.layers.0.self_attn.q_proj.weight"
    expected = train(model, tmp_path).merge_and_unload().state_dict()[name]
    edit_json(tmp_path / CONFIG, fan_in_fan_out=True)
    assert_close(adapted(base, tmp_path)[name].read(), expected)
    train(model, tmp_path, target_modules=["q_proj"], fan_in_fan_out=True)
    assert not json.loads((tmp_path / CONFIG).read_text())["fan_in_fan_out"]
    edit_json(tmp_path / CONFIG, fan_in_fan_out=True, peft_version=None)
    with pytest.raises(CheckpointError, match=r"fan_in_fan_out, but .* square .*q_proj"):
        adapted(base, tmp_path)


def test_fan_in_fan_out_is_followed_for_squares_with_the_names_of_conv1d(tmp_path):
    model = tiny_model("gpt2", num_attention_heads=3)
    base = shardload.open_checkpoint(saved(model, tmp_path / "base")).with_config({})
    name = "transformer.h.0.attn.c_proj.weight"
    merged = train(model, tmp_path, target_modules=["attn.c_proj"]).merge_and_unload()
    edit_json(tmp_path / CONFIG, peft_version=None)
    assert_close(adapted(base, tmp_path)[name].read(), merged.state_dict()[name])


def test_names_of_other_architectures_are_reported(square, tmp_path):
    model, base = square
    train(model, tmp_path, target_modules=["q_proj", "c_attn"], modules_to_save=["score"])
    with warnings.catch_warnings(action="error"):
        report = shardload.from_pretrained(base, device="cpu", adapters=[tmp_path]).load_report
    assert report.skipped == {
        "target_modules": "nothing matches 'c_attn'",
        "modules_to_save": "nothing matches 'score'",
    }


def test_an_alpha_of_zero_is_warned_of_but_a_scale_of_zero_is_not(square, tmp_path):
    model, base = square
    train(model, tmp_path)
    assert warnings_of(base, Adapter(tmp_path, scale=0)) == ""
    for changes in {"alpha_pattern": {"up_proj": 0}}, {"lora_alpha": 0}:
        edit_json(tmp_path / CONFIG, **changes)
        assert "alpha is 0" in warnings_of(base, tmp_path)


PATHS = st.lists(st.sampled_from(["a", "b", "a_b", "0", "1", "11"]), min_size=1, max_size=5).map(
    ".".join
)
PATTERNS = st.one_of(
    PATHS,
    PATHS.map(lambda path: f"^{path}$"),
    PATHS.map(lambda path: path.replace(".", r"\.")),
    PATHS.map(lambda path: path.replace("1", ".")),
    PATHS.map(lambda path: f"{path}.*"),
    PATHS.map(lambda path: f".*{path}"),
    PATHS.map(lambda path: rf".*\.{path}"),
)


@given(st.lists(PATTERNS, max_size=12, unique=True), st.lists(PATHS, min_size=8, max_size=8))
def test_the_pattern_that_wins_is_pefts(patterns, paths):
    overrides = Overrides({pattern: pattern for pattern in patterns}, "a test")
    for path in paths:
        assert overrides.get(path, path) == get_pattern_key(patterns, path)


@given(
    targets=st.lists(PATHS, min_size=1, max_size=6) | PATTERNS,
    excluded=st.none() | st.lists(PATHS, max_size=2) | PATTERNS,
    layers=st.none() | st.integers(0, 1) | st.lists(st.sampled_from([0, 1, 11])),
    stacks=st.none() | st.sampled_from(["a", ["b", "a_b"]]),
    paths=st.lists(PATHS, min_size=8, max_size=8),
)
def test_the_targeted_modules_are_pefts(targets, excluded, layers, stacks, paths):
    values = {"target_modules": targets, "exclude_modules": excluded}
    values |= {"layers_to_transform": layers, "layers_pattern": stacks}
    theirs, ours = mock.Mock(modules_to_save=None, **values), LoraConfig.parse(values, "a test")
    inside = [f"{path}.{target}" for path in paths for target in list(targets)[:2]]
    for path in paths + (inside if isinstance(targets, list) else []):
        assert ours.targets.selects(path) == bool(check_target_module_exists(theirs, path))


def test_patterns_that_name_every_module_are_looked_up_and_others_compiled_once():
    paths = [f"model.layers.{n // 7}.mlp.part_{n % 7}" for n in range(5600)]
    alphas = {path: n for n, path in enumerate(paths)} | {f"x{n}+": 1 for n in range(3)}
    with mock.patch.object(Expression, "group", autospec=True, return_value=None) as tried:
        config = LoraConfig.parse({"r": 1, "alpha_pattern": alphas}, "a test")
        assert [config.scale(path, 1) for path in paths] == list(range(5600))
    assert tried.call_count == 3 * len(paths)
    assert len({call.args[0] for call in tried.call_args_list}) == 3


def test_a_mutated_config_loads_or_is_refused(square, tmp_path):
    model, folder = square
    train(model, tmp_path, modules_to_save=["norm"])
    base, original = shardload.open_checkpoint(folder), json.loads((tmp_path / CONFIG).read_text())
    keys = sorted({*original, *FIELDS.honoured})
    values = [
        None,
        True,
        0,
        -1,
        1.5,
        10**400,
        "",
        ".",
        "(",
        "{}",
        "q_proj",
        "(?P<layer>x)",
        "\ud800",
    ]
    values += [[value] for value in values] + [{"parameters": value} for value in values]
    values += [{"q_proj": value} for value in values] + [{"": 1}, {"^": 1}]
    chance, outcomes = random.Random(0), set()
    for _ in range(400):
        changes = {key: chance.choice(values) for key in chance.sample(keys, 2)}
        (tmp_path / CONFIG).write_text(json.dumps(original | changes))
        try:
            outcomes.add(adapted(base, tmp_path).keys() == base.keys())
        except CheckpointError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_an_adapter_saved_into_the_bases_folder_must_be_named_or_passed_over(square, tmp_path):
    model, original = square
    base = shutil.copytree(original, tmp_path / "base")
    expected = logits_of(train(model, base))
    train(model, tmp_path / "other")
    for adapters in [], [tmp_path / "other"]:
        with pytest.raises(CheckpointError, match=f"merged already.* --adapter {base} .* file"):
            our_logits(None, base, adapters=adapters)
    with warnings.catch_warnings(action="error"):
        assert_close(our_logits(None, base / "model.safetensors"), logits_of(model))
        assert_close(our_logits(None, base, adapters=[base]), expected)


def test_an_adapter_as_the_model_and_a_run_as_the_adapter(square, tmp_path):
    model, base = square
    last = tmp_path / "checkpoint-1000"
    train(model, last)
    edit_json(last / CONFIG, base_model_name_or_path="owner/base; true")
    shutil.copytree(last, tmp_path / "checkpoint-500")
    (tmp_path / "training_args.bin").touch()
    command = f"shardload generate 'owner/base; true' --adapter {last}"
    for verb in ["plan"], ["generate", "--prompt", "a"], ["load"]:
        message = cli(verb[0], last, *verb[1:]).stderr
        assert "is a LoRA adapter, not a model" in message and command in message
    assert cli("inspect", last).returncode == 0
    with pytest.raises(CheckpointError, match=f"'checkpoint-500', 'checkpoint-1000'.*{command}"):
        adapted(base, tmp_path)


@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_all_biases_of_a_masked_model_whose_head_stores_its_bias_once(kind, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=300, num_hidden_layers=1, **sizes)
    model = getattr(transformers, f"{kind}ForMaskedLM")(config).eval()
    base = saved(model, tmp_path / "base")
    expected = logits_of(train(model, tmp_path / "lora", target_modules=["query"], bias="all"))
    report = shardload.load_model(model, base, adapters=[tmp_path / "lora"])
    assert_close(logits_of(model), expected)
    assert not report.warnings


def test_many_kinds_of_changes_to_one_tensor_are_applied_in_order(tmp_path):
    random_of = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    weight = random_of(6, 4)
    save_file({"w.weight": weight}, base := tmp_path / "model.safetensors")
    expected, adapters = weight, []
    for index, dora in enumerate([False, True, True, False, False, True, False, True, False]):
        down, up, magnitude = random_of(1, 4), random_of(6, 1), random_of(6) + 1
        tensors = {"w.lora_A.weight": down, "w.lora_B.weight": up}
        expected = expected + up @ down
        if dora:
            tensors["w.lora_magnitude_vector"] = magnitude
            expected = expected * (magnitude / (weight + up @ down).norm(dim=1))[:, None]
        save_file(tensors, path := tmp_path / f"{index}.safetensors")
        adapters.append(Adapter(path, alpha=1))
    value = adapted(base, *adapters)["w.weight"]
    assert_close(value.read(), expected)
    assert_close(value.crop((2, 1), (3, 2)).read(), expected[2:5, 1:3])


def test_many_adapters_on_stacked_experts(tmp_path):
    name = "mlp.experts.gate_up_proj"
    save_file({name: torch.zeros(2, 6, 4)}, base := tmp_path / "model.safetensors")
    kinds = {
        "whole": ("mlp.experts", torch.ones(2, 4), torch.ones(6, 2), {"target_parameters": [name]}),
        "half": ("mlp.experts.0.up_proj", torch.ones(1, 4), torch.ones(3, 1), {}),
    }
    for kind, (module, down, up, settings) in kinds.items():
        (folder := tmp_path / kind).mkdir()
        save_file(
            {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, folder / WEIGHTS
        )
        settings |= {"r": 1, "lora_alpha": 1, "peft_version": "0.22.0"}
        (folder / CONFIG).write_text(json.dumps(settings))
    whole, half = tmp_path / "whole", tmp_path / "half"
    for adapters in [whole] * 512, [whole, half] * 256:
        expected = torch.full((2, 6, 4), float(adapters.count(whole)))
        expected[0, 3:] += adapters.count(half)
        value = adapted(base, *adapters)[name]
        assert torch.equal(value.read(), expected) and value.key() == value.key()


@pytest.mark.parametrize("dora", [False, True])
def test_as_many_adapters_as_the_limit_load_and_reload(dora, tmp_path):
    base, limit = tmp_path / "model.safetensors", 512
    save_file({"w.weight": torch.ones(4, 4)}, base)
    tensors = {"w.lora_A.weight": torch.ones(1, 4), "w.lora_B.weight": torch.ones(4, 1)}
    # Each DoRA adds 1 and then halves, since its own sum has rows of length 4.
    tensors |= {"w.lora_magnitude_vector": torch.full((4,), 2.0)} if dora else {}
    save_file(tensors, tmp_path / WEIGHTS)
    adapters = [Adapter(tmp_path / WEIGHTS, alpha=1)] * limit
    model = torch.nn.ModuleDict({"w": torch.nn.Linear(4, 4, bias=False)})
    for load in shardload.load_model, shardload.reload:
        load(model, base, adapters=adapters)
        assert (model["w"].weight == (1 if dora else 1 + limit)).all()
    with pytest.raises(CheckpointError, match=f"limit is {limit}"):
        shardload.load_model(model, base, adapters=[*adapters, adapters[0]])
