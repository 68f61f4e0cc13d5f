"""Writing into a folder that holds other files, and outputs that are no paths."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shardload import CheckpointError, open_checkpoint
from support import assert_close, cli, our_logits, reference_logits, tiny_model

RELEASED = Path(__file__).parent / "released" / "folders"
OTHERS = """optimizer.pt epoch1.ckpt model-epoch2.ckpt train.py README.md LICENSE ranker.model
    training_args.bin .git/HEAD checkpoint-500/model.safetensors logs/config.json"""


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in names}


@pytest.fixture
def run(tmp_path):
    """An earlier model, in shards and with a tokenizer."""
    tiny_model(seed=1).save_pretrained(tmp_path / "run", max_shard_size="30kB")
    add(tmp_path / "run", ["tokenizer.json", "SHA256SUMS", "pytorch_model.bin"])
    return tmp_path / "run"


@pytest.mark.parametrize("verb", ["convert", "merge"])
def test_only_the_earlier_model_is_replaced(verb, run, llama, tmp_path):
    others, flags = add(run, OTHERS.split()), []
    if verb == "merge":
        shapes = {"A": (2, 27), "B": (37, 2)}
        factors = {f"lm_head.lora_{k}.weight": torch.ones(shape) for k, shape in shapes.items()}
        save_file(factors, tmp_path / "lora.safetensors")
        flags = ["--adapter", tmp_path / "lora.safetensors", "--lora-alpha", 0.01]
    assert cli(verb, llama, "--output", tmp_path / "fresh", *flags).returncode == 0
    result = cli(verb, llama, "--output", run, "--overwrite", *flags)
    assert result.returncode == 0 and "'model-epoch2.ckpt' is kept" in result.stderr
    assert contents(run) == contents(tmp_path / "fresh") | others
    assert not list(tmp_path.glob(".*"))
    reference = AutoModelForCausalLM.from_pretrained(run)
    assert_close(our_logits(None, run), reference_logits(reference))


def test_files_inside_a_pipeline_s_components_stay(tmp_path):
    output = shutil.copytree(RELEASED / "merge-pipeline", tmp_path / "out")
    others = add(output, ["transformer/optimizer.pt", "samples/1.png"])
    source = open_checkpoint(RELEASED / "convert-pipeline", ignore="vae")
    source.save(tmp_path / "fresh")
    source.save(output, overwrite=True)
    assert contents(output) == contents(tmp_path / "fresh") | others
    assert not (output / "vae").exists()


def test_a_file_that_would_hide_the_new_model_is_refused(tmp_path):
    base = shutil.copytree(RELEASED / "merge-torch", tmp_path / "base")
    output = shutil.copytree(base, tmp_path / "out")
    save_file({"a": torch.ones(1)}, output / "best.safetensors")
    factors = {"A": torch.ones(2, 8), "B": torch.ones(8, 2)}
    lora = {f"model.layers.0.self_attn.q_proj.lora_{k}.weight": v for k, v in factors.items()}
    save_file(lora, adapter := tmp_path / "lora.safetensors")
    before = contents(tmp_path)
    flags = ["--adapter", adapter, "--lora-alpha", 1, "--overwrite"]
    result = cli("merge", base, "--output", output, *flags)
    assert result.returncode == 1 and "'best.safetensors', beside which" in result.stderr
    assert contents(tmp_path) == before


def test_a_failure_at_any_step_puts_the_earlier_model_back(run, llama, tmp_path, monkeypatch):
    add(run, ["train.py"])
    before, rename, steps = contents(tmp_path), Path.rename, []

    def failing(path, destination):
        steps.append(path)
        if len(steps) == failure:
            raise OSError(5, "Input/output error")
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", failing)
    for failure in range(1, len(os.listdir(run)) + len(os.listdir(llama))):  # noqa: B007
        steps.clear()
        with pytest.raises(CheckpointError, match="Input/output error"):
            open_checkpoint(llama).save(run, overwrite=True)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "address",
    ["ftp://bucket/out", Path("gs://bucket/out"), " HTTPS://example.org/x", "me@host:/data/out"],
)
def test_an_address_is_no_output(address, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="the output is the address"):
        open_checkpoint(llama).save(address)
    assert "--trace is the address" in cli("load", llama, "--trace", address).stderr
    assert os.listdir(tmp_path) == ["llama"]


def test_a_file_url_and_a_colon_are_paths(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for output in (f"file://{tmp_path}/my%20model", "step:500"):
        open_checkpoint(llama).save(output)
    assert sorted(os.listdir(tmp_path)) == ["llama", "my model", "step:500"]
