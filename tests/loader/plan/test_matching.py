"""Names, shapes and ties: a checkpoint fits its model exactly, or nothing is written."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardload
from shardload import CheckpointError, ParallelGroup
from shardload.loader.plan.regions import plannable, write
from support import assert_close, edit_json, our_logits, reference_logits, tiny_model

LAYER = "model.layers.1"
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def rewrite(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def without(*names):
    return lambda tensors: {k: v for k, v in tensors.items() if k not in names}


def adding(name, make):
    return lambda tensors: tensors | {name: make(tensors.get(name))}


def fuse(tensors):
    for name in [name for name in tensors if ".q_proj." in name or ".gate_proj." in name]:
        first, *_ = parts = "qkv" if ".q_proj." in name else ["gate", "up"]
        joined = torch.cat([tensors.pop(name.replace(f".{first}_", f".{p}_")) for p in parts])
        tensors[name.replace(f".{first}_", ".qkv_" if first == "q" else ".gate_up_")] = joined
    return tensors


def test_tensors_that_are_fused_on_disk(ranks, llama, llama_reference):
    rewrite(llama, fuse)
    for logits in ranks.run(2, our_logits, llama):
        assert_close(logits, reference_logits(llama_reference))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_a_wrapper_prefix_is_stripped_and_reported(llama, llama_reference, rename):
    rewrite(llama, lambda tensors: {rename(name): value for name, value in tensors.items()})
    assert_close(our_logits(None, llama), reference_logits(llama_reference))
    report = shardload.from_pretrained(llama).load_report
    assert rename(f"{LAYER}.mlp.up_proj.weight") in report.renamed


def test_a_prefix_that_could_be_stripped_in_two_ways_is_refused(tmp_path):
    model = nn.ModuleDict({"b": nn.Linear(2, 2, bias=False)})
    model.weight = nn.Parameter(torch.zeros(2, 2))
    save_file({"a.b.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="give one as prefix"):
        shardload.load_model(model, tmp_path, allow_missing="*")


def test_saved_buffers_are_skipped_and_casts_reported(llama):
    name = f"{LAYER}.self_attn.rotary_emb.inv_freq"
    rewrite(llama, adding(name, lambda _: torch.ones(4)))
    report = shardload.from_pretrained(llama, dtype="bf16").load_report
    assert list(report.skipped) == [name]
    assert report.cast[HEAD] == "float32 to bfloat16"
    assert report.bytes_read == 2 * report.bytes_held


K_PROJ, DOWN = f"{LAYER}.self_attn.k_proj.weight", f"{LAYER}.mlp.down_proj.weight"
REFUSALS = {
    "down_proj missing": (without(DOWN), f"{DOWN}' is missing"),
    "k_proj alone missing": (without(K_PROJ), f"{K_PROJ}' is missing"),
    "untied head missing": (without(HEAD), f"{HEAD}' is missing"),
    "misspelt": (adding(DOWN.replace("down", "dwon"), lambda _: torch.ones(1)), f"nearest.*{DOWN}"),
    "part of a dotted part": (
        adding(K_PROJ.replace("k_proj", "xk_proj"), lambda _: torch.ones(24, 27)),
        "xk_proj.weight' has no place",
    ),
    "more KV heads": (adding(K_PROJ, lambda k: k.repeat(3, 1)), r"\[72, 27\].*\[24, 27\]"),
    "wider rows": (adding(DOWN, lambda w: w.repeat(1, 2)), r"\[27, 82\].*\[27, 41\]"),
    "larger vocabulary": (adding(TABLE, lambda w: w.repeat(2, 1)), r"\[74, 27\]"),
    "bias on disk only": (
        adding(K_PROJ.replace("weight", "bias"), lambda _: torch.ones(24)),
        "k_proj.bias' has no place",
    ),
    "norm of one element": (adding("model.norm.weight", lambda w: w[:1]), r"\[1\].*\[27\]"),
    "int8": (adding(DOWN, lambda w: w.to(torch.int8)), "int8.*scale"),
    "fp8": (adding(DOWN, lambda w: w.to(torch.float8_e4m3fn)), "float8_e4m3fn.*scale"),
    "fused and separate": (
        adding(K_PROJ.replace("k_proj", "qkv_proj"), lambda _: torch.ones(120, 27)),
        "both stored",
    ),
    "one name twice": (adding(f"_orig_mod.{HEAD}", lambda _: torch.ones(37, 27)), "are both"),
}


@pytest.mark.parametrize("case", REFUSALS)
@pytest.mark.parametrize("size", [1, 2])
def test_a_misfit_is_refused_and_changes_nothing(llama, case, size):
    change, message = REFUSALS[case]
    model = shardload.from_pretrained(llama, group=ParallelGroup(0, size))
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    rewrite(llama, change)
    with pytest.raises(CheckpointError, match=message):
        shardload.load_model(model, llama)
    assert all(parameter.isnan().all() for parameter in model.parameters())


def test_all_problems_are_listed_at_once_and_briefly(llama):
    extra = {f"model.layers.{n}.router\x1b[2J.weight": torch.ones(1) for n in range(500)}
    rewrite(llama, lambda tensors: without(DOWN)(tensors) | extra | {HEAD: torch.ones(2)})
    with pytest.raises(CheckpointError) as caught:
        shardload.from_pretrained(llama)
    message = str(caught.value)
    assert len(caught.value.problems) == 502 and len(message) < 2000
    assert all(part in message for part in (DOWN, HEAD, "499 more")) and "\x1b" not in message


def test_a_missing_part_may_be_allowed_by_name(llama):
    model = shardload.from_pretrained(llama)
    fused = model.model.layers[1].self_attn.qkv_proj.weight
    expected = fused.clone()
    fused.fill_(7), expected[72:96].fill_(7)
    rewrite(llama, without(K_PROJ))
    assert K_PROJ in shardload.load_model(model, llama, allow_missing=[K_PROJ]).skipped
    assert torch.equal(fused, expected)


def test_a_value_too_large_for_float16_fails(llama):
    rewrite(llama, adding(DOWN, lambda w: torch.full_like(w, 1e5).bfloat16()))
    with pytest.raises(CheckpointError, match=f"{DOWN}.*bfloat16"):
        shardload.from_pretrained(llama, dtype=torch.float16)


@pytest.mark.parametrize(
    ("spans", "message"), [([(0, 3)], "1 elements.*unwritten"), ([(0, 2), (1, 2)], "overlap")]
)
def test_a_loader_that_leaves_a_hole_or_writes_twice_is_caught(tmp_path, spans, message):
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4))

        @plannable
        def weight_loader(self, param, loaded_weight):
            for span in spans:
                write(param.narrow(0, *span), loaded_weight.narrow(0, *span))

    save_file({"weight": torch.ones(4)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        shardload.load_model(Careless(), tmp_path)


def tie_and_logits(group, folder):
    model = shardload.from_pretrained(folder, group=group, device="cpu")
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    return tied, list(model.load_report.warnings), our_logits(group, folder)


@pytest.mark.parametrize("stored", [[TABLE], [HEAD], [TABLE, HEAD]])
def test_tied_twins_share_storage(ranks, tmp_path, stored):
    reference = tiny_model(tie_word_embeddings=True)
    reference.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda t: without(TABLE)(t) | {name: t[TABLE].clone() for name in stored})
    for tied, warnings, logits in ranks.run(2, tie_and_logits, tmp_path):
        assert tied and not warnings
        assert_close(logits, reference_logits(reference))


def test_twins_that_differ_in_one_rank_are_kept_apart_on_all(ranks, tmp_path):
    reference = tiny_model()
    with torch.no_grad():
        reference.lm_head.weight.copy_(reference.model.embed_tokens.weight)[-1, -1] += 1
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    for tied, warnings, logits in ranks.run(3, tie_and_logits, tmp_path):
        assert not tied and warnings == [HEAD]
        assert_close(logits, reference_logits(reference))
    with pytest.warns(UserWarning, match="both are kept"):
        shardload.from_pretrained(tmp_path, group=ParallelGroup(0, 3))
