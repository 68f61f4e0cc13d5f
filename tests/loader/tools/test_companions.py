"""What convert and merge take along, and what they leave behind."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from adapter_support import logits_of, train
from shardload import CheckpointError, open_checkpoint
from support import assert_close, cli, our_logits


def modules(*paths):
    kinds = {"2_Normalize": "Normalize"}
    entries = [{"path": p, "type": f"sentence_transformers.{kinds.get(p, 'X')}"} for p in paths]
    return json.dumps(entries)


NEEDED = {
    "modules.json": modules("", "1_Pooling", "2_Normalize", "3_Dense"),
    "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    "3_Dense/config.json": "{}",
    "3_Dense/model.safetensors": "dense",
    "sentence_bert_config.json": "{}",
    "config_sentence_transformers.json": '{"prompts": {"query": "q: "}}',
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
    "words.py": "from .helpers import a\nfrom . import (b, c)\nFILES = {'vocab': 'my.vocab'}",
    "helpers.py": "WEIGHTS = 'model.safetensors', 'optimizer.pt', '../secret.json', 'a/.env.txt'",
    "c.py": "",
    "my.vocab": "a b",
    "source.spm": "spm",
    "spk_dict.pt": "voices",
    "normalizer.json": "{}",
    "processor_config.json": "{}",
    "chat_template.jinja": "default",
    "additional_chat_templates/tools.jinja": "tools",
    "qformer_tokenizer/vocab.txt": "a",
    "custom_generate/generate.py": "",
}
PRIVATE = """.env a/.env.txt token.txt hf_token.json credentials.json train.py train_config.json
    trainer_state.json optimizer.pt training_args.bin wandb/config.yaml checkpoint-5/config.json
    3_Dense/optimizer.pt 3_Dense/.env qformer_tokenizer/corpus.txt ../secret.json"""
WRITTEN = {"config.json", "generation_config.json", "model.safetensors"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def companions(folder):
    paths = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
    return {n: p.read_text() for n, p in paths.items() if n not in WRITTEN and ".index." not in n}


@pytest.fixture
def full(llama):
    fill(llama, NEEDED | dict.fromkeys(PRIVATE.split(), "private"))
    return llama


@pytest.mark.parametrize("way", ["folder", "merge", "--config", "bucket", "hub"])
def test_all_that_the_model_needs_and_nothing_else(way, full, llama_reference, tmp_path, request):
    out, command = tmp_path / "out", ["convert", full]
    if way == "merge":
        train(llama_reference, tmp_path / "lora")
        command = ["merge", full, "--adapter", tmp_path / "lora"]
    elif way == "--config":
        (tmp_path / "run").mkdir()
        torch.save(llama_reference.state_dict(), tmp_path / "run" / "last.ckpt")
        command = ["convert", tmp_path / "run" / "last.ckpt", "--config", full]
    elif way == "hub":
        request.getfixturevalue("hub").push("me/model", full)
        command = ["convert", "me/model"]
    elif way == "bucket":
        store = request.getfixturevalue("store")
        command, out = ["convert", store.push("in", full)], store.address("s3", "out")
    for _ in range(2):
        result = cli(*command, "--output", out, "--overwrite")
        assert result.returncode == 0, result.stderr
    assert companions(store.pull("out", tmp_path / "p") if way == "bucket" else out) == NEEDED
    assert way == "--config" or "train.py: not copied" in result.stdout


def test_a_web_server_is_asked_for_the_modules(full, store, tmp_path):
    store.push("in", full)
    open_checkpoint(store.address("http", "in")).save(tmp_path / "out")
    expected = {"modules.json", "1_Pooling/config.json", "3_Dense/model.safetensors", "my.vocab"}
    assert companions(tmp_path / "out").keys() >= expected | {"config_sentence_transformers.json"}


def test_transformers_runs_the_code_of_the_output(llama, llama_reference, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    config = json.loads((llama / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "net.Net"}
    code = "from transformers import LlamaForCausalLM as L\nfrom .own import N\nclass Net(L): n = N"
    fill(llama, {"config.json": json.dumps(config), "net.py": code, "own.py": "N = 7"})
    open_checkpoint(llama).save(tmp_path / "out")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True).n == 7


def test_an_overwrite_leaves_nothing_of_the_earlier_model_s_behaviour(
    full, llama_original, tmp_path
):
    (full / "words.py").unlink()
    open_checkpoint(full).save(tmp_path / "out")
    with pytest.raises(CheckpointError, match="custom_generate"):  # Code is never deleted.
        open_checkpoint(llama_original).save(tmp_path / "out", overwrite=True)
    (tmp_path / "out" / "custom_generate" / "generate.py").unlink()
    open_checkpoint(llama_original).save(tmp_path / "out", overwrite=True)
    assert companions(tmp_path / "out").keys() == {
        "source.spm",
        "spk_dict.pt",
        "qformer_tokenizer/vocab.txt",
    }


@pytest.mark.parametrize(
    ("path", "cause"),
    [("../x", "outside"), ("/etc", "outside"), ("link", "outside"), ("1_Pooling", "lacks")],
)
def test_a_module_must_lie_inside(path, cause, llama, tmp_path):
    fill(tmp_path, {"x/config.json": "private"})
    (llama / "link").symlink_to(tmp_path / "x")
    fill(llama, {"modules.json": modules("", path)})
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(llama).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["vocab.txt", "0123456789abcdef" * 4, "id_rsa"])
def test_a_link_to_an_unrelated_file_is_refused(name, llama, tmp_path):
    fill(tmp_path, {name: "content"})
    (llama / "vocab.txt").symlink_to(tmp_path / name)
    result = cli("convert", llama, "--output", tmp_path / "out")
    if name == "id_rsa":
        assert "is a link to" in result.stderr and not (tmp_path / "out").exists()
    else:
        assert companions(tmp_path / "out") == {"vocab.txt": "content"}


def test_an_adapter_stays_an_adapter(llama, llama_reference, tmp_path):
    expected, out = logits_of(train(llama_reference, tmp_path / "lora")), tmp_path / "out"
    for _ in range(2):
        files = open_checkpoint(tmp_path / "lora").save(out, max_shard_bytes=500, overwrite=True)
    assert files == ["adapter_config.json", "adapter_model.safetensors"]
    base = AutoModelForCausalLM.from_pretrained(llama)
    assert_close(logits_of(PeftModel.from_pretrained(base, out)), expected)
    assert_close(our_logits(None, llama, adapters=[out]), expected)


def test_an_adapter_beside_a_model_is_not_dropped_unasked(llama, llama_reference, tmp_path):
    expected = logits_of(train(llama_reference, llama))
    with pytest.raises(CheckpointError, match=r"and also the adapter .* `shardload merge`"):
        open_checkpoint(llama).save(tmp_path / "out")
    assert "adapter_config.json" not in open_checkpoint(llama / "model.safetensors").save(
        tmp_path / "bare"
    )
    assert cli("merge", llama, "--adapter", llama, "--output", tmp_path / "out").returncode == 0
    assert_close(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), expected)


def test_what_was_saved_with_an_adapter_wins(llama, llama_reference, tmp_path):
    train(llama_reference, tmp_path / "lora")
    theirs = {"preprocessor_config.json": "new", "modules.json": modules("", "1_Pooling")}
    theirs["1_Pooling/config.json"] = "new"
    fill(llama, {"preprocessor_config.json": "old", "LICENSE": "old", "vocab.txt": "old"})
    fill(tmp_path / "lora", theirs | {"LICENSE": "new"})
    cli("merge", llama, "--adapter", tmp_path / "lora", "--output", tmp_path / "out")
    assert companions(tmp_path / "out") == theirs | {"LICENSE": "old", "vocab.txt": "old"}


@pytest.mark.parametrize(("name", "is_kept"), [("k_proj.k_scale", True), ("norm.weight", False)])
def test_a_quantizer_s_settings_stay_while_a_tensor_needs_them(name, is_kept, tmp_path):
    fill(tmp_path, {"in/config.json": '{"a": 1}', "in/hf_quant_config.json": "{}"})
    save_file({name: torch.ones(1)}, tmp_path / "in" / "model.safetensors")
    files = open_checkpoint(tmp_path / "in").save(tmp_path / "out")
    assert ("hf_quant_config.json" in files) == is_kept
