"""T5, the recipes of docs/guides/t5.md and the swap mechanism, against transformers."""

import argparse
import copy
import gc
import json
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import shardload
from doc_blocks import run_doc
from rank_pool import WORLD
from shardload import CheckpointError, ParallelGroup
from shardload.parallel.models import swap
from support import TOKENS, assert_close, cli, edit_json, randomise, reference_logits, tiny_model

PROMPTS = torch.tensor([TOKENS * 2, TOKENS[::-1] * 2])
INPUTS = {
    "input_ids": PROMPTS,
    "attention_mask": (torch.arange(24) < torch.tensor([[24], [15]])).long(),
    "decoder_input_ids": PROMPTS[:, 3:14],
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def t5_config(**settings):
    from transformers import T5Config

    # Nothing here divides evenly by 2, 3 or 4 ranks.
    sizes = {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 23, "num_heads": 7}
    depth = {"num_layers": 2, "num_decoder_layers": 3, "relative_attention_max_distance": 20}
    return T5Config(**sizes | depth | settings, decoder_start_token_id=2, eos_token_id=None)


def tiny_t5(seed=0, **settings):
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration(t5_config(**settings))
    if settings.get("tie_word_embeddings") is False:  # transformers 5 ties it regardless.
        model.lm_head.weight = nn.Parameter(model.shared.weight.clone())
    return randomise(model, seed)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    result = {}
    for name, settings in {"t5": {}, "flan": FLAN}.items():
        result[name] = tiny_t5(**settings), tmp_path_factory.mktemp(name)
        result[name][0].save_pretrained(result[name][1])
    return result


def logits(model, inputs=INPUTS):
    with torch.no_grad():
        return model(**{key: value.to(model.device) for key, value in inputs.items()}).logits.cpu()


def logits_and_tokens(group, source, inputs=INPUTS):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = shardload.from_pretrained(source, group=group, device="cpu")
    tokens = shardload.generate(model, inputs["input_ids"][0], max_tokens=8).token_ids
    model.tie_weights()
    return logits(model, inputs), tokens, model.lm_head.weight is model.shared.weight


def greedy_tokens(reference, inputs=INPUTS):
    tokens = reference.generate(inputs["input_ids"][:1], max_new_tokens=8, use_cache=False)
    return tokens[0, 1:].tolist()


# The command line's test has Flan on one rank, and the recipes have it on four.
@pytest.mark.parametrize(("name", "size"), [("t5", 1), ("t5", 4), ("flan", 2), ("flan", 3)])
def test_logits_and_tokens_equal_transformers(ranks, saved, name, size):
    reference, folder = saved[name]
    for ours, tokens, tied in ranks.run(size, logits_and_tokens, folder):
        assert_close(ours, logits(reference))
        assert (tokens, tied) == (greedy_tokens(reference), name == "t5")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models_equal_transformers(ranks, name):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    reference = T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.encode("translate English to German: The house is wonderful.")
    inputs = {"input_ids": torch.tensor([prompt])}
    expected = greedy_tokens(reference, inputs)
    inputs["decoder_input_ids"] = torch.tensor([[0, *expected]])
    wanted = logits(reference, inputs)
    for size in (1, 2, 4):
        for ours, tokens, tied in ranks.run(size, logits_and_tokens, name, inputs):
            assert_close(ours, wanted)
            assert (tokens, tied) == (expected, "flan" not in name)
    if "flan" in name:
        text = tokenizer.decode(expected, skip_special_tokens=True)
        assert run_doc("guides/t5.md", "Generating")["text"] == text


def test_the_command_line_gives_the_logprobs_of_transformers(saved):
    reference, folder = saved["flan"]
    result = cli("generate", folder, "--token-ids", "3,1,4", "--max-tokens", 6, "--json")
    answer = json.loads(result.stdout)
    decoded = torch.tensor([[2, *answer["token_ids"][:-1]]])
    expected = logits(
        reference, {"input_ids": torch.tensor([[3, 1, 4]]), "decoder_input_ids": decoded}
    )
    assert_close(torch.tensor(answer["logprobs"]), expected[0].log_softmax(-1).max(-1).values)


def encoded(group, source):
    model = shardload.from_pretrained(source, group=group, device="cpu")
    return model(PROMPTS).last_hidden_state


def test_an_encoder_alone(ranks, tmp_path):
    from transformers import T5EncoderModel

    reference = randomise(T5EncoderModel(t5_config(**FLAN)))
    reference.save_pretrained(tmp_path)
    for hidden in ranks.run(3, encoded, tmp_path):
        assert_close(hidden, reference(PROMPTS).last_hidden_state)


def test_float16_keeps_the_types_of_transformers(saved):
    reference, folder = saved["flan"]
    halved = type(reference).from_pretrained(folder, dtype=torch.float16)
    model = shardload.from_pretrained(folder, device="cpu", dtype="float16")
    torch.testing.assert_close(model.state_dict(), halved.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(logits(model), logits(halved))


def test_a_flan_config_of_transformers_4_needs_its_head(saved):
    reference, folder = saved["flan"]
    checkpoint = shardload.open_checkpoint(folder)
    config = {key: value for key, value in checkpoint.config.items() if "scale_" not in key}
    checkpoint = checkpoint.with_config(config | FLAN | {"pad_token_id": 0.0, "d_kv": 4.0})
    assert_close(logits(shardload.from_pretrained(checkpoint)), logits(reference))
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' is missing"):
        shardload.from_pretrained(checkpoint.ignore("lm_head"))


def test_the_files_decide_where_the_config_says_tied(saved):
    flan = shardload.open_checkpoint(saved["flan"][1])
    model = shardload.from_pretrained(flan.ignore("lm_head"))
    assert model.lm_head.weight is model.shared.weight
    with pytest.warns(UserWarning, match="both are kept"):
        model = shardload.from_pretrained(
            flan.with_config({**flan.config, "scale_decoder_outputs": True})
        )
    assert_close(logits(model), logits(saved["flan"][0]) * 16**-0.5)


def test_input_tables_that_differ_are_refused(saved):
    checkpoint = shardload.open_checkpoint(saved["flan"][1])
    checkpoint = checkpoint.join("decoder.embed_tokens.weight", [checkpoint["lm_head.weight"]])
    with pytest.raises(CheckpointError, match=r"embed_tokens.* differ"):
        shardload.from_pretrained(checkpoint)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_heads": 0, "d_ff": "wide"}, "(?s)d_ff.*num_heads"),
        ({"num_heads": 4, "d_kv": 7}, "relative_attention_bias"),
        ({"num_decoder_layers": 10**8}, "num_decoder_layers"),
        ({"d_model": 2**30, "vocab_size": 2**30}, "past the limit"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ({"dense_act_fn": "unheard"}, "unheard"),
        ({"feed_forward_proj": 3}, "feed_forward_proj"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"per_layer_config": {"0": {"d_ff": 3}}}, "per_layer_config"),
        ({"vocab_size": 2}, "decoder_start_token_id"),
    ],
)
def test_bad_settings_are_refused(saved, changes, named):
    checkpoint = shardload.open_checkpoint(saved["t5"][1])
    with pytest.raises(CheckpointError, match=named):
        shardload.from_pretrained(checkpoint.with_config({**checkpoint.config, **changes}))


def test_more_ranks_than_heads_are_refused(saved):
    with pytest.raises(CheckpointError, match="use 7 or fewer"):
        shardload.from_pretrained(saved["t5"][1], group=ParallelGroup(0, 8))


def test_a_config_chooses_no_code(saved, tmp_path):
    from transformers import AttentionInterface

    def kernel(*args, **kwargs):
        raise AssertionError("the config chose the attention code")

    reference, _ = saved["t5"]
    reference.save_pretrained(tmp_path)
    (tmp_path / "remote.py").write_text("raise AssertionError('remote code ran')")
    keys = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal")
    remote = {"AutoConfig": "remote.Config", "AutoModelForSeq2SeqLM": "remote.Model"}
    edit_json(tmp_path / "config.json", auto_map=remote, **dict.fromkeys(keys, "planted"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(AttentionInterface._global_mapping, "planted", kernel)
        assert_close(logits(shardload.from_pretrained(tmp_path)), logits(reference))


def test_a_dropped_model_frees_its_weights(saved):
    weight = weakref.ref(shardload.from_pretrained(saved["t5"][1]).shared.weight)
    gc.collect()
    assert weight() is None


def prefixed(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


def recipe_for_3d_llm(group, folder):
    with warnings.catch_warnings(action="ignore"):
        model = run_doc("guides/t5.md", "3D-LLM", folder)["model"]
    inputs = {**INPUTS, "input_ids": PROMPTS + 18}  # With some of the new tokens.
    return logits(model, inputs)


@pytest.mark.parametrize("frozen", [False, True])
def test_3d_llm_recipe(ranks, tmp_path, frozen):
    base = tiny_t5(**FLAN)
    base.save_pretrained(tmp_path / "google/flan-t5-xl")
    tuned = tiny_t5(seed=1, vocab_size=51, dense_act_fn="gelu", **FLAN)
    tables = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    everything = [*tables, "shared.weight", "lm_head.weight"]
    tuned.load_state_dict(
        {name: value for name, value in base.state_dict().items() if name not in everything},
        strict=False,
    )
    if frozen:
        tuned.lm_head.weight.data = torch.cat(
            (base.lm_head.weight, base.lm_head.weight.mean(0).expand(14, 16))
        )
    weights = {f"t5_model.{n}": tuned.state_dict()[n] for n in (tables if frozen else everything)}
    weights |= prefixed("t5_proj.", nn.Linear(3, 16)) | {"query_tokens": torch.ones(1, 2, 3)}
    extras = {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "config": {}, "epoch": 1}
    torch.save({"model": weights, **extras}, tmp_path / "3dllm.pth")

    expected = logits(tuned, {**INPUTS, "input_ids": PROMPTS + 18})
    for ours in ranks.run(WORLD, recipe_for_3d_llm, tmp_path):
        assert_close(ours, expected)


def motion_gpt(seed, language_model):
    vae = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Conv1d(4, 3, 1))
    vae.register_buffer("codebook", torch.full((5, 4), float(seed)))
    lm = nn.ModuleDict({"language_model": language_model})
    return nn.ModuleDict({"lm": lm, "vae": randomise(vae, seed)})


def recipe_for_motion_gpt(group, folder):
    from transformers import T5ForConditionalGeneration

    reference = motion_gpt(7, T5ForConditionalGeneration(t5_config(vocab_size=45, **FLAN)))
    vae = copy.deepcopy(reference.vae)
    with warnings.catch_warnings(action="ignore"):
        model = run_doc("guides/t5.md", "MotionGPT", folder, vae=vae, reference=reference)["model"]
    assert not reference.training and not any(p.requires_grad for p in reference.parameters())
    return logits(model), vae.cpu().state_dict(), reference.cpu().state_dict()


def test_motion_gpt_recipe(ranks, tmp_path):
    from omegaconf import OmegaConf  # Every rank imports this module.

    t5_config(**FLAN).save_pretrained(tmp_path / "google/flan-t5-base")
    edit_json(tmp_path / "google/flan-t5-base/config.json", tie_word_embeddings=False)
    policy, older = (motion_gpt(seed, tiny_t5(seed, vocab_size=45, **FLAN)) for seed in (1, 2))
    weights = policy.state_dict() | prefixed("ref_model.", older)
    for prefix in ("three_points_proj.", "metrics.", "_losses."):
        weights |= prefixed(prefix, nn.Linear(2, 2))
    lightning = {
        "state_dict": weights,
        "pytorch-lightning_version": "2.0.0",
        "hyper_parameters": {"cfg": OmegaConf.create({"a": [1]}), "args": argparse.Namespace(b=2)},
        "datamodule_hyper_parameters": {"mean": numpy.zeros(3)},
    }
    torch.save(lightning, tmp_path / "motiongpt_s3_h3d.tar")

    for ours, vae, reference in ranks.run(WORLD, recipe_for_motion_gpt, tmp_path):
        assert_close(ours, logits(policy.lm.language_model))
        torch.testing.assert_close(vae, policy.vae.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(reference, policy.state_dict(), atol=0, rtol=0)


def table_for_gemma(group, folder):
    model = run_doc("guides/models.md", "Adding a swap table", folder)["model"]
    return reference_logits(model), model.model.layers[0].self_attn.q_proj.weight.shape[0]


def test_the_documented_swap_table(ranks, tmp_path):
    reference = tiny_model("gemma")
    reference.save_pretrained(tmp_path / "gemma")
    results = ranks.run(WORLD, table_for_gemma, tmp_path)
    assert [rows for _, rows in results] == [16, 8, 24, 24]
    for ours, _ in results:
        assert_close(ours, reference_logits(reference))


def test_a_layer_with_a_forward_of_its_own_is_not_swapped():
    class Scaled(nn.Embedding):
        def forward(self, tokens):
            return 2 * super().forward(tokens)

    model = swap.build_on_meta(lambda: nn.Sequential(Scaled(4, 2)), torch.float32, "test")
    with pytest.raises(TypeError, match="Scaled"):
        swap.swap_layers(model, {"0": swap.embedding()}, ParallelGroup())
