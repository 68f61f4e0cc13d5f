"""Configs as labs publish them: other names for a model, and layers that it does not run."""

import pytest
import torch

import shardload
from adapter_support import edit_tensors, logits_of, saved
from shardload import CheckpointError
from shrunk_models import shrunk_model
from support import TOKENS, assert_close, edit_json, our_logits, reference_logits

CODE = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}


def loaded_logits(group, folder):
    return logits_of(shardload.from_pretrained(folder, group=group, device="cpu"))


@pytest.fixture(scope="module")
def deepseek():
    return shrunk_model("deepseek_v3")


@pytest.mark.parametrize(("kind", "code"), [("kimi_k2", CODE), ("kimi_k2", None), ("ours", CODE)])
def test_another_name_for_a_class_loads_as_that_class(ranks, deepseek, tmp_path, kind, code):
    edit_json(saved(deepseek, tmp_path) / "config.json", model_type=kind, auto_map=code)
    (tmp_path / "modeling_deepseek.py").write_text("raise SystemExit")
    for ours in ranks.run(2, loaded_logits, tmp_path):
        assert_close(ours, logits_of(deepseek))


def test_another_name_for_a_llama_runs_on_the_decoder(llama, llama_reference):
    code = {"AutoModelForCausalLM": "modeling_ours.LlamaForCausalLM"}
    edit_json(llama / "config.json", model_type="ours", auto_map=code)
    with pytest.warns(match="transformers' definition of llama"):
        assert_close(our_logits(None, llama, TOKENS), reference_logits(llama_reference))


@pytest.mark.parametrize("kind", ["kimi_k2", "ours"])
@pytest.mark.parametrize(
    "changes",
    [
        {"auto_map": {"AutoModelForCausalLM": "modeling_ours.OursForCausalLM"}},
        {"auto_map": CODE, "architectures": ["LlamaForCausalLM"]},
    ],
)
def test_a_name_whose_class_is_in_doubt_is_refused(deepseek, tmp_path, kind, changes):
    edit_json(saved(deepseek, tmp_path) / "config.json", model_type=kind, **changes)
    with pytest.raises(CheckpointError, match=r"model_type|auto_map"):
        shardload.from_pretrained(tmp_path)


def add_layer(folder, depth, marks=("enorm", "hnorm", "eh_proj", "shared_head.head")):
    def change(tensors):
        last, new = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
        tensors |= {n.replace(last, new): t.clone() for n, t in tensors.items() if last in n}
        tensors |= {f"{new}{mark}.weight": torch.ones(4, 4) for mark in marks}

    edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
def test_the_stated_layers_for_prediction_are_skipped(ranks, tmp_path, kind):
    model = shrunk_model(kind)
    depth = model.config.num_hidden_layers
    edit_json(saved(model, tmp_path) / "config.json", num_nextn_predict_layers=1)
    add_layer(tmp_path, depth)
    for ours in ranks.run(2, loaded_logits, tmp_path):
        assert_close(ours, logits_of(model))
    add_layer(tmp_path, depth + 1)
    with pytest.raises(CheckpointError, match=rf"layers\.{depth + 1}\."):
        shardload.from_pretrained(tmp_path)


def test_an_ordinary_layer_is_not_taken_for_one(llama):
    edit_json(llama / "config.json", num_nextn_predict_layers=1)
    add_layer(llama, 2, marks=())
    with pytest.raises(CheckpointError, match="num_hidden_layers"):
        shardload.from_pretrained(llama)
    add_layer(llama, 2)
    notes = shardload.from_pretrained(llama, device="cpu").load_report.notes
    assert ("skipped", "model.layers.2.eh_proj.weight") in [note[:2] for note in notes]
