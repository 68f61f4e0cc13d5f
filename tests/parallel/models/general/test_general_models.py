"""Models of transformers on real ranks. `make test-models` does the same for all architectures."""

import json
import pickle
import random

import pytest
import torch
from torch import nn

import shardload
from doc_blocks import run_doc
from shardload import CheckpointError, ParallelGroup
from shardload.loader.core.errors import UsageError
from shardload.parallel.models.general import releases
from shrunk_comparison import compare_on_rank, save_with_reference
from shrunk_models import PROMPT, shrunk_model
from support import assert_close, cli, edit_json, randomise, reference_logits

# Each stands for a way of being built.
DOZEN = {
    "gemma3": "an image, a scaled embedding that is tied to the head",
    "gemma3n_text": "shared keys and values, and an MLP that takes a mean over its width",
    "phi3": "fused projections",
    "gpt_oss": "interleaved and transposed experts with biases",
    "granite_swa": "a sink for each head",
    "deepseek_v3": "latent attention, shared experts",
    "qwen3_next": "linear attention, a gate in the query",
    "llama4_text": "experts that run their own code",
    "nemotron_h": "experts without a gate, Mamba 2",
    "cohere": "a norm for each head, which its plan overlooks",
    "gpt2": "Conv1D, and no plan",
    "mamba": "code that takes a weight out of its layer",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of a model type, with the model in `model` and its reference beside it."""
    root = tmp_path_factory.mktemp("shrunk")

    def save(model_type):
        if not (root / model_type).exists():
            save_with_reference(shrunk_model(model_type), root / model_type)
        return root / model_type

    return save


@pytest.mark.parametrize("model_type", DOZEN)
def test_logits_and_tokens_equal_transformers_on_three_ranks(ranks, saved, model_type):
    for report in ranks.run(3, compare_on_rank, saved(model_type)):
        assert sum(report.bytes_by_split.values()) == report.bytes_held
        most = 0.7 if model_type == "gemma3" else 0.2  # Its patch convolution is not tiny.
        assert report.bytes_by_split["whole"] < most * report.bytes_held


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_whole_experts_on_each_rank(ranks, saved, model_type):
    ranks.run(3, compare_on_rank, saved(model_type), expert_parallel=True)
    model = on_rank(saved(model_type), 2, 3, expert_parallel=True)
    assert len(model.model.layers[1].mlp.experts.down_proj) == 2  # 3 + 3 + 2
    with pytest.raises(UsageError, match="use 8 or fewer"):
        on_rank(saved(model_type), 0, 9, expert_parallel=True)


def on_rank(folder, rank, size, **options):
    group = ParallelGroup(rank, size)
    return shardload.from_pretrained(folder / "model", group=group, device="cpu", **options)


def kinds(block):
    return {type(layer).__name__ for layer in block.children() if isinstance(layer, nn.Linear)}


def test_heads_are_split_whole_and_gathered_when_there_are_too_few(saved):
    attention = on_rank(saved("granite_swa"), 2, 3).model.layers[0].self_attn
    assert kinds(attention) == {"ColumnLinear", "RowLinear"}
    shapes = [len(p) for p in (attention.q_proj.weight, attention.k_proj.weight, attention.sinks)]
    assert shapes == [32, 16, 2]  # The ranks have 1, 1 and 2 heads.
    layer = on_rank(saved("granite_swa"), 0, 5).model.layers[0]
    assert kinds(layer.self_attn) == {"GatheredLinear"} and "RowLinear" in kinds(layer.mlp)


def test_an_unknown_style_gathers_its_block(saved, monkeypatch):
    from transformers import CONFIG_MAPPING

    plan = CONFIG_MAPPING["granite_swa"].base_model_tp_plan
    monkeypatch.setitem(plan, "layers.*.self_attn.k_proj", "diagonal")
    layer = on_rank(saved("granite_swa"), 0, 2).model.layers[0]
    assert kinds(layer.self_attn) == {"GatheredLinear"} and "RowLinear" in kinds(layer.mlp)


def as_model_code(code, **names):
    return eval(code, {"__name__": "transformers.models.toy", "torch": torch, **names})


def direct_uses(group, folder):
    model = shardload.from_pretrained(folder / "model", group=group, device="cpu")
    names = {"head": model.lm_head, "mlp": model.model.layers[0].mlp, "x": torch.ones(2, 64)}
    for code in ("mlp.up_proj.weight.sum()", "head.weight.data.zero_()", "head.weight.data_ptr()"):
        with pytest.raises(UsageError, match="run this model on one rank"):
            as_model_code(code, **names)
    uses = "head.weight[200], head.weight.mean(0), x @ head.weight.T, mlp.up_proj.weight.shape"
    return as_model_code(uses, **names)


def test_model_code_that_takes_a_weight_gets_it_whole_or_fails(ranks, saved):
    head = shrunk_model("granite_swa").lm_head.weight.data
    for row, mean, product, shape in ranks.run(3, direct_uses, saved("granite_swa")):
        assert torch.equal(row, head[200]) and shape == (80, 64)
        assert_close(mean, head.mean(0))
        assert_close(product, torch.ones(2, 64) @ head.T)


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("deepseek_v3", "bfloat16"), ("gpt_oss", "float16")]
)
def test_what_transformers_keeps_in_float32_stays_so(saved, model_type, dtype):
    from transformers import AutoModelForCausalLM

    ours = on_rank(saved(model_type), 0, 1, dtype=dtype)
    theirs = AutoModelForCausalLM.from_pretrained(saved(model_type) / "model", dtype=dtype)
    expected = dict(theirs.named_buffers()) | theirs.state_dict()
    assert torch.float32 in {tensor.dtype for tensor in theirs.state_dict().values()}
    torch.testing.assert_close(dict(ours.named_buffers()) | ours.state_dict(), expected)


def with_settings(folder, nested=None, **changes):
    checkpoint = shardload.open_checkpoint(folder / "model")
    config = dict(checkpoint.config)
    if nested:
        changes = {nested: config[nested] | changes}
    return checkpoint.with_config(config | changes)


@pytest.mark.parametrize("nested", [None, "text_config", "vision_config"])
def test_a_config_chooses_no_code(saved, nested):
    keys = ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"]
    changes = dict.fromkeys([*keys, "experts_implementation", "to_dict"], "no-such-kernel")
    changes |= {"auto_map": {"AutoModel": "modeling.Mine"}, "__dict__": {}, "return_dict": False}
    changes |= {"base_model_tp_plan": {"layers.*.mlp.down_proj": "colwise"}}
    model = shardload.from_pretrained(with_settings(saved("gemma3"), nested, **changes))
    for config in (model.config, model.config.text_config, model.config.vision_config):
        assert config._attn_implementation == "sdpa" and not hasattr(config, "auto_map")
    assert "RowLinear" in kinds(model.model.language_model.layers[0].mlp)
    assert_close(reference_logits(model, PROMPT), reference_logits(shrunk_model("gemma3"), PROMPT))


@pytest.mark.parametrize(
    ("model_type", "nested", "changes", "named"),
    [
        ("gemma3", "vision_config", {"backbone": "elsewhere"}, "may not name another model"),
        ("gemma3", "vision_config", {"architecture": "local-dir:x"}, "may not name another model"),
        ("gemma3", "text_config", {"num_hidden_layers": 10**9}, "at most 1024 layers"),
        ("gptj", None, {"n_positions": 2**25, "rotary_dim": 64}, "bytes of buffers"),
        ("gemma3", "text_config", {"hidden_size": "wide"}, "hidden_size"),
        ("gemma3", "text_config", {"intermediate_size": 81}, r"needs \[81, 64\]"),
        ("gpt2", None, {"architectures": ["GPT2ForTokenClassification"]}, "only GPT2LMHeadModel"),
        ("gpt2", None, {"architectures": ["OpenAIGPTLMHeadModel"]}, "'architectures' is"),
        ("gpt2", None, {"auto_map": {"AutoModelForCausalLM": "own.Mine"}}, "'auto_map' is"),
        ("gpt2", None, {"configuration_files": ["config.4.json"]}, "configuration_files"),
        ("gpt2", None, {"model_type": "gpt9"}, "upgrade transformers"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(saved, model_type, nested, changes, named):
    with pytest.raises(CheckpointError, match=named):
        shardload.from_pretrained(with_settings(saved(model_type), nested, **changes))


def test_an_architecture_that_an_old_transformers_gets_wrong_is_refused(saved, monkeypatch):
    folder = saved("roformer") / "model"
    monkeypatch.setattr(releases.transformers, "__version__", "5.18.1")
    with pytest.raises(CheckpointError, match=r"since 5.18.1; upgrade it to 5.19 or newer"):
        shardload.from_pretrained(folder, device="cpu")
    monkeypatch.setattr(releases.transformers, "__version__", "5.19.0.dev0")
    shardload.from_pretrained(folder, device="cpu")


def test_a_mutated_config_loads_or_is_refused(saved):
    chance, outcomes = random.Random(0), set()
    values = [None, 0, -1, 3, 2.5, 2**40, "x", [], [None], {}, {"__float__": "NaN"}, True]
    keys = sorted(shardload.open_checkpoint(saved("deepseek_v3") / "model").config)
    for _ in range(60):
        changes = {chance.choice(keys): chance.choice(values)}
        checkpoint = with_settings(saved("deepseek_v3"), **changes)
        try:
            shardload.from_pretrained(checkpoint, group=ParallelGroup(1, 3), device="cpu")
        except CheckpointError:
            outcomes.add("refused")
        else:
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


def test_an_own_copy_of_the_models_code_is_warned_about(saved):
    code = {"AutoModelForCausalLM": "owner/name--modeling_gpt2.GPT2LMHeadModel"}
    checkpoint = with_settings(saved("gpt2"), auto_map=code, architectures=["FormerName"])
    with pytest.warns(match="transformers' definition of gpt2"):
        shardload.from_pretrained(checkpoint)


def test_codegen2_is_not_run_as_codegen(saved):
    code = {"AutoModelForCausalLM": "modeling_codegen.CodeGenForCausalLM"}
    with pytest.raises(CheckpointError, match=r"'auto_map' is .* names another model"):
        shardload.from_pretrained(with_settings(saved("codegen"), auto_map=code))


def test_codegens_fused_projection_is_not_cut_by_head(ranks, tmp_path):
    from transformers import CodeGenConfig, CodeGenForCausalLM

    config = CodeGenConfig(vocab_size=256, n_embd=48, n_head=6, n_layer=1, rotary_dim=4)
    (reference := randomise(CodeGenForCausalLM(config)).eval()).save_pretrained(tmp_path)
    for size in (3, 4):
        for logits in ranks.run(size, logits_of, tmp_path):
            assert_close(logits, reference_logits(reference, PROMPT))


def test_a_model_can_be_pickled(saved):
    model = on_rank(saved("deepseek_v3"), 0, 1)
    copied = pickle.loads(pickle.dumps(model.model.layers[1].mlp))
    assert_close(copied(torch.ones(1, 2, 64)), model.model.layers[1].mlp(torch.ones(1, 2, 64)))


def test_whole_numbers_may_be_written_as_floats(saved):
    checkpoint = with_settings(saved("gemma3"), "text_config", hidden_size=64.0)
    assert shardload.from_pretrained(checkpoint).config.text_config.hidden_size == 64


def test_plan_says_how_much_is_split_and_agrees_with_the_load(saved):
    folder = saved("phi3")
    plan = json.loads(cli("plan", folder / "model", "--tp", 2, "--json").stdout)
    gathered = 2 * (128 * 64 + 64 * 64 + 160 * 64 + 64 * 80) * 4 // 2
    expected = {"split": 2 * 256 * 64 * 4 // 2, "gathered": gathered, "whole": 5 * 64 * 4}
    assert plan["ranks"][1]["bytes_by_split"] == expected
    assert on_rank(folder, 1, 2).load_report.bytes_by_split == expected
    assert " gathered, " in cli("plan", folder / "model", "--tp", 2).stdout


def reloaded_logits(group, first, second):
    model = shardload.from_pretrained(first, group=group, device="cpu")
    shardload.reload(model, second)
    return reference_logits(model, PROMPT)


@pytest.mark.parametrize("model_type", ["granite_swa", "deepseek_v3"])
def test_a_reload_and_an_adapter_reach_the_split_layers(ranks, saved, tmp_path, model_type):
    from peft import LoraConfig, get_peft_model

    trained = shrunk_model(model_type, seed=1)
    trained.save_pretrained(tmp_path / "trained")
    expected = reference_logits(trained, PROMPT)
    for logits in ranks.run(3, reloaded_logits, saved(model_type) / "model", tmp_path / "trained"):
        assert_close(logits, expected)
    tuned = get_peft_model(trained, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    for logits in ranks.run(3, logits_of, tmp_path / "trained", adapters=[tmp_path / "lora"]):
        assert_close(logits, reference_logits(tuned, PROMPT))


def logits_of(group, source, **options):
    model = shardload.from_pretrained(source, group=group, device="cpu", **options)
    return reference_logits(model, PROMPT)


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, {"is_causal": False}])
def test_what_our_decoder_lacks_runs_on_transformers_code(llama, changes):
    from transformers import AutoModelForCausalLM

    edit_json(llama / "config.json", **changes)
    tokens = torch.tensor([[1, 5, 17, 3]])
    with pytest.warns(match=f"'{next(iter(changes))}'.*transformers' model code"):
        model = shardload.from_pretrained(llama, device="cpu")
    assert_close(model(tokens).logits, AutoModelForCausalLM.from_pretrained(llama)(tokens).logits)
    edit_json(llama / "config.json", alibi=True)  # transformers would ignore this one.
    with pytest.raises(CheckpointError, match="alibi"):
        shardload.from_pretrained(llama)


def run_images_example(group, folder):
    names = run_doc("guides/models.md", "Images", folder)
    return dict(names["inputs"]), names["logits"], names["tokens"]


def test_a_processors_image_reaches_the_model_as_the_guide_shows(ranks, tmp_path):
    from PIL import Image
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor, TokenizersBackend

    reference = shrunk_model("gemma3")
    config, marks = reference.config, ("<start_of_image>", "<end_of_image>", "<image>")
    ids = config.boi_token_index, config.eoi_token_index, config.image_token_index
    words = {f"w{n}": n for n in range(256) if n not in ids} | dict(zip(marks, ids, strict=True))
    backend = Tokenizer(models.WordLevel(words, unk_token="w9"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(zip(("boi_token", "eoi_token", "image_token"), marks, strict=True))
    tokenizer = TokenizersBackend(tokenizer_object=backend, extra_special_tokens=special)
    side = config.vision_config.image_size
    images = Gemma3ImageProcessorPil(size={"height": side, "width": side})
    Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(tmp_path / "gemma3")
    reference.save_pretrained(tmp_path / "gemma3")
    Image.radial_gradient("L").convert("RGB").save(tmp_path / "cat.png")

    for inputs, logits, tokens in ranks.run(4, run_images_example, tmp_path):
        assert_close(logits, reference(**inputs).logits)
        assert torch.equal(tokens, reference.generate(**inputs, max_new_tokens=8, do_sample=False))
    blank = reference(**inputs | {"pixel_values": 0 * inputs["pixel_values"]}).logits
    assert not torch.allclose(logits, blank, atol=0.01)


def generated(group, name, prompt):
    model = shardload.from_pretrained(name, group=group, device="cpu", dtype="float32")
    return shardload.generate(model, prompt, max_tokens=8).token_ids


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_released_weights_generate_transformers_tokens_on_two_ranks(ranks, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(name).encode("The three primary colours are")
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert ranks.run(2, generated, name, prompt) == [expected[0, len(prompt) :].tolist()] * 2
