"""LoRA at load, against peft. Its unmerged forward pass is what a merge must reproduce."""

import copy
import json
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import shardload
from adapter_support import LINEARS, adapted, edit_tensors, logits_of, saved, train
from doc_blocks import run_doc
from foreign_engine import Engine, expected_shard
from shardload import Adapter, CheckpointError, ParallelGroup
from support import TOKENS, assert_close, cli, edit_json, our_logits, randomise, tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    model = tiny_model("llama", attention_bias=True, mlp_bias=True)
    return model, saved(model, tmp_path_factory.mktemp("biased"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    model = tiny_model("llama", tie_word_embeddings=True)
    return model, saved(model, tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="module")
def trained(llama_reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return train(llama_reference, folder), folder


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "lora")


OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"layers.1.self_attn.q_proj": 5, "q_proj": 1, "proj": 7, r"0\.mlp\..*": 2},
        "alpha_pattern": {"^model.layers.0.self_attn.[kv]_proj": 11, "down_proj": 0.5},
    },
    "dora": {"use_dora": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "dora embeddings": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "lora_bias": {"lora_bias": True},
    "all biases": {"target_modules": ["q_proj"], "bias": "all"},
    "own biases": {"target_modules": ["o_proj"], "bias": "lora_only"},
    "saved modules": {"modules_to_save": ["norm", "input_layernorm", "lm_head"]},
    "grown": {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 43},
    "grown, adapted": {"target_modules": ["embed_tokens", "lm_head"], "vocabulary": 43},
    "shrunk": {"vocabulary": 34},
    "tokens": {"trainable_token_indices": [17, 3, 40], "vocabulary": 43},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_give_pefts_logits_on_one_rank_and_on_four(options, biased, tmp_path, ranks):
    model, base = biased
    expected = logits_of(train(model, tmp_path, **options))
    assert expected.shape != logits_of(model).shape or not expected.allclose(logits_of(model))
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*nothing matches 'proj' in rank_pattern$")
        assert_close(our_logits(None, base, adapters=[tmp_path]), expected)
    # Four ranks share three KV heads, so one head's LoRA is merged on two of them.
    for logits in ranks.run(4, our_logits, base, adapters=[tmp_path]):
        assert_close(logits, expected)


KEEP = {"ensure_weight_tying": True}
TIES = {
    "neither": (True, {}),
    "embedding": (False, {"target_modules": ["embed_tokens"]}),
    "head": (False, {"target_modules": ["lm_head"]}),
    "both": (False, {"target_modules": ["embed_tokens", "lm_head"]}),
    "both, kept": (True, {"target_modules": ["embed_tokens"], **KEEP}),
    "saved embedding": (False, {"modules_to_save": ["embed_tokens"]}),
    "saved head, grown": (False, {"modules_to_save": ["lm_head"], "vocabulary": 43}),
    "saved, kept": (True, {"modules_to_save": ["embed_tokens"], **KEEP}),
    "saved, kept, grown": (True, {"modules_to_save": ["lm_head"], "vocabulary": 43, **KEEP}),
    "grown": (True, {"vocabulary": 43}),
    "head, grown": (False, {"target_modules": ["lm_head"], "vocabulary": 43}),
    "tokens": (True, {"trainable_token_indices": [5, 3]}),
    "tokens, grown": (True, {"trainable_token_indices": [5, 40], "vocabulary": 43}),
    "same tokens": (True, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}}),
    "head's tokens": (False, {"trainable_token_indices": {"lm_head": [5]}, **KEEP}),
    "two alphas": (False, {"target_modules": ["lm_head"], "alpha_pattern": {"lm_head": 9}, **KEEP}),
    "own tokens": (False, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9]}}),
}


@pytest.mark.parametrize(("stays_tied", "options"), TIES.values(), ids=TIES)
def test_a_tied_head_is_untied_only_where_peft_treats_it_apart(stays_tied, options, tied, tmp_path):
    from transformers import AutoModelForCausalLM

    model, base = tied
    expected = logits_of(train(model, tmp_path / "lora", **options))
    with warnings.catch_warnings(action="error"):
        ours = shardload.from_pretrained(base, device="cpu", adapters=[tmp_path / "lora"])
    assert_close(ours(torch.tensor(TOKENS)), expected)
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == stays_tied

    result = cli("merge", base, "--adapter", tmp_path / "lora", "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert (HEAD not in load_file(tmp_path / "out/model.safetensors")) == stays_tied
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert merged.config.tie_word_embeddings == stays_tied
    assert_close(logits_of(merged), expected)


@pytest.mark.parametrize("table", ["embed_tokens", "lm_head"])
def test_a_lone_saved_table_is_its_sides_own_also_without_a_config(table, tied, tmp_path):
    model, base = tied
    expected = logits_of(train(model, tmp_path, modules_to_save=[table]))
    (tmp_path / "adapter_config.json").unlink()
    assert_close(our_logits(None, base, adapters=[Adapter(tmp_path, alpha=5)]), expected)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        # peft ties only modules of the names that it knows, whatever the setting.
        ("gpt2", {"target_modules": ["wte"], **KEEP}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["wte"], **KEEP}),
        ("mamba", {"target_modules": ["embeddings"]}),
    ],
)
def test_embeddings_of_other_names_are_untied_too(model_type, options, tmp_path):
    model = tiny_model(model_type, hidden_size=18, num_hidden_layers=1)
    base = saved(model, tmp_path / "base")
    expected = logits_of(train(model, tmp_path / "lora", **options))
    cli("merge", base, "--adapter", tmp_path / "lora", "--output", tmp_path / "out")
    assert_close(logits_of(type(model).from_pretrained(tmp_path / "out")), expected)


def test_a_tied_model_of_the_callers_is_untied_with_a_warning(tied, tmp_path):
    model, base = tied
    expected = logits_of(train(model, tmp_path, target_modules=["embed_tokens"]))
    own = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="both are kept"):
        shardload.load_model(own, base, adapters=[tmp_path])
    assert_close(logits_of(own), expected)


def test_a_tied_table_stored_only_as_the_head(tied, tmp_path):
    model, original = tied
    base = shutil.copytree(original, tmp_path / "base")
    edit_tensors(base / "model.safetensors", lambda t: t.update({HEAD: t.pop(EMBED)}))
    expected = logits_of(train(model, tmp_path / "lora", target_modules=["lm_head"]))
    assert_close(our_logits(None, base, adapters=[tmp_path / "lora"]), expected)


@pytest.mark.parametrize("dora", [False, True])
def test_several_adapters_with_scales(dora, llama_reference, llama_original, tmp_path):
    from peft import PeftModel

    for seed, name in enumerate("ab"):
        targets = [*LINEARS[seed:], "embed_tokens", "lm_head"]
        train(llama_reference, tmp_path / name, seed=seed, target_modules=targets, use_dora=dora)
    with warnings.catch_warnings(action="ignore"):
        both = PeftModel.from_pretrained(copy.deepcopy(llama_reference), tmp_path / "a", "a")
        both.load_adapter(tmp_path / "b", "b")
    both.base_model.set_adapter(["a", "b"])
    for module in both.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("a", 0.5)
            module.set_scale("b", -1.5)
    expected = both.merge_and_unload(adapter_names=["a", "b"]).state_dict()
    ours = adapted(llama_original, f"{tmp_path / 'a'}:0.5", Adapter(tmp_path / "b", -1.5))
    assert ours.keys() == expected.keys()
    for name, value in ours.items():
        assert_close(value.read(), expected[name])


@pytest.mark.parametrize("dora", [False, True])
def test_gpt2_whose_linears_are_transposed_and_whose_files_lack_a_prefix(dora, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=37, n_embd=12, n_layer=1, n_head=2, tie_word_embeddings=False)
    model = randomise(GPT2LMHeadModel(config))
    base = saved(model, tmp_path / "base")
    targets = ["c_attn", "c_proj", "c_fc", "lm_head"]
    options = {"target_modules": targets, "fan_in_fan_out": True, "use_dora": dora}
    expected = logits_of(train(model, tmp_path / "lora", **options))
    shardload.load_model(model, base, adapters=[tmp_path / "lora"])
    assert_close(logits_of(model), expected)

    edit_tensors(
        base / "model.safetensors",
        lambda t: {name.removeprefix("transformer."): value for name, value in t.items()},
    )
    for name, value in adapted(base, tmp_path / "lora").items():
        inner = name if name == HEAD else f"transformer.{name}"
        assert torch.equal(value.read(), model.state_dict()[inner])


@pytest.mark.parametrize("dora", [False, True])
def test_a_plain_module_with_a_convolution_and_a_square_conv1d(dora, tmp_path):
    from transformers.pytorch_utils import Conv1D

    for name, layer in {"conv": torch.nn.Conv2d(3, 4, 2), "square": Conv1D(5, 5)}.items():
        model = randomise(torch.nn.ModuleDict({name: layer}))
        save_file(model.state_dict(), tmp_path / f"{name}.safetensors")
        options = {"target_modules": [name], "fan_in_fan_out": name == "square", "use_dora": dora}
        expected = train(model, tmp_path / name, **options).merge_and_unload()
        shardload.load_model(model, tmp_path / f"{name}.safetensors", adapters=[tmp_path / name])
        assert_close(model.state_dict(), expected.state_dict())


def test_t5_keeps_one_input_table(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=37, d_model=12, d_kv=4, d_ff=10, num_layers=1, num_heads=2)
    model = randomise(T5ForConditionalGeneration(config))
    base = saved(model, tmp_path / "base")
    inputs = {"input_ids": torch.tensor([[3, 40, 5]]), "decoder_input_ids": torch.tensor([[0, 41]])}
    reference = train(model, tmp_path / "lora", target_modules=["q", "lm_head"], vocabulary=43)
    ours = shardload.from_pretrained(base, device="cpu", adapters=[tmp_path / "lora"])
    with torch.no_grad():
        assert_close(ours(**inputs).logits, reference(**inputs).logits)
    train(model, tmp_path / "one", target_modules=["shared"])
    with pytest.raises(CheckpointError, match="untied from the other input tables"):
        adapted(base, tmp_path / "one")


@pytest.mark.parametrize(
    ("model_type", "table"),
    [("bert", "word_embeddings"), ("biogpt", "embed_tokens"), ("ctrl", "w")],
)
def test_a_tied_head_of_another_name_is_not_changed_unawares(model_type, table, tmp_path):
    model = tiny_model(model_type, hidden_size=18, dff=8, num_hidden_layers=1, is_decoder=True)
    train(model, tmp_path / "lora", target_modules=[table], **KEEP if table == "w" else {})
    with pytest.raises(CheckpointError, match="untied from this model's head"):
        adapted(saved(model, tmp_path / "base"), tmp_path / "lora")


@pytest.fixture(scope="module")
def everything(biased, tmp_path_factory):
    model, base = biased
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    train(model, folders[0], trainable_token_indices=[30, 2, 9], lora_bias=True)
    for seed in (1, 2):
        train(model, folders[seed], target_modules=["embed_tokens", "up_proj"], use_dora=True)
    return adapted(base, *folders)


@given(data=st.data())
def test_any_slice_is_that_slice_of_the_whole_merge(everything, data):
    name = data.draw(st.sampled_from([EMBED, *(n for n in everything if "0.mlp.up_proj" in n)]))
    value = everything[name]
    whole = value.read()
    for dim, size in enumerate(value.shape):
        start = data.draw(st.integers(0, size))
        length = data.draw(st.integers(0, size - start))
        value, whole = value.narrow(dim, start, length), whole.narrow(dim, start, length)
    torch.testing.assert_close(value.read(), whole)


def write_pair(folder, weight, pairs):
    folder.mkdir(exist_ok=True)
    save_file({"w.weight": weight}, folder / "model.safetensors")
    for index, (up, down) in enumerate(pairs):
        tensors = {"w.lora_B.weight": up, "w.lora_A.weight": down}
        save_file(tensors, folder / f"adapter_model.{index}.safetensors")
        yield Adapter(folder / f"adapter_model.{index}.safetensors", alpha=len(down))


def test_adapters_round_once_together(tmp_path):
    # Each adds a quarter of the distance to the next bfloat16, which alone would round away.
    quarter = (torch.full((4, 1), 2.0**-9), torch.ones(1, 6))
    adapters = list(write_pair(tmp_path, torch.ones(4, 6, dtype=torch.bfloat16), [quarter] * 3))
    merged = adapted(tmp_path / "model.safetensors", *adapters)["w.weight"].read()
    assert merged.dtype == torch.bfloat16 and (merged == 1 + 2.0**-7).all()


def test_a_tensor_of_several_blocks_stays_exact_when_matmuls_are_set_to_be_fast(tmp_path):
    torch.manual_seed(0)
    weight, up, down = torch.randn(1100, 1030), torch.randn(1100, 8), torch.randn(8, 1030)
    adapters = list(write_pair(tmp_path, weight, [(up, down)]))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            merged = adapted(tmp_path / "model.safetensors", *adapters)["w.weight"].read()
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(merged, (weight + up.double() @ down.double()).float())


def test_a_merge_that_overflows_half_precision_fails(tmp_path):
    pair = (torch.full((2, 1), 300.0), torch.full((1, 2), 300.0))
    adapters = list(write_pair(tmp_path, torch.ones(2, 2, dtype=torch.float16), [pair]))
    with pytest.raises(CheckpointError, match="too large for float16"):
        adapted(tmp_path / "model.safetensors", *adapters)["w.weight"].read()


def test_a_rank_reads_only_its_slice_of_the_base(llama_original, lora):
    def read(*adapters):
        options = {"group": ParallelGroup(1, 3), "device": "cpu", "adapters": adapters}
        return shardload.from_pretrained(llama_original, **options).load_report.bytes_read

    whole = sum(t.nbytes for t in load_file(lora / "adapter_model.safetensors").values())
    assert 0 < read(lora) - read() < 0.8 * whole


def test_untouched_tensors_stay_the_same_objects_and_retraining_is_seen(llama_original, lora):
    base = shardload.open_checkpoint(llama_original)
    first = adapted(base, lora)
    assert {name for name in base if first[name] is not base[name]} == {
        name for name in base if "_proj" in name
    }
    names = [file.path.name for file in first.files]
    assert names == ["model.safetensors", "adapter_model.safetensors", "adapter_config.json"]
    edit_tensors(lora / "adapter_model.safetensors", lambda t: {k: v * 0 for k, v in t.items()})
    assert all(torch.equal(v.read(), base[n].read()) for n, v in adapted(base, lora).items())


def test_other_ways_to_save_and_to_name_an_adapter(trained, llama_original, lora, tmp_path):
    reference, _ = trained
    expected = logits_of(reference)
    live = {name: value for name, value in reference.state_dict().items() if "lora_" in name}
    assert f"{Q}.lora_A.default.weight" in live
    torch.save(live, tmp_path / "live.pt")
    torch.save(reference.state_dict(), tmp_path / "whole.pt")
    reference.save_pretrained(tmp_path / "bin:2", safe_serialization=False)
    for adapter in (
        lora / "adapter_model.safetensors",
        lora / "adapter_config.json",
        f" '{lora}/':1.0 ",
        str(tmp_path / "bin:2"),
        Adapter(tmp_path / "live.pt", alpha=5),
        Adapter(tmp_path / "whole.pt", config=lora / "adapter_config.json"),
        Adapter(shardload.open_checkpoint(tmp_path / "live.pt"), 2, alpha=2.5),
        Adapter(lora, 0.5, alpha=10),
    ):
        assert_close(our_logits(None, llama_original, adapters=[adapter]), expected)
    assert_close(our_logits(None, llama_original, adapters=str(lora)), expected)


def test_the_command_line_takes_an_adapter(trained, llama_original):
    reference, lora = trained
    ids = ",".join(map(str, TOKENS))
    flags = ["--token-ids", ids, "--max-tokens", 1, "--json", "--adapter", f"{lora}:1"]
    result = json.loads(cli("generate", llama_original, *flags).stdout)
    best = logits_of(reference)[-1].log_softmax(0).max()
    assert result["logprobs"] == pytest.approx([best.item()], abs=1e-4)


def test_a_copy_of_the_old_table_does_not_undo_another_adapters_new_tokens(tied, tmp_path):
    model, base = tied
    train(model, tmp_path / "a", vocabulary=43)
    train(model, tmp_path / "b", target_modules=["embed_tokens", "lm_head"])
    for order in ("ab", "ba"):
        with pytest.raises(CheckpointError, match="resizes what an earlier adapter"):
            adapted(base, *(tmp_path / name for name in order))


def test_foreign_loaders_get_merged_tensors(tmp_path):
    sizes = {"vocab_size": 40, "intermediate_size": 48}
    model = tiny_model("qwen2", num_attention_heads=8, num_key_value_heads=4, **sizes)
    base = saved(model, tmp_path / "base")
    merged = train(model, tmp_path / "lora", use_dora=True).merge_and_unload().state_dict()
    engine = Engine(model.config, tp_rank=1, tp_size=2)
    shardload.load_model(engine, base, adapters=[tmp_path / "lora"])
    assert_close(dict(engine.state_dict()), expected_shard(merged, 1, 2))


def test_a_later_replacement_warns_about_what_it_undoes(llama_reference, llama_original, tmp_path):
    train(llama_reference, tmp_path / "a", target_modules=["lm_head"])
    train(llama_reference, tmp_path / "b", modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="lm_head.weight: .* earlier adapter's change"):
        our_logits(None, llama_original, adapters=[tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'peft_type' is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "rewritten base"),
        ({"init_lora_weights": "loftq"}, "rewritten base"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_mora": True}, "use_mora.*unknown.* merge the adapter with the library"),
        ({"peft_version": "0.23.0", "next_config": {"a": 1}}, "next_config.*unknown"),
        ({"lora_alpha": None, "alpha": 5}, "'alpha' is 5; its effect on a merge is unknown"),
        ({"lora_alpha": None}, "has no lora_alpha"),
        ({"scale_rule": "sqrt"}, "'scale_rule' is 'sqrt'; .* remove it"),
        ({"lora_B_layout": "diagonal"}, "supported are rank_major, grouped_by_expert"),
        ({"target_modules": "(q_proj"}, "not a valid regular expression"),
        ({"target_modules": ["c_attn"]}, "does not ask for"),
        ({"layers_to_transform": ["0"]}, "a layer's number"),
        ({"alpha_pattern": {f"a{n}+": 1 for n in range(2001)}}, "the limit is 2,000"),
        ({"r": 4}, "rank 3, but .* says 4"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"lora_alpha": 1e60}, "check alpha"),
        ({"use_dora": True}, "lacks its DoRA magnitude"),
        ({"rank_pattern": {"q_proj(": 2}}, "not a valid regular expression"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 2}}, "takes too long"),
        ({"alpha_pattern": {r"(.|.|..)*\d\d\d": 2}}, "takes too long"),
    ],
)
@mock.patch("shardload.loader.adapters.targets.MAX_PATTERN_SECONDS", 0.1)
def test_settings_that_cannot_be_merged_are_refused_by_name(changes, message, llama_original, lora):
    edit_json(lora / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        adapted(llama_original, lora)


def moved(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


def setting(key, *shape, dtype=torch.float32):
    return lambda tensors: tensors.update({key: torch.ones(shape, dtype=dtype)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (moved("layers.1.", "layers.2."), r"layers\.2\..* matches nothing"),
        (moved("q_proj", "qq_proj"), r"nearest name there is 'model.layers.0.self_attn.q_proj"),
        (moved(f"{Q}.lora_B", f"{Q}.lora_C"), "lora_A.weight' has no up matrix"),
        (setting("base_model.model.score.weight", 2, 27), "score.weight' matches nothing"),
        (setting(f"{Q}.lora_B.weight", 71, 3), r"\[71, 3\] and \[3, 27\].* \[72, 27\]"),
        (setting(f"{Q}.lora_B.weight"), "does not fit"),
        (setting(f"{Q}.lora_B.weight", 72, 3, dtype=torch.int8), "looks quantized"),
        (setting(f"{Q}.lora_B.default.weight", 72, 3), "the same tensor"),
        (setting("base_model.model.model.norm.weight", 1), r"\[1\], which does not fit"),
        (setting(f"base_model.model.{EMBED}", 40, 27), "40 rows, but 'lm_head.weight' has 37"),
        (lambda tensors: tensors.clear(), "no tensors"),
    ],
)
def test_keys_that_do_not_fit_are_refused(change, message, llama_reference, llama_original, lora):
    edit_tensors(lora / "adapter_model.safetensors", change)
    model = copy.deepcopy(llama_reference)
    with pytest.raises(CheckpointError, match=message):
        shardload.load_model(model, llama_original, adapters=[lora])
    assert torch.equal(logits_of(model), logits_of(llama_reference))


def test_a_lora_bias_needs_a_bias_in_the_base(llama_original, lora):
    edit_json(lora / "adapter_config.json", lora_bias=True)
    edit_tensors(lora / "adapter_model.safetensors", setting(f"{Q}.lora_B.bias", 72))
    with pytest.raises(CheckpointError, match=r"no 'model.layers.0.self_attn.q_proj.bias'"):
        adapted(llama_original, lora)


def test_what_is_no_usable_adapter_is_refused(llama_original, lora, tmp_path):
    (tmp_path / "empty").mkdir()
    for adapter, message in {
        str(tmp_path / "empty"): "has no adapter weights",
        str(tmp_path / "absent"): "does not exist",
        str(llama_original): "is no LoRA",
        f"{lora}:0,5": "is no scale",
        f"{lora}:nan": "finite",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            adapted(llama_original, adapter)
    (lora / "adapter_config.json").unlink()
    with pytest.raises(CheckpointError, match="alpha is not in its weights"):
        adapted(llama_original, lora)


def test_quantized_weights_take_a_lora_only_when_dequantized(trained, llama):
    name = "model.layers.0.self_attn.q_proj.weight"
    delta = adapted(llama, trained[1])[name].read() - adapted(llama)[name].read()
    packed = (adapted(llama)[name].read() * 8).to(torch.float8_e4m3fn)
    changes = {name: packed, f"{name}_scale": torch.tensor(0.125)}
    edit_tensors(llama / "model.safetensors", lambda tensors: tensors.update(changes))
    edit_json(llama / "config.json", quantization_config={"quant_method": "fp8"})
    assert_close(adapted(llama, trained[1])[name].read(), packed.float() / 8 + delta)
    with pytest.raises(CheckpointError, match=f"{name}', which is quantized"):
        adapted(llama, trained[1], dequantize=False)


def test_applying_an_adapter_needs_no_torch(llama_original, lora):
    code = (
        "import sys, shardload; from shardload.loader.adapters.prepare import prepare;"
        "prepare(shardload.open_checkpoint(sys.argv[1]), sys.argv[2:]);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, llama_original, lora], check=True)


def test_the_example_in_the_docs(trained, llama_original, lora):
    names = run_doc(
        "guides/adapters.md", "Loading with adapters", base=llama_original, style=lora, tone=lora
    )
    expected = our_logits(None, llama_original, adapters=[Adapter(lora, 1.5)])
    assert_close(names["model"](torch.tensor(TOKENS)), expected)


def test_adapters_from_the_hub(hub, trained, llama_original, lora, tmp_path):
    expected = logits_of(trained[0])
    shutil.copytree(lora, tmp_path / "many/runs/first")
    hub.push("someone/base", llama_original)
    hub.push("someone/lora", lora)
    hub.push("someone/many", tmp_path / "many", revision="v2")
    hub.repositories["someone/lora"].token = "secret"
    for adapter in (
        "someone/lora:1",
        Adapter("someone/many/runs/first", revision="v2"),
        Adapter("someone/many/runs/first/adapter_model.safetensors", revision="v2"),
    ):
        assert_close(our_logits(None, "someone/base", adapters=[adapter], token="secret"), expected)
    with pytest.raises(CheckpointError, match="no adapter weights"):
        adapted(llama_original, Adapter("someone/many/runs/second", revision="v2"))
    result = cli("merge", "someone/base", "--adapter", lora, "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert_close(our_logits(None, tmp_path / "out"), expected)
