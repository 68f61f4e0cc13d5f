"""A source that is one module and one entry, and has no path on this machine."""

import json
import subprocess
import sys
from pathlib import Path

import memory_source
import pytest
import torch
from safetensors.torch import load_file

import shardload
from adapter_support import logits_of, saved, train
from server_support import TextModel
from shardload.loader.storage.sources import SOURCES
from support import TOKENS, assert_close, cli, our_logits, reference_logits, tiny_model


@pytest.fixture
def upload(monkeypatch):
    monkeypatch.setitem(SOURCES, "memory_source", r"memory://.+")
    monkeypatch.setattr(memory_source, "STORE", {})

    def upload(folder, url="memory://model"):
        for path in filter(Path.is_file, folder.rglob("*")):
            memory_source.STORE[f"{url}/{path.relative_to(folder)}"] = path.read_bytes()
        return url

    return upload


@pytest.mark.parametrize("layout", ["single", "sharded", "torch"])
def test_a_llama_loads_from_it(upload, llama_reference, tmp_path, layout):
    if layout == "torch":
        llama_reference.config.save_pretrained(tmp_path)
        torch.save(llama_reference.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        saved(llama_reference, tmp_path, max_shard_size="20KB" if layout == "sharded" else "1GB")
    assert_close(our_logits(None, upload(tmp_path)), reference_logits(llama_reference))


def test_an_adapter_loads_from_it(upload, llama, llama_reference, tmp_path):
    expected = logits_of(train(llama_reference, tmp_path / "lora"))
    lora = upload(tmp_path / "lora", "memory://lora")
    assert_close(our_logits(None, upload(llama), adapters=[f"{lora}:1"]), expected)


def test_a_reload_sees_new_bytes_under_the_old_name(upload, llama):
    model, other = shardload.from_pretrained(upload(llama), device="cpu"), tiny_model(seed=1)
    shardload.reload(model, upload(saved(other, llama)))
    assert_close(model(torch.tensor(TOKENS)), reference_logits(other))


def test_its_tokenizer_is_used(upload, tmp_path):
    reference = TextModel(tmp_path, seed=0)
    done = cli("generate", upload(tmp_path), "--prompt=Hi", "--raw", "--max-tokens=3", "--json")
    assert json.loads(done.stdout)["token_ids"] == reference.tokens("Hi", 3)


def test_it_is_verified_and_converted(upload, llama, tmp_path):
    url = upload(llama)
    assert "problems found: 0" in cli("verify", url).stdout
    assert cli("convert", url, "--output", tmp_path / "out").returncode == 0
    (written,) = (tmp_path / "out").glob("*.safetensors")
    torch.testing.assert_close(load_file(written), load_file(llama / "model.safetensors"))


def test_a_local_path_imports_no_other_source(llama):
    code = "import sys, shardload; shardload.open_checkpoint(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, llama], text=True).split()
    assert [module for module in SOURCES if module in imported] == [next(iter(SOURCES))]
    assert "huggingface_hub" not in imported


def test_a_pipeline_loads_from_it_with_its_tokenizers(upload):
    folders = Path(__file__).parents[1] / "tools/released/folders"
    pipeline = shardload.from_pretrained(upload(folders / "convert-pipeline"), device="cpu")
    assert pipeline.tokenizer.tokenize("ab") == ["a", "b</w>"]
    expected = load_file(next((folders / "convert-pipeline/vae").glob("*.safetensors")))
    torch.testing.assert_close(dict(pipeline.vae.state_dict()), expected)
