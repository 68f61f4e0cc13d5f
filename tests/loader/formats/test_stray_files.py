"""Files and indexes that lie beside a model, against what transformers reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardload
from shardload import CheckpointError, open_checkpoint
from support import TOKENS, assert_close, cli, edit_json, our_logits, reference_logits, tiny_model

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def report_of_right_load(folder):
    model = shardload.from_pretrained(folder, device="cpu")
    reference = AutoModelForCausalLM.from_pretrained(folder)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(reference))
    return model.load_report


def write_index(path, names, shard):
    path.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(names, shard)}))


def save_other_weights(path):
    save_file(tiny_model(seed=1).state_dict(), path, {"format": "pt"})


def test_an_old_index_without_shards_is_listed(llama):
    write_index(llama / INDEX, ["lm_head.weight"], "model-00001-of-00002.safetensors")
    report = report_of_right_load(llama)
    assert list(report.ignored_files) == [INDEX] and not report.warnings
    (llama / WHOLE).rename(llama / "value_head.safetensors")
    with pytest.raises(CheckpointError, match=r"00002\.safetensors is missing"):
        open_checkpoint(llama)


def test_the_consolidated_index_without_its_shards(llama):
    index = llama / "consolidated.safetensors.index.json"
    write_index(index, ["output.weight"], "consolidated-00001-of-00002.safetensors")
    assert not report_of_right_load(llama).warnings
    (llama / WHOLE).rename(llama / "consolidated.safetensors")
    assert "lm_head.weight" in open_checkpoint(llama)


def test_another_version_beside_the_model_gets_a_warning(llama, tmp_path):
    save_other_weights(llama / "ema.safetensors")
    with pytest.warns(UserWarning, match=r"ema\.safetensors: it repeats"):
        assert list(report_of_right_load(llama).ignored_files) == ["ema.safetensors"]
    for verb in (["inspect"], ["plan"], ["verify"], ["convert", "--output", tmp_path / "out"]):
        result = cli(*verb, llama, "--json")
        assert result.stderr.count("warning: ema.safetensors") == 1
        assert "it repeats" in result.stdout


@pytest.mark.parametrize("stated", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_config_can_name_the_weights(llama, tmp_path, stated):
    save_other_weights(llama / "tuned.safetensors")
    write_index(
        llama / "tuned.safetensors.index.json", load_file(llama / WHOLE), "tuned.safetensors"
    )
    edit_json(llama / "config.json", transformers_weights=stated)
    assert report_of_right_load(llama).ignored_files == {WHOLE: f"config.json names {stated}"}
    open_checkpoint(llama).save(tmp_path / "out")
    assert not report_of_right_load(tmp_path / "out").warnings
    assert "transformers_weights" not in open_checkpoint(llama / WHOLE).config


def test_the_config_names_weights_that_cannot_be_read(llama):
    edit_json(llama / "config.json", transformers_weights="gone.safetensors")
    with pytest.raises(CheckpointError, match="there is no such file"):
        open_checkpoint(llama)
    assert "lm_head.weight" in open_checkpoint(llama / WHOLE)
    for stated in ("../llama/model.safetensors", "config.json", 7):
        edit_json(llama / "config.json", transformers_weights=stated)
        with pytest.raises(CheckpointError, match="inside the folder"):
            open_checkpoint(llama)


def test_a_borrowed_config_does_not_choose_the_weights(llama, tmp_path):
    config = shutil.copy(llama / "config.json", tmp_path / "other.json")
    edit_json(config, transformers_weights="gone.safetensors")
    assert "lm_head.weight" in open_checkpoint(llama, config=config)


@pytest.mark.parametrize("key", ["step", "global_step", "epoch"])
def test_shards_of_two_steps(llama, key):
    model = shardload.from_pretrained(llama, device="cpu")
    tensors = list(tiny_model(seed=1).state_dict().items())
    (llama / WHOLE).unlink()

    def write(number, metadata):
        path = llama / f"model-0000{number + 1}-of-00002.safetensors"
        save_file(dict(tensors[number::2]), path, {"shard": str(number), **metadata})

    write(0, {key: "200"})
    write(1, {key: "100"})
    with pytest.raises(CheckpointError, match=f"different steps: '{key}' is '200' and '100'"):
        shardload.reload(model, llama)
    for metadata in ({key: "200"}, {}):
        write(1, metadata)
        shardload.reload(model, llama)
        assert_close(model(torch.tensor(TOKENS)), reference_logits(tiny_model(seed=1)))


def test_a_torch_file_with_another_one_appended(tmp_path):
    with open(path := tmp_path / "model.pt", "wb") as file:
        for value in (0.0, 1.0):
            torch.save({"w": torch.tensor(value)}, file)
    with pytest.raises(CheckpointError, match="another zip follows"):
        open_checkpoint(path)


def test_an_index_may_name_an_absent_head_only_if_it_is_tied(tmp_path):
    reference = tiny_model(tie_word_embeddings=True)
    reference.save_pretrained(tmp_path)
    shard = (tmp_path / WHOLE).rename(tmp_path / "model-00001-of-00001.safetensors")
    write_index(tmp_path / INDEX, reference.state_dict(), shard.name)
    report = report_of_right_load(tmp_path)
    assert list(report.skipped) == ["lm_head.weight"] and not report.warnings
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match="where the index puts it"):
        open_checkpoint(tmp_path)


def test_a_value_head_is_listed_and_left_out(llama, tmp_path):
    save_file({"v_head.summary.weight": torch.ones(1, 27)}, llama / "value_head.safetensors")
    report = report_of_right_load(llama)
    assert list(report.ignored_files) == ["value_head.safetensors"] and not report.warnings
    model = shardload.from_pretrained(llama, device="cpu")
    save_file({"v_head.summary.weight": torch.zeros(1, 27)}, llama / "value_head.safetensors")
    assert list(shardload.reload(model, llama).ignored_files) == ["value_head.safetensors"]
    assert (
        "leave them out with --ignore" in cli("convert", llama, "--output", tmp_path / "a").stderr
    )
    assert not cli("convert", llama, "--output", tmp_path / "b", "--ignore", "v_head").stderr


def test_a_spare_file_that_the_model_needs_is_read_and_checked(llama, llama_reference):
    tensors = load_file(llama / WHOLE)
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    save_file(tensors, llama / WHOLE)
    save_file(head, llama / "head.safetensors")
    assert_close(our_logits(None, llama), reference_logits(llama_reference))
    save_file(head | {"lm_head.bias": torch.ones(37)}, llama / "head.safetensors")
    with pytest.raises(CheckpointError, match=r"'lm_head\.bias' has no place"):
        shardload.from_pretrained(llama)
