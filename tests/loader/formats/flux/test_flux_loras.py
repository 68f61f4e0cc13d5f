"""diffusers is the reference where it reads a dialect in full, and plain torch elsewhere."""

import copy
import json
import shutil

import diffusers
import peft
import pytest
import torch
from flux_support import assert_same_weights, draw, our_image, reference_pipeline, weights_of
from safetensors.torch import load_file, save_file

import shardload
from shardload import CheckpointError
from support import assert_close, cli, edit_json, randomise

WIDTH, RANK = 64, 4
QKV = ["attn.to_q", "attn.to_k", "attn.to_v"]
TEXT_QKV = ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]


def double(*modules):
    return [f"transformer.transformer_blocks.1.{module}" for module in modules]


def single(*modules):
    return [f"transformer.single_transformer_blocks.1.{module}" for module in modules]


BFL_BLOCKS = {
    "double_blocks.1.img_attn.qkv": double(*QKV),
    "double_blocks.1.txt_attn.qkv": double(*TEXT_QKV),
    "double_blocks.1.img_attn.proj": double("attn.to_out.0"),
    "double_blocks.1.txt_attn.proj": double("attn.to_add_out"),
    "double_blocks.1.img_mlp.0": double("ff.net.0.proj"),
    "double_blocks.1.img_mlp.2": double("ff.net.2"),
    "double_blocks.1.txt_mlp.0": double("ff_context.net.0.proj"),
    "double_blocks.1.txt_mlp.2": double("ff_context.net.2"),
    "double_blocks.1.img_mod.lin": double("norm1.linear"),
    "double_blocks.1.txt_mod.lin": double("norm1_context.linear"),
    "single_blocks.1.linear1": single(*QKV, "proj_mlp"),
    "single_blocks.1.linear2": single("proj_out"),
    "single_blocks.1.modulation.lin": single("norm.linear"),
}
BFL = BFL_BLOCKS | {
    "img_in": ["transformer.x_embedder"],
    "txt_in": ["transformer.context_embedder"],
    "final_layer.linear": ["transformer.proj_out"],
    "final_layer.adaLN_modulation.1": ["transformer.norm_out.linear"],
    **{
        f"{theirs}_in.{layer}_layer": [f"transformer.time_text_embed.{ours}_embedder.linear_{n}"]
        for theirs, ours in {"time": "timestep", "vector": "text", "guidance": "guidance"}.items()
        for layer, n in {"in": 1, "out": 2}.items()
    },
}
CLIP = {"text_model.encoder.layers.1.mlp.fc1": ["text_encoder.encoder.layers.1.mlp.fc1"]}
T5 = {
    module: [f"text_encoder_2.{module}"]
    for module in (
        "encoder.block.1.layer.0.SelfAttention.o",
        "encoder.block.0.layer.1.DenseReluDense.wi_0",
    )
}
XLABS = {
    "double_blocks.1.processor.qkv_lora1": double(*QKV),
    "double_blocks.1.processor.qkv_lora2": double(*TEXT_QKV),
    "double_blocks.1.processor.proj_lora1": double("attn.to_out.0"),
    "double_blocks.1.processor.proj_lora2": double("attn.to_add_out"),
    "single_blocks.1.processor.qkv_lora": single(*QKV),
    "single_blocks.1.processor.proj_lora": single("proj_out"),
}
MFLUX = {
    "transformer_blocks.1.ff.linear1": double("ff.net.0.proj"),
    "transformer_blocks.1.ff_context.linear2": double("ff_context.net.2"),
    "single_transformer_blocks.1.proj_out": single("proj_out"),
}
OWN = {name.removeprefix("transformer."): [name] for names in BFL.values() for name in names}


def named(prefix, modules, separator="."):
    return {prefix + name.replace(".", separator): targets for name, targets in modules.items()}


PEFT_PAIR, KOHYA_PAIR = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
# The modules, the suffixes of a pair, and alpha.
DIALECTS = {
    "diffusers": (
        named("transformer.", OWN) | named("text_encoder.", CLIP) | named("text_encoder_2.", T5),
        PEFT_PAIR,
        None,
    ),
    "kohya": (
        named("lora_unet_", BFL, "_") | named("lora_te1_", CLIP, "_") | named("lora_te3_", T5, "_"),
        KOHYA_PAIR,
        3,
    ),
    "onetrainer": (
        named("lora_transformer_", OWN, "_") | named("lora_te2_", T5, "_"),
        KOHYA_PAIR,
        1.5,
    ),
    "xlabs": (XLABS, ("down.weight", "up.weight"), None),
    "comfyui": (
        named("diffusion_model.", BFL)
        | named("text_encoders.clip_l.transformer.", CLIP)
        | named("text_encoders.t5xxl.transformer.", T5),
        KOHYA_PAIR,
        None,
    ),
    "bfl": (BFL, PEFT_PAIR, None),
    "fal": (named("base_model.model.", BFL), PEFT_PAIR, None),
    "mflux": (named("transformer.", MFLUX), ("lora_A", "lora_B"), None),
}


def base_weights():
    return {k.replace(".text_model.", "."): v for k, v in weights_of(reference_pipeline()).items()}


def loaded_weights(source, *adapters):
    pipeline = shardload.from_pretrained(source, adapters=adapters)
    return {k.replace(".text_model.", "."): v for k, v in weights_of(pipeline).items()}


def make_lora(modules, pair, alpha, seed=0):
    """The tensors of a LoRA, and what it adds to each weight."""
    generator, base = torch.Generator().manual_seed(seed), base_weights()
    tensors, deltas = {}, {}
    for module, targets in modules.items():
        shapes = [base[f"{target}.weight"].shape for target in targets]
        heights = [shape[0] for shape in shapes]
        down = 0.2 * torch.randn(RANK, shapes[0][1], generator=generator)
        up = 0.2 * torch.randn(sum(heights), RANK, generator=generator)
        tensors |= {f"{module}.{pair[0]}": down, f"{module}.{pair[1]}": up}
        delta = up @ down
        if alpha is not None:
            tensors[f"{module}.alpha"], delta = torch.tensor(alpha), delta * alpha / RANK
        if "adaLN" in module:
            delta = delta.roll(WIDTH, 0)
        deltas |= {f"{t}.weight": d for t, d in zip(targets, delta.split(heights), strict=True)}
    return tensors, deltas


def written(path, tensors, **metadata):
    save_file(tensors, path, metadata or None)
    return path


def merged(*scaled_deltas):
    weights = base_weights()
    for scale, deltas in scaled_deltas:
        weights |= {name: weights[name] + scale * delta for name, delta in deltas.items()}
    return weights


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_changes_exactly_its_weights(flux_original, tmp_path, dialect):
    tensors, deltas = make_lora(*DIALECTS[dialect])
    path = written(tmp_path / "lora.safetensors", tensors)
    assert_same_weights(loaded_weights(flux_original, f"{path}:0.7"), merged((0.7, deltas)), 1e-6)


def without_linear1(modules):
    """diffusers cuts that one at FLUX.1's own width."""
    return {name: targets for name, targets in modules.items() if "linear1" not in name}


@pytest.mark.parametrize(
    "dialect",
    [
        DIALECTS["xlabs"],
        (without_linear1(named("lora_unet_", BFL_BLOCKS, "_")), KOHYA_PAIR, 3.0),
        (without_linear1(named("diffusion_model.", BFL_BLOCKS)), KOHYA_PAIR, None),
        (named("transformer.", OWN), PEFT_PAIR, None),
    ],
    ids=["xlabs", "kohya", "comfyui", "diffusers"],
)
def test_the_image_equals_that_of_diffusers(flux_original, tmp_path, dialect):
    path = written(tmp_path / "lora.safetensors", make_lora(*dialect)[0])
    reference = copy.deepcopy(reference_pipeline())
    reference.load_lora_weights(path)
    assert (draw(reference) - draw(reference_pipeline())).abs().max() > 0.01
    assert_close(our_image(None, flux_original, adapters=[path]), draw(reference))


def test_the_expected_bfl_targets_are_those_of_diffusers():
    """It checks the reference of the other tests, including the swapped halves."""
    from diffusers.loaders.lora_conversion_utils import _convert_kohya_flux_lora_to_diffusers

    tensors, deltas = make_lora(without_linear1(named("lora_unet_", BFL, "_")), KOHYA_PAIR, None)
    converted = {
        key.removeprefix("transformer."): value  # It gives the prefix to the blocks only.
        for key, value in _convert_kohya_flux_lora_to_diffusers(tensors).items()
    }
    for name, delta in deltas.items():
        module = name.removeprefix("transformer.").removesuffix(".weight")
        down, up = (converted[f"{module}.{suffix}"] for suffix in PEFT_PAIR)
        assert_close(up @ down, delta)


def trained(model, **settings):
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    torch.manual_seed(0)
    model.add_adapter(config)
    return peft.get_peft_model_state_dict(model), config.to_dict()


def test_the_config_that_diffusers_saves_in_the_metadata(flux_original, tmp_path):
    reference = copy.deepcopy(reference_pipeline())
    transformer = trained(
        reference.transformer,
        r=4,
        lora_alpha=2,
        alpha_pattern={"to_k": 7},
        use_rslora=True,
        use_dora=True,
        target_modules=["to_q", "to_k", "proj_out"],
    )
    clip = trained(reference.text_encoder, r=2, lora_alpha=5, target_modules=["v_proj"])
    reference.save_lora_weights(
        tmp_path,
        transformer_lora_layers=transformer[0],
        transformer_lora_adapter_metadata=transformer[1],
        text_encoder_lora_layers=clip[0],
        text_encoder_lora_adapter_metadata=clip[1],
    )
    assert_close(our_image(None, flux_original, adapters=[tmp_path]), draw(reference))


def test_a_peft_folder_on_the_transformer_alone(flux_original, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(reference_pipeline().transformer), config)
    model.save_pretrained(tmp_path)
    ours = shardload.from_pretrained(flux_original / "transformer", adapters=[tmp_path])
    assert_same_weights(ours.state_dict(), model.merge_and_unload().state_dict(), 1e-6)


@pytest.fixture
def two_loras(tmp_path):
    """Arguments for two LoRAs with their scales, and a pipeline with both merged."""
    arguments, changes = [], []
    for seed, (dialect, scale) in enumerate({"kohya": 0.5, "xlabs": -0.25}.items()):
        tensors, deltas = make_lora(*DIALECTS[dialect], seed=seed)
        arguments.append(f"{written(tmp_path / f'{dialect}.safetensors', tensors)}:{scale}")
        changes.append((scale, deltas))
    reference, weights = copy.deepcopy(reference_pipeline()), merged(*changes)
    for name, tensor in weights_of(reference).items():
        tensor.copy_(weights[name.replace(".text_model.", ".")])
    return arguments, reference


def test_two_loras_on_three_ranks(ranks, flux_original, two_loras):
    adapters, reference = two_loras
    for image in ranks.run(3, our_image, flux_original, adapters=adapters):
        assert_close(image, draw(reference))


def test_merge_writes_a_folder_that_diffusers_loads(flux_original, tmp_path, two_loras):
    (first, second), reference = two_loras
    output = tmp_path / "merged"
    result = cli(
        "merge", flux_original, "--adapter", first, "--adapter", second, "--output", output
    )
    assert result.returncode == 0, result.stderr
    pipeline = diffusers.FluxPipeline.from_pretrained(output)
    assert_same_weights(weights_of(pipeline), weights_of(reference), 1e-6)
    assert_close(draw(pipeline), draw(reference))


def test_reload_swaps_the_loras_of_a_pipeline(flux_original, two_loras):
    adapters, reference = two_loras
    pipeline = shardload.from_pretrained(flux_original)
    shardload.reload(pipeline, flux_original, adapters=adapters)
    assert_close(draw(pipeline), draw(reference))
    shardload.reload(pipeline, flux_original)
    assert_same_weights(weights_of(pipeline), weights_of(reference_pipeline()))


def test_full_deltas_biases_and_norms(flux_original, tmp_path):
    tensors, deltas = make_lora({"single_blocks.1.linear1": single(*QKV, "proj_mlp")}, PEFT_PAIR, 2)
    torch.manual_seed(0)
    bias, shift, norm, scale = (torch.randn(size) for size in (7 * WIDTH, 2 * WIDTH, 16, 16))
    table = torch.randn(base_weights()["text_encoder_2.shared.weight"].shape)
    tensors |= {
        "single_blocks.1.linear1.lora_B.bias": bias,
        "diffusion_model.final_layer.adaLN_modulation.1.diff_b": shift,
        "diffusion_model.double_blocks.1.txt_attn.norm.key_norm.diff": norm,
        "single_blocks.1.norm.query_norm.scale": scale,
        "text_encoders.t5xxl.transformer.shared.diff": table,
    }
    parts = (bias * 2 / RANK).split([WIDTH, WIDTH, WIDTH, 4 * WIDTH])
    deltas |= {f"{m}.bias": part for m, part in zip(single(*QKV, "proj_mlp"), parts, strict=True)}
    deltas |= {
        "transformer.norm_out.linear.bias": shift.roll(WIDTH),
        double("attn.norm_added_k.weight")[0]: norm,
        "text_encoder_2.shared.weight": table,
        "text_encoder_2.encoder.embed_tokens.weight": table,
    }
    expected = merged((0.5, deltas)) | {single("attn.norm_q.weight")[0]: scale}
    path = written(tmp_path / "lora.safetensors", tensors)
    assert_same_weights(loaded_weights(flux_original, f"{path}:0.5"), expected, 1e-6)


def test_dora_of_a_fused_module(flux_original, tmp_path):
    module = "lora_unet_double_blocks_1_img_attn_qkv"
    tensors, deltas = make_lora({module: double(*QKV)}, KOHYA_PAIR, 2.0)
    lengths = tensors[f"{module}.dora_scale"] = torch.linspace(0.5, 2, 3 * WIDTH)[:, None]
    expected = merged((1, deltas))
    for name, part in zip(deltas, lengths.split(WIDTH), strict=True):
        expected[name] = part * torch.nn.functional.normalize(expected[name])
    path = written(tmp_path / "lora.safetensors", tensors)
    assert_same_weights(loaded_weights(flux_original, path), expected, 1e-6)


def test_onetrainers_dora_has_a_length_for_each_column(flux_original, tmp_path, ranks):
    names = double("attn.to_q", "attn.to_out.0", "ff.net.2")
    modules = {f"lora_{name.replace('.', '_')}": [name] for name in names}
    tensors, deltas = make_lora(modules, KOHYA_PAIR, 2.0)
    expected = merged((1, deltas))
    for module, name in zip(modules, deltas, strict=True):
        lengths = torch.linspace(0.5, 2, expected[name].shape[1])[None]
        tensors[f"{module}.dora_scale"] = lengths
        expected[name] = lengths * torch.nn.functional.normalize(expected[name], dim=0)
    path = written(tmp_path / "lora.safetensors", tensors)
    assert_same_weights(loaded_weights(flux_original, path), expected, 1e-6)
    whole = our_image(None, flux_original, adapters=[path])
    for image in ranks.run(2, our_image, flux_original, adapters=[path]):
        assert_close(image, whole)


def test_a_dev_lora_on_schnell_is_applied_as_in_diffusers(tmp_path):
    reference = copy.deepcopy(reference_pipeline())
    config = {**reference.transformer.config, "guidance_embeds": False}
    reference.transformer = diffusers.FluxTransformer2DModel.from_config(config)
    reference.save_pretrained(tmp_path / "schnell")
    strays = pair("transformer.time_text_embed.guidance_embedder.linear_2")
    shapes = pair(double("attn.to_q")[0]) | strays
    path = written(tmp_path / "lora.safetensors", {k: torch.randn(s) for k, s in shapes.items()})
    with pytest.warns(UserWarning, match="guidance are skipped"):
        ours = shardload.from_pretrained(tmp_path / "schnell/transformer", adapters=[path])
    assert ours.load_report.skipped.keys() == strays.keys()
    reference.load_lora_weights(load_file(path))
    reference.fuse_lora()
    reference.unload_lora_weights()
    assert_same_weights(ours.state_dict(), reference.transformer.state_dict(), 1e-5)


@pytest.mark.parametrize("component", ["", "transformer"])
def test_a_peft_folder_is_held_against_its_config(component, flux_original, tmp_path):
    def fresh():
        return copy.deepcopy(reference_pipeline().transformer)

    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"])
    randomise(peft.get_peft_model(fresh(), config)).save_pretrained(tmp_path)
    expected = peft.PeftModel.from_pretrained(fresh(), tmp_path).merge_and_unload()
    ours = shardload.from_pretrained(flux_original / component, adapters=[tmp_path])
    ours = ours if component else ours.transformer
    assert_same_weights(ours.state_dict(), expected.state_dict(), 1e-6)
    for targets, message in [
        (["to_v"], "does not ask for .*to_q"),
        (["to_q", "to_k", "to_v"], "promises a LoRA for .*to_k"),
    ]:
        edit_json(tmp_path / "adapter_config.json", target_modules=targets)
        with pytest.raises(CheckpointError, match=message):
            shardload.from_pretrained(flux_original / component, adapters=[tmp_path])


def test_an_adapter_in_a_components_folder_must_be_named(flux_original, tmp_path):
    base = shutil.copytree(flux_original, tmp_path / "base")
    transformer = copy.deepcopy(reference_pipeline().transformer)
    tuned = peft.get_peft_model(transformer, peft.LoraConfig(r=2, target_modules=["to_q"]))
    tuned.save_pretrained(inner := base / "transformer")
    for options in {}, {"prefix": "transformer"}:
        with pytest.raises(CheckpointError, match=f"merged already.* --adapter {inner} "):
            shardload.from_pretrained(base, **options)
        shardload.from_pretrained(base, adapters=[inner], **options)
    shardload.from_pretrained(shardload.open_checkpoint(base).select("vae"))


def test_keys_without_a_place_may_be_left_out(flux_original, tmp_path):
    tensors, deltas = make_lora(*DIALECTS["kohya"])
    path = written(tmp_path / "lora.safetensors", tensors | {"emb_params": torch.ones(1, WIDTH)})
    adapter = shardload.open_checkpoint(path).ignore("emb_params")
    assert_same_weights(loaded_weights(flux_original, adapter), merged((1, deltas)), 1e-6)


def test_a_given_alpha_applies_where_the_file_has_none(flux_original, tmp_path):
    tensors, deltas = make_lora(*DIALECTS["xlabs"])
    adapter = shardload.Adapter(written(tmp_path / "lora.safetensors", tensors), alpha=RANK / 2)
    assert_same_weights(loaded_weights(flux_original, adapter), merged((0.5, deltas)), 1e-6)


@pytest.mark.parametrize("component", ["transformer", "text_encoder_2"])
def test_keys_for_other_components_are_reported(flux_original, tmp_path, component):
    tensors, deltas = make_lora(*DIALECTS["kohya"])
    path = written(tmp_path / "lora.safetensors", tensors)
    with pytest.warns(UserWarning, match="keys for the text_encoder are skipped"):
        model = shardload.from_pretrained(flux_original / component, adapters=[path])
    own = "lora_unet_" if component == "transformer" else "lora_te3_"
    assert model.load_report.skipped.keys() == {key for key in tensors if not key.startswith(own)}
    expected = merged((1, deltas))
    for name, tensor in model.state_dict().items():
        assert_close(tensor, expected[f"{component}.{name}"])


FUSED = "double_blocks.0.img_attn.qkv"


def pair(module, outputs=WIDTH, inputs=WIDTH):
    return {f"{module}.lora_A.weight": (RANK, inputs), f"{module}.lora_B.weight": (outputs, RANK)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (pair("lora_te1_text_model_layers_9_fc1"), "matches nothing in the text_encoder.*another"),
        (pair("transformer.transformer_blocks.7.attn.to_q"), "blocks.7.*matches nothing.*ignore"),
        ({"emb_params": (1, WIDTH)}, "emb_params.* no known LoRA format.*ignore"),
        (pair("double_blocks.0.img_attn.qkv", outputs=4 * WIDTH), "192 rows"),
        (pair("double_blocks.0.img_attn.proj", inputs=32), "does not fit"),
        (pair("transformer.transformer_blocks.1.attn.to_q"), "both change"),
        (pair("img_in", inputs=32), "control image"),
        ({"txt_in.lora_A.weight": (RANK, WIDTH)}, "has no up matrix"),
        (pair("txt_in") | {"txt_in.alpha": (2,)}, "one finite number"),
        (pair("txt_in") | {"txt_in.dora_scale": (1, 3)}, "does not fit"),
        (pair(FUSED, 3 * WIDTH) | {f"{FUSED}.dora_scale": (1, WIDTH)}, "inputs of a fused module"),
        ({"lora_unet_txt_in.lokr_w1": (4, 4)}, "LyCORIS"),
        (pair("txt_in") | {"txt_in.lora_mid.weight": (RANK, RANK)}, "lora_mid.* no known LoRA"),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused(flux_original, tmp_path, shapes, message):
    tensors = make_lora(*DIALECTS["xlabs"])[0] | {k: torch.ones(s) for k, s in shapes.items()}
    path = written(tmp_path / "lora.safetensors", tensors)
    with pytest.raises(CheckpointError, match=message):
        shardload.from_pretrained(flux_original, adapters=[path])


def test_plan_counts_the_bytes_of_a_lora(flux_original, two_loras):
    def bytes_read(*arguments):
        result = cli("plan", flux_original, "--json", *arguments)
        return json.loads(result.stdout)["ranks"][0]["bytes_read"]

    assert bytes_read("--adapter", two_loras[0][0]) > bytes_read()
