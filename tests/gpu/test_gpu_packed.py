"""Packed models on a GPU, against the values that their files stand for."""

import pytest
import torch
from gpu_support import GPU, real_gpu

import shardload
from packed_models import FORMATS, packable_model, save_packed
from scheme_cases import assert_equal, assert_products, kernels_of, some_block, weight_in
from shardload.loader.transfer.cuda.launcher import launcher_for
from support import TOKENS, reference_logits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["gptq", "awq", "gptq-3", "nvfp4", "nf4", "bitsandbytes-int8"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_packed_logits_before_and_after_a_reload(tmp_path, name, dtype, tolerance):
    folders = [tmp_path / "first", tmp_path / "second"]
    references = [save_packed(packable_model(), f, name, seed) for seed, f in enumerate(folders)]
    model = shardload.from_pretrained(folders[0], device=GPU, dtype=dtype, quantized="packed")
    for folder, reference in zip(folders, references, strict=True):
        shardload.reload(model, folder)
        found, expected = model(torch.tensor(TOKENS, device=GPU)), reference_logits(reference)
        assert (found.cpu() - expected).norm() < tolerance * expected.norm()


@torch.inference_mode()
def test_a_packed_load_in_inference_mode(tmp_path):
    expected = reference_logits(save_packed(packable_model(), tmp_path, "gptq"))
    model = shardload.from_pretrained(tmp_path, device=GPU, dtype="float32", quantized="packed")
    found = model.to(GPU)(torch.tensor(TOKENS, device=GPU))
    assert (found.cpu() - expected).norm() < 1e-3 * expected.norm()


@real_gpu
@pytest.mark.parametrize("scheme", [*FORMATS, "Q4_K", "Q6_K", "Q5_0"])
def test_triton_expands_and_multiplies_each_scheme(scheme):
    launcher_for(torch.device(GPU)).compile_now()
    value, expected = some_block(*weight_in(scheme, 96, 320), seed=4)
    kernels, generator = kernels_of(value, GPU), torch.Generator().manual_seed(0)
    target = torch.empty(value.shape, device=GPU)
    assert kernels.expand(target)
    assert_equal(target, expected)
    assert_products(kernels, expected, torch.bfloat16, 3, generator, GPU, tolerance=1e-2)
