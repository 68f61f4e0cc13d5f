"""Folders that `convert` and `merge` of d64966c wrote. `write_folders.py` says how."""

import pytest
import torch
from safetensors.torch import load_file
from write_folders import FOLDERS, TOKENS, image

import shardload
from support import assert_close, cli, our_logits

EXPECTED = load_file(FOLDERS / "expected.safetensors")
PIPELINES = sorted(name for name in EXPECTED if name.endswith("pipeline"))
LANGUAGE_MODELS = sorted(EXPECTED.keys() - PIPELINES)


def as_the_libraries_read(folder):
    tensors = {}
    for file in (*folder.rglob("*.safetensors"), *folder.rglob("*.bin")):
        component = "" if file.parent == folder else f"{file.parent.name}."
        read = torch.load if file.suffix == ".bin" else load_file
        tensors |= {component + name: tensor for name, tensor in read(file).items()}
    return tensors


@pytest.mark.parametrize("name", sorted(EXPECTED))
def test_it_opens_with_the_same_bits_and_is_whole(name):
    ours = {key: value.read() for key, value in shardload.open_checkpoint(FOLDERS / name).items()}
    torch.testing.assert_close(ours, as_the_libraries_read(FOLDERS / name), atol=0, rtol=0)
    assert cli("verify", FOLDERS / name).returncode == 0


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_gives_the_logits_of_its_inputs(name):
    assert_close(our_logits(None, FOLDERS / name, TOKENS, dtype="float32"), EXPECTED[name])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_draws_the_image_of_its_inputs(name):
    assert_close(image(shardload.from_pretrained(FOLDERS / name, device="cpu")), EXPECTED[name])
