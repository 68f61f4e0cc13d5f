"""Models of transformers as they are used: built, run, reloaded and quantized."""

import importlib.util
import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardload
from quantized_models import to_fp8
from shardload.loader.reload import stage_reload
from shardload.parallel.models.general import config as general_config
from shrunk_models import PROMPT, shrunk_config, shrunk_model
from support import assert_close, edit_json, randomise, reference_logits


def logits_after_each(group, first, second, how):
    model = shardload.from_pretrained(first, group=group, device="cpu")
    if how == "staged":  # Before the weights were first rescaled.
        staged = stage_reload(model, second)
    results = [reference_logits(model, PROMPT)]
    if how == "staged":
        staged.commit()
    else:
        getattr(shardload, how)(model, second)
    results.append(reference_logits(model, PROMPT))
    shardload.reload(model, second)
    return [*results, reference_logits(model, PROMPT)]


@pytest.mark.parametrize("how", ["reload", "staged", "load_model"])
def test_rwkv_is_loaded_again_after_it_has_rescaled_its_weights(ranks, tmp_path, how):
    from transformers import RwkvForCausalLM

    (config := shrunk_config("rwkv")).rescale_every = 1
    expected = []
    for seed in (0, 1):
        (model := randomise(RwkvForCausalLM(config), seed=seed)).save_pretrained(
            tmp_path / str(seed)
        )
        expected.append(reference_logits(model.eval(), PROMPT))
    for results in ranks.run(2, logits_after_each, tmp_path / "0", tmp_path / "1", how):
        torch.testing.assert_close(results, [*expected, expected[1]], atol=1e-4, rtol=1e-4)


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers asks the Hub for. No request is made."""
    import kernels
    from transformers.integrations import hub_kernels

    names = []
    for module, name in ((kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")):
        monkeypatch.setattr(module, name, lambda repo, **_: names.append(repo) or 1 / 0)
    return names


def test_building_rwkv_beside_a_gpu_fetches_no_kernel(tmp_path, monkeypatch, fetched):
    from transformers.models.rwkv import modeling_rwkv

    (reference := shrunk_model("rwkv")).save_pretrained(tmp_path)
    for check in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    shardload.from_pretrained(tmp_path, device="cpu")
    assert not fetched
    type(reference)(reference.config)
    assert fetched


def test_importing_gpt_neo_fetches_no_kernel(monkeypatch, fetched):
    from transformers.utils import import_utils

    class Importing:
        """Runs the module each time, as the first use of its class does."""

        def __getattr__(self, name):
            import_utils.is_flash_attn_2_available.cache_clear()
            spec = importlib.util.find_spec("transformers.models.gpt_neo.modeling_gpt_neo")
            monkeypatch.setitem(
                sys.modules, spec.name, module := importlib.util.module_from_spec(spec)
            )
            spec.loader.exec_module(module)
            return getattr(module, name)

    monkeypatch.setattr(general_config, "transformers", Importing())
    general_config.read_config({"model_type": "gpt_neo"}, "a test")
    assert not fetched
    assert Importing().GPTNeoForCausalLM
    assert fetched


def bytes_of_swaps(group, base, adapters, whole):
    model = shardload.from_pretrained(
        base, group=group, device="cpu", adapters=adapters[:1], expert_parallel=whole
    )
    swaps = (adapters[1:], [], adapters[:1])
    read = [shardload.reload(model, base, adapters=each).bytes_read for each in swaps]
    fresh = shardload.from_pretrained(base, device="cpu", group=group, adapters=adapters[:1])
    return read, reference_logits(model, PROMPT), reference_logits(fresh, PROMPT)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_an_esft_swap_on_deepseek_reads_only_those_experts(ranks, tmp_path, stacked, whole):
    model = shrunk_model("deepseek_v2")
    model.save_pretrained(tmp_path / "base", save_original_format=not stacked)
    _, hidden, width = model.model.layers[1].mlp.experts.down_proj.shape
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    adapters = [tmp_path / "2", tmp_path / "7"]
    for folder in adapters:
        folder.mkdir()
        stem = f"model.layers.1.mlp.experts.{folder.name}"
        tensors = {f"{stem}.{part}_proj.weight": torch.randn(s) for part, s in shapes.items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "expert_cfg.json").write_text(json.dumps({"experts": {"1": [int(folder.name)]}}))
    results = ranks.run(2, bytes_of_swaps, tmp_path / "base", adapters, whole)
    expert = 3 * width * hidden * 4
    totals = [sum(each) for each in zip(*(read for read, *_ in results), strict=True)]
    assert totals == [2 * expert, expert, expert]
    for _, swapped, fresh in results:
        assert_close(swapped, fresh)


def logits_of_folder(group, folder, **options):
    model = shardload.from_pretrained(folder, group=group, device="cpu", **options)
    return reference_logits(model, PROMPT)


@pytest.mark.parametrize("quantized", ["dequantize", "packed"])
@pytest.mark.parametrize(("kind", "nested"), [("mistral3", False), ("kimi_k25", True)])
def test_a_quantized_image_text_model(ranks, tmp_path, kind, nested, quantized):
    (model := shrunk_model(kind, "image-text")).save_pretrained(tmp_path)
    plain, stored = (load_file(tmp_path / "model.safetensors") for _ in range(2))
    layers = [n for n in plain if "language_model" in n and n.endswith("_proj.weight")]
    assert layers
    for name in layers:
        stored[name], stored[f"{name}_scale_inv"], plain[name] = to_fp8(plain[name], (8, 8))
    save_file(plain, tmp_path / "model.safetensors")
    reference = type(model).from_pretrained(tmp_path, experts_implementation="eager")
    expected = reference_logits(reference, PROMPT)
    (tmp_path / "model.safetensors").unlink()
    save_file(stored, tmp_path / "model.safetensors")
    stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", **{"text_config": text | stated} if nested else stated)
    for logits in ranks.run(2, logits_of_folder, tmp_path, quantized=quantized):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
