"""Which files of a folder are read, among formats and variants."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardload import CheckpointError, open_checkpoint

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FP16_SHARDS = [name.replace("model", "model.fp16") for name in SHARDS]
OLD_FP16_SHARDS = [name.replace(".", ".fp16.") for name in SHARDS]
BIN_SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
INDEXES = {
    "model.safetensors.index.json": SHARDS,
    "model.safetensors.index.fp16.json": FP16_SHARDS,
    "pytorch_model.bin.index.json": BIN_SHARDS,
}


def fill(folder, names):
    """Each file holds one tensor that has the file's name."""
    for name in names:
        if name in INDEXES:
            weight_map = {shard: shard for shard in INDEXES[name]}
            (folder / name).write_text(json.dumps({"weight_map": weight_map}))
        else:
            write = save_file if name.endswith(".safetensors") else torch.save
            write({name: torch.ones(1)}, folder / name)
    return folder


@pytest.mark.parametrize(
    ("read", "others", "variant"),
    [
        (["pytorch_model.bin"], ["training_args.bin", "adapter_model.safetensors"], None),
        (["model.safetensors"], ["pytorch_model.bin"], None),
        (["weights.safetensors"], ["model.pth"], None),
        (BIN_SHARDS, [*INDEXES, "optimizer.pt"], None),
        (BIN_SHARDS, ["optimizer.pt"], None),
        (["model.pth"], ["firefly-gan-vq-fsq-8x1024-21hz-generator.pth"], None),
        (["llm.pt"], ["flow.pt", "hift.pt"], None),
        (["motiongpt_s3_h3d.tar"], ["rng_state_0.pth", "scheduler.pt"], None),
        (["model.safetensors"], ["model.fp16.safetensors"], None),
        (["model.fp16.safetensors"], ["model.safetensors", "pytorch_model.fp16.bin"], "fp16"),
        (["model.fp16.safetensors"], [], None),
        (["pytorch_model.fp16.bin"], ["model.safetensors"], "fp16"),
        (["unet.safetensors"], ["unet.fp16.safetensors"], None),
        (["Qwen2.5.safetensors", "head.v2.safetensors"], [], None),
        (SHARDS, [*FP16_SHARDS, *BIN_SHARDS, *INDEXES], None),
        (FP16_SHARDS, [*SHARDS, *BIN_SHARDS, *INDEXES], "fp16"),
        (FP16_SHARDS, [*INDEXES], None),
        (FP16_SHARDS, SHARDS, "fp16"),
        (OLD_FP16_SHARDS, SHARDS, "fp16"),
        (["model.safetensors-00001-of-00001.safetensors"], [], None),
    ],
)
def test_one_format_and_one_variant(read, others, variant, tmp_path):
    checkpoint = open_checkpoint(fill(tmp_path, read + others), variant=variant)
    assert list(checkpoint) == read
    assert {note.name for note in checkpoint.notes} == set(others) - set(INDEXES)


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["a.pt", "b.pt"], {}, "'a.pt', 'b.pt'; give the path of one"),
        (["consolidated.00.pth", "consolidated.01.pth"], {}, "give the path of one"),
        (BIN_SHARDS[:1], {}, "00002.bin' is missing"),
        ([*BIN_SHARDS, "pytorch_model.bin.index.json", "pytorch_model.bin"], {}, "holds both"),
        ([FP16_SHARDS[0], SHARDS[1]], {"variant": "fp16"}, "fp16-00002.* is missing"),
        ([FP16_SHARDS[0], SHARDS[1]], {}, "model-00001.* is missing"),
        (["model.fp16.safetensors", "model.bf16.safetensors"], {}, "variants 'bf16', 'fp16'"),
        (["model.safetensors"], {"variant": "fp16"}, "no variant 'fp16'; it has only plain"),
        (["model.safetensors"], {"key": "model"}, "has no keys"),
    ],
)
def test_folders_that_do_not_decide(names, options, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(fill(tmp_path, names), **options)


def test_options_that_could_not_take_effect_are_refused(tmp_path):
    fill(tmp_path, ["model.safetensors", "model.fp16.safetensors"])
    with pytest.raises(CheckpointError, match="not of the variant"):
        open_checkpoint(tmp_path / "model.safetensors", variant="fp16")
    with pytest.raises(CheckpointError, match="no variant or key"):
        open_checkpoint(open_checkpoint(tmp_path), variant="fp16")
    with pytest.raises(TypeError, match="prefx"):
        open_checkpoint(open_checkpoint(tmp_path), prefx="a")
