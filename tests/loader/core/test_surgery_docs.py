"""The examples of the guides to torch files and surgery, against torch and transformers."""

import contextlib
import copy
import shlex

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from transformers import AutoModelForCausalLM

from doc_blocks import doc_blocks, run_doc
from support import TOKENS, assert_close, cli, randomise, reference_logits


def small_model(seed):
    return randomise(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), seed)


def under(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_loading_a_trainers_file(tmp_path, capsys):
    trained, model = small_model(1), small_model(2)
    content = {"state_dict": under("model.", trained), "epoch": 3}
    torch.save({**content, "hyper_parameters": OmegaConf.create({"a": 1})}, tmp_path / "last.ckpt")
    run_doc("guides/torch-files.md", "Loading a trainer's file", tmp_path, model=model)
    assert_same_weights(model, trained)
    assert "hyper_parameters" in capsys.readouterr().out


def test_choosing_among_several_models(tmp_path):
    average, model = small_model(1), small_model(2)
    content = {"generator": small_model(3).state_dict(), "generator_ema": average.state_dict()}
    torch.save(content, tmp_path / "gan.pth")
    run_doc("guides/torch-files.md", "Choosing among several models", tmp_path, model=model)
    assert_same_weights(model, average)


def test_take_a_sub_model(tmp_path):
    trained, vae = small_model(1), small_model(2)
    weights = under("vae.", trained) | under("ref_model.vae.", small_model(3))
    weights |= under("vae.loss.", small_model(4)) | {"vae.ema.num_updates": torch.tensor(9)}
    torch.save({"state_dict": weights}, tmp_path / "last.ckpt")
    run_doc("guides/surgery.md", "Take a sub-model", tmp_path, vae=vae)
    assert_same_weights(vae, trained)


def test_rename_and_join(llama_reference, tmp_path):
    weights = {
        name.replace("model.layers", "blocks").replace("model.norm", "final_norm"): value
        for name, value in llama_reference.state_dict().items()
    }
    rows = weights.pop("model.embed_tokens.weight").split(30)
    weights["tokens.weight"], weights["new_tokens.weight"] = rows
    llama_reference.config.save_pretrained(tmp_path / "run")
    torch.save(weights, tmp_path / "run" / "weights.pt")
    model = run_doc("guides/surgery.md", "Rename and join", tmp_path)["model"]
    assert_close(model(torch.tensor(TOKENS)).cpu(), reference_logits(llama_reference))


@pytest.fixture
def tuned(llama, llama_reference, tmp_path):
    """Beside the folder `base`, a file with only the tensors in which this model differs."""
    llama.rename(tmp_path / "base")
    model = copy.deepcopy(llama_reference)
    model.resize_token_embeddings(45, mean_resizing=False)
    trained = nn.ModuleList([model.model.embed_tokens, model.lm_head, model.model.layers[1].mlp])
    randomise(trained, seed=5)
    addresses = {parameter.data_ptr() for parameter in trained.parameters()}
    saved = {k: v for k, v in under("llm.", model).items() if v.data_ptr() in addresses}
    torch.save({"model": {**saved, "proj.bias": torch.ones(2)}}, tmp_path / "checkpoint_best.pth")
    return model


def test_overlay_a_partial_checkpoint(tuned, tmp_path):
    model = run_doc("guides/surgery.md", "Overlay a partial checkpoint", tmp_path)["model"]
    tokens = [*TOKENS, 44]
    assert_close(model(torch.tensor(tokens)).cpu(), reference_logits(tuned, tokens))
    assert not model.load_report.warnings


def test_resize_the_vocabulary(tuned, llama_reference, tmp_path):
    model = run_doc("guides/surgery.md", "Resize the vocabulary", tmp_path)["model"]
    tokens = [1, 31, 7]
    expected = reference_logits(llama_reference, tokens)[:, :32]
    assert_close(model(torch.tensor(tokens)).cpu(), expected)


def test_convert(tuned, llama_reference, tmp_path):
    torch.save({"state_dict": under("llm.", llama_reference)}, tmp_path / "last.ckpt")
    [(_, commands)] = doc_blocks("guides/surgery.md", "Convert", "sh")
    with contextlib.chdir(tmp_path):
        for command in commands.splitlines():
            assert cli(*shlex.split(command)[1:]).returncode == 0
    load = AutoModelForCausalLM.from_pretrained
    assert_same_weights(load(tmp_path / "converted"), copy.deepcopy(llama_reference).bfloat16())
    assert_same_weights(load(tmp_path / "merged"), tuned)
