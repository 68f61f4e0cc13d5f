import copy
import json
import shutil
import subprocess
import sys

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
from safetensors.torch import load_file, save_file

import shardload
from doc_blocks import run_doc
from shardload import CheckpointError, ParallelGroup
from support import assert_close, cli, edit_json


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_image_equals_that_of_diffusers(ranks, flux_original, size):
    expected = draw(diffusers.FluxPipeline.from_pretrained(flux_original))
    assert expected.std() > 0.05
    for image in ranks.run(size, our_image, flux_original):
        assert_close(image, expected)


def unseeded_image(group, source):
    pipeline = shardload.from_pretrained(source, group=group, device="cpu")
    torch.manual_seed(group.rank)
    return draw(pipeline, seed=None)


@pytest.mark.parametrize("stochastic", [False, True])
def test_without_a_seed_all_ranks_take_the_noise_of_the_first(ranks, flux, stochastic):
    edit_json(flux / "scheduler/scheduler_config.json", stochastic_sampling=stochastic)
    reference = diffusers.FluxPipeline.from_pretrained(flux)
    torch.manual_seed(0)
    expected = draw(reference, seed=None)
    for image in ranks.run(2, unseeded_image, flux):
        assert_close(image, expected)


def image_of_own_pipeline(group, source, seeds):
    parts = reference_pipeline().components
    parts["transformer"] = shardload.from_pretrained(source, prefix="transformer", group=group)
    return draw(diffusers.FluxPipeline(**parts), seed=seeds[group.rank])


def test_a_lone_transformer_refuses_ranks_with_different_noise(ranks, flux_original):
    for image in ranks.run(2, image_of_own_pipeline, flux_original, (0, 0)):
        assert_close(image, draw(reference_pipeline()))
    for outcome in ranks.attempt(2, image_of_own_pipeline, flux_original, (0, 1)):
        assert "different latents" in str(outcome)


def test_a_split_pipeline_is_not_saved_and_a_whole_one_is(flux_original, tmp_path):
    split = shardload.from_pretrained(flux_original, group=ParallelGroup(0, 2), device="cpu")
    for method in (
        *(split.save_pretrained, split.load_lora_weights, split.text_encoder_2.save_pretrained),
        *(split.transformer.save_pretrained, split.transformer.fuse_qkv_projections),
    ):
        with pytest.raises(CheckpointError, match="split over 2 ranks"):
            method(tmp_path)
    assert not list(tmp_path.iterdir())
    split.vae.save_pretrained(tmp_path / "only the vae")
    shardload.from_pretrained(flux_original, device="cpu").save_pretrained(tmp_path)
    saved = diffusers.FluxPipeline.from_pretrained(tmp_path)
    assert_close(draw(saved), draw(reference_pipeline()))


def test_a_rank_holds_its_slices_and_whole_small_models(flux_original):
    pipeline = shardload.from_pretrained(flux_original, group=ParallelGroup(1, 2), device="cpu")
    assert type(pipeline) is diffusers.FluxPipeline
    held, whole = weights_of(pipeline), weights_of(reference_pipeline())
    name = "transformer.single_transformer_blocks.1.proj_out.weight"
    assert held[name].equal(torch.cat([whole[name][:, 32:64], whole[name][:, 192:320]], 1))
    name = "text_encoder_2.encoder.block.1.layer.0.SelfAttention.q.weight"
    assert held[name].equal(whole[name][32:])
    for name in whole:
        if name.startswith(("vae.", "text_encoder.")):
            assert held[name].equal(whole[name])


@pytest.mark.parametrize("component", MODELS)
def test_one_component_by_folder_or_by_prefix(flux_original, component):
    expected = getattr(reference_pipeline(), component)
    for model in (
        shardload.from_pretrained(flux_original / component),
        shardload.from_pretrained(flux_original, prefix=component),
        shardload.from_pretrained(shardload.open_checkpoint(flux_original).select(component)),
    ):
        assert type(model) is type(expected)
        assert_same_weights(model.state_dict(), expected.state_dict())


def test_an_ignored_component_is_not_opened(flux):
    shutil.rmtree(flux / "vae")
    with pytest.raises(CheckpointError, match="'vae' is missing or empty"):
        shardload.open_checkpoint(flux)
    pipeline = shardload.from_pretrained(flux, ignore=["vae", "tokenizer_2"])
    assert pipeline.vae is None and pipeline.tokenizer_2 is None
    assert {"vae", "tokenizer_2"} <= pipeline.load_report.skipped.keys()
    with pytest.raises(CheckpointError, match="no component"):
        shardload.open_checkpoint(flux, ignore="*")


def test_a_lost_config_needs_only_what_the_shapes_do_not_show(flux):
    for name in "model_index.json", "transformer/config.json", "text_encoder_2/config.json":
        (flux / name).unlink()
    (flux / "tokenizer/tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"axes_dims_rope.*transformer/config\.json"):
        shardload.from_pretrained(flux)
    (flux / "transformer/config.json").write_text('{"axes_dims_rope": [4, 6, 6]}')
    assert_close(our_image(None, flux), draw(reference_pipeline()))


def test_each_component_has_one_variant(flux):
    halved = copy.deepcopy(reference_pipeline()).to(torch.float16)
    halved.transformer.save_pretrained(flux / "transformer", variant="fp16", max_shard_size="200KB")
    halved.text_encoder.save_pretrained(flux / "text_encoder", variant="fp16")
    (flux / "flux1-dev.safetensors").write_text("BFL's copy, which is never opened")

    def dtypes(**options):
        checkpoint = shardload.open_checkpoint(flux, **options)
        assert ("ignored_file", "flux1-dev.safetensors") in {note[:2] for note in checkpoint.notes}
        return {(name.partition(".")[0], value.dtype) for name, value in checkpoint.items()}

    assert dtypes() == {(component, torch.float32) for component in MODELS}
    assert dtypes(variant="fp16") == {
        ("transformer", torch.float16),
        ("text_encoder", torch.float16),
        ("text_encoder_2", torch.float32),
        ("vae", torch.float32),
    }
    with pytest.raises(CheckpointError, match="bf16"):
        shardload.open_checkpoint(flux, variant="bf16")


def test_the_hub_sends_only_what_is_asked_for(flux, hub):
    reference_pipeline().vae.save_pretrained(flux / "vae", variant="fp16")
    (flux / "flux1-dev.safetensors").write_text("BFL's copy")
    hub.push("someone/flux", flux)

    def downloads():
        names = {download.name for download in hub.downloads if not download.ranged}
        hub.downloads.clear()
        return {name for name in names if not name.endswith(("config.json", "index.json"))}

    assert cli("plan", "someone/flux").returncode == 0
    assert downloads() == set()
    shardload.from_pretrained("someone/flux", prefix="text_encoder")
    assert downloads() == {"text_encoder/model.safetensors"}
    assert_close(our_image(None, "someone/flux"), draw(reference_pipeline()))
    assert downloads() == {
        "transformer/diffusion_pytorch_model.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
        "text_encoder_2/model.safetensors",
        "tokenizer/tokenizer.json",
        "tokenizer_2/tokenizer.json",
    }
    hub.requests.clear()
    assert_close(our_image(None, "someone/flux", local_files_only=True), draw(reference_pipeline()))
    assert hub.requests == []


def test_the_example_of_the_docs(flux_original, tmp_path):
    run_doc("guides/flux.md", "Drawing an image", cwd=tmp_path, source=flux_original, size=16)
    assert (tmp_path / "fox.png").read_bytes().startswith(b"\x89PNG")


def test_clip_as_older_transformers_saved_it(flux):
    path = flux / "text_encoder/model.safetensors"
    tensors = {f"text_model.{k.removeprefix('text_model.')}": v for k, v in load_file(path).items()}
    save_file({**tensors, "text_model.embeddings.position_ids": torch.arange(77)[None]}, path)
    assert_close(our_image(None, flux), draw(reference_pipeline()))


def test_half_precision_equals_that_of_diffusers(flux_original):
    reference = diffusers.FluxPipeline.from_pretrained(flux_original, dtype=torch.bfloat16)
    assert our_image(None, flux_original, dtype="bf16").equal(draw(reference))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"vae": ["os", "system"]}, "'vae' is a 'system'; supported is"),
        ("model_index.json", {"../vae": ["diffusers", "AutoencoderKL"]}, "'../vae'.* is not"),
        ("model_index.json", {"_class_name": "FluxFillPipeline"}, "FluxFillPipeline"),
        ("transformer/config.json", {"num_layers": 3}, "transformer_blocks.2.* is missing"),
        ("transformer/config.json", {"num_layers": 10**8}, "at most"),
        ("transformer/config.json", {"guidance_embeds": "false"}, "true or false"),
        ("transformer/config.json", {"axes_dims_rope": [4, 4, 4]}, "axes_dims_rope"),
        ("vae/config.json", {"norm_num_groups": 7}, "(?s)config of .*vae.*'norm_num_groups' is 7"),
        ("transformer/config.json", {"rope_theta": 500}, "'rope_theta' .* would ignore it"),
        ("vae/config.json", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("scheduler/scheduler_config.json", {"shift": "three"}, "'shift' is 'three'"),
    ],
)
def test_a_wrong_config_is_refused(flux, file, changes, message):
    edit_json(flux / file, **changes)
    with pytest.raises(CheckpointError, match=message):
        shardload.from_pretrained(flux)


def test_a_null_number_of_the_scheduler_is_refused(flux):
    path = flux / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_shift": None}))
    with pytest.raises(CheckpointError, match=r"'max_shift' .* 1\.15"):
        shardload.from_pretrained(flux)


def test_a_tokenizer_without_its_vocabulary_is_refused(flux):
    (flux / "tokenizer_2/tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="tokenizer_2 has no vocabulary"):
        shardload.from_pretrained(flux)


def test_load_and_plan_agree(flux_original):
    loaded = json.loads(cli("load", flux_original, "--json").stdout)["ranks"][0]
    planned = json.loads(cli("plan", flux_original, "--json").stdout)
    assert planned["ranks"][0]["bytes_held"] == loaded["bytes_held"]
    assert planned["tp_sizes"] == [1, 2, 3, 4]
    split = json.loads(cli("plan", flux_original, "--tp", 2, "--json").stdout)
    assert all(rank["bytes_held"] < 0.9 * loaded["bytes_held"] for rank in split["ranks"])


def test_inspect_lists_every_component_without_torch(flux_original):
    script = (
        "import atexit, sys; from shardload.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", script, "inspect", flux_original, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    summary = json.loads(result.stdout)
    assert summary["model_type"] == "FluxPipeline"
    assert {name.partition(".")[0] for name in summary["tensors"]} == set(MODELS)
    assert result.stderr.strip() == "False"


def test_inspect_names_the_quantization_of_a_component(flux):
    edit_json(flux / "transformer/config.json", quantization_config={"quant_method": "gguf"})
    assert json.loads(cli("inspect", flux, "--json").stdout)["quantization"] == "gguf"


def test_verify_takes_the_digests_of_every_folder_from_the_root(flux):
    names = [path.relative_to(flux) for path in flux.rglob("*") if path.is_file()]
    (flux / "SHA256SUMS").write_bytes(subprocess.check_output(["sha256sum", *names], cwd=flux))
    edit_json(flux / "scheduler/scheduler_config.json", shift=9.0)
    verdict = json.loads(cli("verify", flux, "--json").stdout)
    assert (len(verdict["files"]), verdict["unchecked"]) == (len(names), [])
    assert [text.split()[0] for text in verdict["problems"]] == [
        str(flux / "scheduler/scheduler_config.json")
    ]
    for arguments in [flux / "vae"], [flux, "--prefix", "vae"]:
        verdict = json.loads(cli("verify", *arguments, "--json").stdout)
        assert ([file["matches"] for file in verdict["files"]], verdict["unchecked"]) == (
            [True, True],
            [],
        )


def test_convert_writes_a_folder_that_diffusers_loads(flux_original, tmp_path):
    result = cli("convert", flux_original, "--output", tmp_path / "half", "--dtype", "bf16")
    assert result.returncode == 0, result.stderr
    written = diffusers.FluxPipeline.from_pretrained(tmp_path / "half", dtype=torch.float32)
    expected = {k: v.bfloat16().float() for k, v in weights_of(reference_pipeline()).items()}
    assert_same_weights(weights_of(written), expected)
    torch.testing.assert_close(draw(written), draw(reference_pipeline()), atol=0.05, rtol=0)


def test_convert_writes_one_component_or_leaves_one_out(flux_original, tmp_path):
    cli("convert", flux_original, "--output", tmp_path / "vae", "--prefix", "vae")
    vae = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae")
    assert_same_weights(vae.state_dict(), reference_pipeline().vae.state_dict())
    cli("convert", flux_original, "--output", tmp_path / "rest", "--ignore", "vae")
    assert json.loads((tmp_path / "rest/model_index.json").read_text())["vae"] == [None, None]
    assert shardload.from_pretrained(tmp_path / "rest").vae is None


def test_convert_takes_other_pipelines_too(tmp_path):
    unet = diffusers.UNet2DModel(
        block_out_channels=(4, 4, 4, 4), norm_num_groups=2, attention_head_dim=2
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(7)).save_pretrained(tmp_path / "ddpm")
    cli("convert", tmp_path / "ddpm", "--output", tmp_path / "out")
    written = diffusers.DDPMPipeline.from_pretrained(tmp_path / "out")
    assert_same_weights(written.unet.state_dict(), unet.state_dict())
    assert written.scheduler.config.num_train_timesteps == 7
