"""Exports are written and dequantized by MLX itself."""

import copy
import json
import shutil

import diffusers
import pytest
import torch
from flux_support import (
    MODELS,
    assert_same_weights,
    draw,
    our_image,
    reference_pipeline,
    weights_of,
)
from safetensors.torch import save_file
from torch import nn

import shardload
from shardload import CheckpointError
from support import assert_close, cli

mx = pytest.importorskip("mlx.core")

# What the shapes of the tiny pipeline do not show.
SETTINGS = {
    "transformer": {"axes_dims_rope": [4, 6, 6]},
    "text_encoder": {"num_attention_heads": 2},
    "vae": {"norm_num_groups": 4, "scaling_factor": 1.5, "shift_factor": 0.1},
}
RELATIVE_BIAS = "t5_blocks.{}.attention.SelfAttention.relative_attention_bias"


def mflux_name(component, name):
    if component == "text_encoder":
        return "text_model." + name.removeprefix("text_model.")
    if component == "text_encoder_2":
        name = name.removeprefix("encoder.").replace("block.", "t5_blocks.")
        return name.replace(".layer.0.", ".attention.").replace(".layer.1.", ".ff.")
    for old, new in {
        "net.0.proj.": "linear1.",
        "net.2.": "linear2.",
        "conv_in.": "conv_in.conv2d.",
        "conv_out.": "conv_out.conv2d.",
        "conv_norm_out.": "conv_norm_out.norm.",
    }.items():
        name = name.replace(old, new)
    return name


def as_torch(array):
    return torch.tensor(array.astype(mx.float32).tolist())


def quantized(module, weight, bits, group_size=64):
    """The stored arrays, and the values that they stand for."""
    words, scales, biases = mx.quantize(weight, group_size, bits)
    wide = (part.astype(mx.float32) for part in (scales, biases))
    stored = {f"{module}.weight": words, f"{module}.scales": scales, f"{module}.biases": biases}
    return stored, as_torch(mx.dequantize(words, *wide, group_size, bits))


def save(folder, arrays, bits, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        shard = dict(list(arrays.items())[number::shards])
        path = str(folder / f"{number}.safetensors")
        mx.save_safetensors(path, shard, {"quantization_level": str(bits)})
    return folder


def export(folder, bits, settings=SETTINGS):
    """Write the tiny pipeline as mflux would. Returns a pipeline with the values of the export."""
    pipeline = copy.deepcopy(reference_pipeline())
    for component in MODELS:
        model, arrays = getattr(pipeline, component), {}
        for name, parameter in model.named_parameters():
            stored, owner = (
                mflux_name(component, name),
                model.get_submodule(name.rpartition(".")[0]),
            )
            values = parameter.data = parameter.data.bfloat16().float()
            array = mx.array(values.numpy()).astype(mx.bfloat16)
            is_matrix = isinstance(owner, nn.Linear | nn.Embedding) and values.dim() == 2
            if bits and is_matrix and values.shape[1] % 64 == 0:
                parts, parameter.data = quantized(stored.removesuffix(".weight"), array, bits)
                arrays |= parts
            else:
                arrays[stored] = array.transpose(0, 2, 3, 1) if values.dim() == 4 else array
        if component == "text_encoder_2":
            arrays[f"{RELATIVE_BIAS.format(1)}.weight"] = arrays[
                f"{RELATIVE_BIAS.format(0)}.weight"
            ]
        save(folder / component, arrays, bits, shards=2)
        if component in settings:
            (folder / component / "config.json").write_text(json.dumps(settings[component]))
    for name in "tokenizer", "tokenizer_2":
        getattr(pipeline, name).save_pretrained(folder / name)
    return pipeline


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mflux")
    return folder, export(folder, 4)


@pytest.mark.parametrize("bits", [None, 3, 4, 5, 6, 8])
def test_every_weight_equals_that_of_mlx(tmp_path, bits):
    expected = weights_of(export(tmp_path, bits))
    loaded = shardload.from_pretrained(tmp_path, dtype="float32")
    assert_same_weights(weights_of(loaded), expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["dequantize", "packed"])
def test_the_image_on_three_ranks_whose_cuts_fall_inside_groups(ranks, exported, mode):
    folder, reference = exported
    for image in ranks.run(3, our_image, folder, dtype="float32", quantized=mode):
        assert_close(image, draw(reference))


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_any_slice_at_any_group_size(tmp_path, bits, group_size):
    weight = mx.random.normal((5, 256), key=mx.random.key(bits))
    arrays, expected = quantized("layer", weight, bits, group_size)
    value = shardload.open_checkpoint(save(tmp_path, arrays, bits))["layer.weight"]
    assert_close(value.crop((1, 37), (3, 150)).read(), expected[1:4, 37:187])


def test_one_component_with_an_index(exported, tmp_path):
    folder = shutil.copytree(exported[0] / "transformer", tmp_path / "renamed")
    owners = {name: file.name for file in folder.glob("*.safetensors") for name in mx.load(file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    model = shardload.from_pretrained(folder, dtype="float32")
    assert_same_weights(model.state_dict(), exported[1].transformer.state_dict(), atol=1e-6)
    assert shardload.from_pretrained(folder).dtype == torch.bfloat16


def test_convert_gives_a_diffusers_folder(exported, tmp_path):
    folder, reference = exported
    result = cli("convert", folder, "--output", tmp_path / "out", "--dtype", "float32")
    assert result.returncode == 0, result.stderr
    assert_close(draw(diffusers.FluxPipeline.from_pretrained(tmp_path / "out")), draw(reference))
    assert_close(our_image(None, tmp_path / "out"), draw(reference))
    assert "the output is not" in result.stderr
    assert json.loads(cli("inspect", tmp_path / "out", "--json").stdout)["quantization"] is None


def test_inspect_gives_the_level_and_the_bytes_on_disk(exported):
    summary = json.loads(cli("inspect", exported[0], "--json").stdout)
    arrays = (a for file in exported[0].rglob("*.safetensors") for a in mx.load(file).values())
    assert summary["bytes"] == sum(array.nbytes for array in arrays)
    assert summary["quantization"] == "mflux 4-bit"


@pytest.mark.parametrize("part", ["", "transformer"])
def test_a_lora_merges_after_unpacking(exported, tmp_path, part):
    folder, reference = exported
    module = "transformer.transformer_blocks.0.ff.linear2"
    down, up = torch.linspace(-1, 1, 512).view(2, 256), torch.linspace(0, 1, 128).view(64, 2)
    lora = tmp_path / "lora.safetensors"
    save_file({f"{module}.lora_A": down, f"{module}.lora_B": up}, lora)
    result = cli("merge", folder / part, "--adapter", lora, "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert "is an mflux export, but the output is not" in result.stderr
    written = diffusers.FluxTransformer2DModel.from_pretrained(
        tmp_path / "out" / ("" if part else "transformer")
    )
    expected = reference.transformer.state_dict()
    name = "transformer_blocks.0.ff.net.2.weight"
    expected[name] = expected[name] + up @ down
    torch.testing.assert_close(
        *({k: v.bfloat16() for k, v in d.items()} for d in (written.state_dict(), expected))
    )


def test_a_converted_export_merges_like_any_other_model(exported, tmp_path):
    converted, module = tmp_path / "converted", "transformer.transformer_blocks.0.attn.to_q"
    with pytest.warns(UserWarning, match="is an mflux export"):
        shardload.open_checkpoint(exported[0] / "transformer").save(
            converted, max_shard_bytes=10**5
        )
    lora = tmp_path / "lora.safetensors"
    save_file({f"{module}.lora_A": torch.ones(2, 64), f"{module}.lora_B": torch.ones(64, 2)}, lora)
    result = cli("merge", converted, "--adapter", lora, "--output", tmp_path / "out")
    assert result.returncode == 0 and "mflux" not in result.stderr
    before, after = (
        {p.name for p in f.glob("*.safetensors")} for f in (converted, tmp_path / "out")
    )
    assert after == before and len(before) > 1


def test_what_shapes_do_not_show_is_asked_for(tmp_path):
    export(tmp_path / "bare", None, settings={})
    assert cli("inspect", tmp_path / "bare").returncode == 0
    for component, settings in SETTINGS.items():
        with pytest.raises(CheckpointError, match=f"{next(iter(settings))}.*config.json"):
            shardload.from_pretrained(tmp_path / "bare" / component)
    result = cli("convert", tmp_path / "bare", "--output", tmp_path / "out")
    assert result.returncode and "config.json" in result.stderr
    assert not (tmp_path / "out").exists()


def published_models(guidance):
    import transformers

    clip = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2
    )
    t5 = transformers.T5Config(
        d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu"
    )
    with torch.device("meta"):
        return {
            "transformer": diffusers.FluxTransformer2DModel(
                guidance_embeds=guidance, out_channels=64
            ),
            "text_encoder": transformers.CLIPTextModel(clip),
            "text_encoder_2": transformers.T5EncoderModel(t5),
            "vae": diffusers.AutoencoderKL(
                block_out_channels=[128, 256, 512, 512],
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                layers_per_block=2,
                latent_channels=16,
                sample_size=1024,
                scaling_factor=0.3611,
                shift_factor=0.1159,
                use_quant_conv=False,
                use_post_quant_conv=False,
            ),
        }


def write_sparse(path, model):
    """A bfloat16 file of the model's shapes, which takes no room on the disk."""
    header, end = {}, 0
    for name, parameter in model.named_parameters():
        start, end = end, end + 2 * parameter.numel()
        header[name] = {"dtype": "BF16", "shape": parameter.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


@pytest.mark.parametrize("guidance", [True, False])
def test_at_the_published_size_no_json_is_needed(tmp_path, guidance):
    models = published_models(guidance)
    for name, model in models.items():
        write_sparse(tmp_path / name / "model.safetensors", model)
    checkpoint = shardload.open_checkpoint(tmp_path)
    assert checkpoint.configs["scheduler"]["use_dynamic_shifting"] is guidance
    for name, model in models.items():
        inferred = dict(checkpoint.configs[name])
        for key in "_class_name", "architectures", "bos_token_id":
            inferred.pop(key, None)
        assert json.loads(json.dumps({k: getattr(model.config, k) for k in inferred})) == inferred
    if guidance:
        result = cli("plan", tmp_path, "--tp", 8, "--rank", 0, "--json")
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["tp_sizes"][-1] == 24


def test_the_bias_that_some_releases_drop_is_zero(exported, tmp_path):
    folder = shutil.copytree(exported[0] / "transformer", tmp_path / "transformer")
    arrays = {
        k: v for f in exported[0].glob("transformer/*.safetensors") for k, v in mx.load(f).items()
    }
    del arrays["norm_out.linear.bias"]
    with pytest.warns(UserWarning, match="norm_out.linear.bias"):
        model = shardload.from_pretrained(save(folder, arrays, 4, shards=2))
    assert model.norm_out.linear.bias.equal(torch.zeros(128, dtype=torch.bfloat16))


def test_copies_of_the_relative_bias_must_be_equal(tmp_path):
    table = mx.random.normal((32, 64), key=mx.random.key(0))
    first, expected = quantized(RELATIVE_BIAS.format(0), table, 8)
    for name, factor in ("equal", 1), ("different", 2):
        save(tmp_path / name, first | quantized(RELATIVE_BIAS.format(1), table * factor, 8)[0], 8)
    (value,) = shardload.open_checkpoint(tmp_path / "equal").values()
    assert_close(value.read(), expected)
    (value,) = shardload.open_checkpoint(tmp_path / "different").values()
    with pytest.raises(CheckpointError, match=r"block\.1.* differs"):
        value.read()


@pytest.mark.parametrize(
    ("level", "dropped", "message"),
    [
        (7, None, "quantization_level '7'"),
        (3, None, "does not fit its quantization_level 3"),
        (None, None, "does not fit its quantization_level None"),
        (4, "layer.scales", "'layer.scales' is missing"),
        (4, "layer.biases", "'layer.biases' is missing"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, level, dropped, message):
    arrays, _ = quantized("layer", mx.ones((4, 128)), 4)
    arrays.pop(dropped, None)
    with pytest.raises(CheckpointError, match=message):
        shardload.open_checkpoint(save(tmp_path, arrays, level))
