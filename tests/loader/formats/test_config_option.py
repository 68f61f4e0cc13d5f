"""`config=` and `--config`: the config and the tokenizer of another folder, for any source."""

import json

import pytest
import torch

import shardload
from server_support import byte_tokenizer
from support import assert_close, cli, edit_json, our_logits, reference_logits, tiny_model


@pytest.fixture
def bare(llama_reference, tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(llama_reference.state_dict(), tmp_path / "run/last.pt")
    return tmp_path / "run/last.pt"


def test_a_folder_or_a_file_gives_the_config(bare, llama, llama_reference):
    with pytest.raises(shardload.CheckpointError, match="--config"):
        our_logits(None, bare)
    expected = reference_logits(llama_reference)
    assert_close(our_logits(None, bare, config=llama), expected)
    renamed = (llama / "config.json").rename(llama / "base.json")
    assert_close(our_logits(None, shardload.open_checkpoint(bare), config=renamed), expected)
    with pytest.raises(shardload.CheckpointError, match=r"has no config\.json"):
        our_logits(None, bare, config=llama)


def test_a_hub_id_gives_the_config_without_its_weights(bare, llama, llama_reference, hub, cache):
    hub.push("some/base", llama)
    assert_close(our_logits(None, bare, config="some/base"), reference_logits(llama_reference))
    assert not list(cache.rglob("*.safetensors"))


def test_it_comes_before_the_sources_config_and_is_read_anew(llama, llama_reference, tmp_path):
    llama_reference.config.save_pretrained(other := tmp_path / "other")
    (llama / "config.json").write_text("{")
    model = shardload.from_pretrained(llama, config=other, device="cpu")
    edit_json(other / "config.json", rms_norm_eps=0.5)
    with pytest.raises(shardload.CheckpointError, match="describes another model"):
        shardload.reload(model, llama, config=other)


@pytest.mark.parametrize("home", ["run", "base"])
def test_the_tokenizer_comes_from_the_config_or_else_from_the_source(home, tmp_path):
    model = tiny_model(vocab_size=300)
    model.save_pretrained(tmp_path / "whole")
    model.config.save_pretrained(tmp_path / "base")
    (tmp_path / "run").mkdir()
    torch.save(model.state_dict(), tmp_path / "run/model.pt")
    (tmp_path / "run/tokenizer.json").write_text("{}")
    for folder in ("whole", home):
        byte_tokenizer().save_pretrained(tmp_path / folder)
    arguments = ["--prompt", "Hello", "--max-tokens", 4, "--device", "cpu"]
    expected = cli("generate", tmp_path / "whole", *arguments)
    found = cli("generate", tmp_path / "run", "--config", tmp_path / "base", *arguments)
    assert (found.returncode, found.stdout) == (0, expected.stdout), found.stderr


def test_every_verb_that_opens_takes_it(bare, llama):
    summary = json.loads(cli("inspect", bare, "--config", llama, "--json").stdout)
    assert summary["model_type"] == "llama"
    for verb in ("plan", "load", "verify"):
        done = cli(verb, bare, "--config", llama)
        assert done.returncode == 0, done.stderr
