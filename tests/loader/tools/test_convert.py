"""convert writes what the safetensors library and transformers read, whole or not at all."""

import json
import multiprocessing
import os
import resource
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardload import CheckpointError, open_checkpoint
from shardload.loader.tools import output as output_module
from shardload.loader.tools import writers
from support import assert_close, cli, reference_logits
from torch_files import assert_holds, save, views


def read_back(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {name: load_file(folder / name) for name in set(index["weight_map"].values())}
    tensors = {name: shards[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    return tensors


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("buffer_bytes", [writers.BUFFER_BYTES, 64])
def test_every_bit_is_kept(buffer_bytes, tmp_path, monkeypatch):
    """With the small buffer, most tensors are larger than the memory that the writer has."""
    monkeypatch.setattr(writers, "BUFFER_BYTES", buffer_bytes)
    source, output = save(views(), tmp_path / "w.pt"), tmp_path / "new" / "out"
    result = cli("convert", source, "--output", output, "--max-shard-size", "1 KiB", "--json")
    assert json.loads(result.stdout)["files"] == sorted(os.listdir(output))
    assert len(os.listdir(output)) > 3
    assert_holds(open_checkpoint(output), views())
    torch.testing.assert_close(read_back(output), views(), rtol=0, atol=0)


def test_packed_floats_and_metadata_pass_through(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, tmp_path / "w.safetensors", {"author": "me"})
    open_checkpoint(tmp_path).save(tmp_path / "out")
    assert read_back(tmp_path / "out")["w"].view(torch.uint8).tolist() == list(range(6))
    assert open_checkpoint(tmp_path / "out").metadata == {"author": "me", "format": "pt"}


def test_transformers_loads_the_result(llama, llama_reference, tmp_path):
    (llama / "model.safetensors").unlink()
    weights = {k.replace("model.", "net.", 1): v for k, v in llama_reference.state_dict().items()}
    save({"model": {**weights, "probe.w": torch.ones(1)}}, llama / "pytorch_model.bin")
    for name in ("tokenizer.json", "spiece.model", "chat_template.jinja", "modeling.py"):
        (llama / name).write_text(name)
    output = tmp_path / "out"
    flags = ["--rename", "net=model", "--ignore", "probe"]
    result = cli("convert", llama, "--output", output, *flags, "--max-shard-size", "20kb")
    assert not result.stderr and "ignored file: modeling.py: not copied" in result.stdout
    assert "skipped: probe.w" in result.stdout
    for name in ("tokenizer.json", "spiece.model", "chat_template.jinja", "generation_config.json"):
        assert (output / name).read_bytes() == (llama / name).read_bytes()
    assert not (output / "modeling.py").exists()
    model, info = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(info.values())
    assert_close(reference_logits(model), reference_logits(llama_reference))


def test_a_dtype_casts_floats_only(tmp_path):
    tensors = {"w": torch.tensor([0.1, 1e5]), "steps": torch.tensor([2**40])}
    checkpoint = open_checkpoint(save(tensors, tmp_path / "w.pt"))
    checkpoint.with_config({"torch_dtype": "float32"}).save(tmp_path / "out", dtype="bf16")
    expected = {**tensors, "w": tensors["w"].bfloat16()}
    torch.testing.assert_close(read_back(tmp_path / "out"), expected, rtol=0, atol=0)
    assert open_checkpoint(tmp_path / "out").config == {"torch_dtype": "bfloat16"}
    with pytest.raises(CheckpointError, match="'w' has values too large for float16"):
        checkpoint.save(tmp_path / "half", dtype=torch.float16)
    assert sorted(os.listdir(tmp_path)) == ["out", "w.pt"]


def test_a_dtype_dequantizes(tmp_path):
    weight, scale = torch.tensor([[1.0, -2.0]]).to(torch.float8_e4m3fn), torch.tensor(0.25)
    source = save({"proj.weight": weight, "proj.weight_scale": scale}, tmp_path / "w.pt")
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    open_checkpoint(source).with_config(config).save(tmp_path / "out", dtype="float32")
    assert_holds(open_checkpoint(tmp_path / "out"), {"proj.weight": weight.float() * scale})
    assert "quantization_config" not in open_checkpoint(tmp_path / "out").config


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_must_be_asked_for(can_exchange, llama, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(output_module, "exchange_paths", lambda a, b: False)
    output = tmp_path / "out"
    output.mkdir()
    assert cli("convert", llama, "--output", output, "--max-shard-size", "9kb").returncode == 0
    before = contents(output)
    result = cli("convert", llama, "--output", output, "--prefix", "lm_head")
    assert result.returncode == 1 and "--overwrite" in result.stderr
    assert contents(output) == before
    cli("convert", llama, "--output", output, "--prefix", "lm_head", "--overwrite")
    assert list(read_back(output)) == ["weight"] and len(list(output.glob("*.safetensors"))) == 1
    assert sorted(os.listdir(tmp_path)) == ["llama", "out"]


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("llama", [], "holds the input"),
        (".", [], "holds the input"),
        ("thesis", [], "holds no checkpoint"),
        ("thesis/draft.tex", [], "is a file"),
        ("thesis/draft.tex/out", [], "cannot be written"),
        ("out", ["--ignore", "*"], "no tensor"),
        ("out", ["--ignore", "lm_haed"], "'lm_haed' matches no tensor"),
        ("out", ["--dtype", "int8"], "cannot be cast"),
        ("out", ["--max-shard-size", "big"], "give a size such as"),
        ("out", ["--rename", "model"], "OLD=NEW"),
    ],
)
def test_refusals_change_nothing(output, flags, cause, llama, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.tex").write_text("years of work")
    (tmp_path / "thesis" / "figures.tar").write_text("not weights")
    before = contents(tmp_path)
    result = cli("convert", llama, "--output", tmp_path / output, "--overwrite", *flags)
    assert result.returncode == 1 and cause in result.stderr
    assert contents(tmp_path) == before


def test_an_output_that_appears_meanwhile_is_kept(llama, tmp_path):
    def rival(done, total):
        open_checkpoint(llama, prefix="lm_head").save(tmp_path / "out")

    with pytest.raises(CheckpointError, match="exists"):
        open_checkpoint(llama).save(tmp_path / "out", progress=rival)
    assert list(read_back(tmp_path / "out")) == ["weight"]


def test_a_write_that_finds_no_room(llama, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        result = cli("convert", llama, "--output", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result.returncode == 1 and "free some space" in result.stderr
    assert os.listdir(tmp_path) == ["llama"]


def test_an_output_larger_than_the_disk_is_refused_before_writing(llama, tmp_path):
    with pytest.raises(CheckpointError, match=r"it needs [\d,]+ bytes"):
        open_checkpoint(llama).resize_vocab(2**50).save(tmp_path / "out")


def save_until_killed(source, output):
    def die(done, total):
        if done > total // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    open_checkpoint(source).save(output, max_shard_bytes=9000, overwrite=True, progress=die)


def test_a_kill_leaves_the_earlier_output_and_the_next_run_cleans_up(llama, tmp_path):
    output = tmp_path / "out"
    open_checkpoint(llama, prefix="lm_head").save(output)
    before = contents(output)
    writer = multiprocessing.get_context("fork").Process(
        target=save_until_killed, args=(llama, output)
    )
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert contents(output) == before and list(tmp_path.glob(".out.partial-*/*.safetensors"))
    open_checkpoint(llama).save(output, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["llama", "out"]
