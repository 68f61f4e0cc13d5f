"""`verify` on quantized models: their scales must be there, fit, and be numbers."""

import pytest

import shardload
from gguf_files import quantized_as, write_model
from packed_models import FORMATS, packable_model, random_weight, save_tensors
from shardload.loader.tools.verify import verify_with_schemes


def verdict_of(folder, name, change=dict, stated=None):
    stored = change(random_weight(name, 32, 96)[0])
    tensors = {f"layer.{part}": tensor for part, tensor in stored.items()}
    save_tensors(folder, tensors, {"quantization_config": stated or FORMATS[name][0]})
    return verify_with_schemes(shardload.open_checkpoint(folder))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gptq", "scales"),
        ("awq", "qzeros"),
        ("nvfp4", "weight_scale"),
        ("nf4", "weight.absmax"),
        ("mxfp4", "weight_scales"),
    ],
)
def test_a_missing_scale_is_a_problem(tmp_path, name, part):
    assert not verdict_of(tmp_path / "whole", name).problems
    found = verdict_of(tmp_path, name, lambda stored: {k: stored[k] for k in stored if k != part})
    assert len(found.problems) == 1 and f"layer.{part}" in found.problems[0]


def test_a_scheme_or_a_layout_that_we_cannot_read_is_not_damage(tmp_path):
    other = verdict_of(tmp_path / "a", "gptq", stated={"quant_method": "exl2"})
    assert not other.problems and "exl2" in " ".join(other.unchecked)
    renamed = verdict_of(
        tmp_path / "b", "awq", lambda t: {k.replace("scales", "steps"): t[k] for k in t}
    )
    assert not renamed.problems and "unknown layout" in " ".join(renamed.unchecked)
    floats = verdict_of(tmp_path / "c", "nvfp4", lambda t: t | {"weight": t["weight"].float()})
    assert not floats.problems and "applied already" in " ".join(floats.unchecked)


def test_the_scales_of_mxfp4_are_scanned(tmp_path):
    def damaged(stored):
        stored["weight_scales"][1, 5, 2] = 255
        return stored

    assert verdict_of(tmp_path, "mxfp4", damaged).problems == [
        "'layer.weight_scales' is NaN or infinite in 1 of its values"
    ]


def test_so_are_those_in_a_gguf_file(tmp_path):
    def encode(name, array):
        kind, data = quantized_as("MXFP4")(name, array)
        if name == "blk.0.ffn_up.weight":
            data[3, 17:19] = 0xFF  # A scale, and two codes.
        return kind, data

    path = write_model(tmp_path / "m.gguf", packable_model("llama"), encode)
    assert verify_with_schemes(shardload.open_checkpoint(path)).problems == [
        "'model.layers.0.mlp.up_proj.weight' is NaN or infinite in 1 of its values"
    ]
