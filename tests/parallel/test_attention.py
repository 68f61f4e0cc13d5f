"""Both kinds of attention against transformers, and the choice between them."""

import ast
import importlib.machinery
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import flash_stand_in
import shardload
from meta_device import OneDevice, require_one_device
from shardload.parallel import flash
from shardload.parallel.attention import attend, attention_backend
from shardload.parallel.kv_cache import Batch, CachedSequence
from support import assert_close, reference_logits, tiny_model

GPU = torch.device("cuda", 0)
FUNCTIONS = ("flash_attn_varlen_func", "flash_attn_with_kvcache")


@pytest.fixture(scope="module", params=[None, 5], ids=["whole", "window"])
def mistral(request, tmp_path_factory):
    folder, reference = (
        tmp_path_factory.mktemp("mistral"),
        tiny_model("mistral", sliding_window=request.param),
    )
    reference.save_pretrained(folder)
    return folder, reference


def use_flash(monkeypatch, library):
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    monkeypatch.setattr(flash, "obstacle", lambda *_: None)


@pytest.mark.parametrize("backend", ["SDPA", "flash-attn 2.stand-in"])
def test_prefill_decoding_and_mixtures(mistral, monkeypatch, backend):
    library = mock.Mock(wraps=flash_stand_in, __version__=flash_stand_in.__version__)
    if backend != "SDPA":
        use_flash(monkeypatch, library)
    folder, reference = mistral
    model = shardload.from_pretrained(folder, device="cpu")
    assert model.load_report.backends["attention"] == backend
    texts = torch.randint(37, (2, 300), generator=torch.Generator().manual_seed(0))
    expected = [reference_logits(reference, text) for text in texts.tolist()]
    assert_close(model(texts), torch.stack(expected))

    cache, sequences = model.new_cache(4), [CachedSequence(), CachedSequence()]
    cache.storage.fill_(torch.nan)
    for counts in [(255, 3), (1, 1), (1, 1), (1, 260), (30, 1), (1, 1)]:
        starts = [sequence.length for sequence in sequences]
        new = [text[a : a + n].tolist() for text, a, n in zip(texts, starts, counts, strict=True)]
        last = [logits[a + n - 1] for logits, a, n in zip(expected, starts, counts, strict=True)]
        assert_close(model.step(new, cache, sequences), torch.stack(last))
    assert all(getattr(library, name).called == (backend != "SDPA") for name in FUNCTIONS)


def test_the_stand_in_has_the_real_signatures():
    """It reads the source, so an unpacked source archive on the path will do."""
    spec = importlib.machinery.PathFinder.find_spec("flash_attn")
    if spec is None or spec.origin is None:
        pytest.skip("flash-attn 2 is not installed")

    def signatures(source):
        return {
            node.name: ([a.arg for a in node.args.args], list(map(ast.dump, node.args.defaults)))
            for node in ast.parse(source).body
            if getattr(node, "name", None) in FUNCTIONS
        }

    real = signatures(Path(spec.origin).with_name("flash_attn_interface.py").read_text())
    assert len(real) == 2 and signatures(inspect.getsource(flash_stand_in)) == real


@pytest.fixture
def gpu(monkeypatch):
    """An A100 with flash-attn, whose tensors are on the CPU."""
    capability = mock.Mock(return_value=(8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)
    try_out = flash._try_out
    monkeypatch.setattr(flash, "_try_out", lambda _, *rest: try_out(torch.device("cpu"), *rest))
    flash.obstacle.cache_clear()
    yield capability
    flash.obstacle.cache_clear()


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "expected"),
    [
        ((8, 0), torch.bfloat16, 128, "flash-attn 2.stand-in"),
        ((9, 0), torch.float16, 256, "flash-attn 2.stand-in"),
        ((7, 5), torch.float16, 128, "SDPA, because flash-attn needs an Ampere GPU"),
        ((8, 0), torch.float32, 128, "SDPA, because flash-attn needs float16 or bfloat16"),
        ((8, 0), torch.bfloat16, 100, "SDPA, because flash-attn needs a head size"),
        ((8, 0), torch.bfloat16, 512, "SDPA, because flash-attn needs a head size"),
    ],
)
def test_the_user_learns_which_runs(gpu, capability, dtype, head_size, expected):
    gpu.return_value = capability
    assert attention_backend(GPU, dtype, head_size).startswith(expected)


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        (None, "flash-attn 2 is not installed"),
        (SimpleNamespace(cute=None), "flash-attn 2 is not installed"),
        (
            mock.Mock(**{"flash_attn_varlen_func.side_effect": RuntimeError("no kernel\nimage")}),
            "flash-attn does not work here: RuntimeError: no kernel image",
        ),
    ],
    ids=["absent", "version 4", "built for other GPUs"],
)
def test_an_unusable_flash_attn_means_sdpa(gpu, monkeypatch, library, reason):
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    assert attention_backend(GPU, torch.bfloat16, 64) == f"SDPA, because {reason}"


@pytest.mark.parametrize(
    ("capability", "dtype", "window", "key_heads"),
    [
        ((8, 0), torch.float16, None, 2),
        ((7, 5), torch.float16, None, 6),
        ((8, 0), torch.float32, None, 6),
        ((8, 0), torch.float16, 3, 6),
    ],
)
def test_sdpa_on_a_gpu_gets_heads_that_a_fused_kernel_takes(
    gpu, capability, dtype, window, key_heads
):
    gpu.return_value = capability
    fused = torch.randn(5, 10, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    arguments = (*fused.split([6, 2, 2], dim=1), Batch([5], fused.device), 0, window)
    expected, sdpa = attend(*arguments), torch.nn.functional.scaled_dot_product_attention
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as spy,
    ):
        torch.testing.assert_close(attend(*arguments), expected)
    assert spy.call_args.args[1].shape[1] == key_heads


@pytest.mark.parametrize("backend", ["SDPA", "flash-attn"])
def test_no_tensor_is_left_on_the_cpu(mistral, monkeypatch, backend):
    def shape_only(query, *args, **kwargs):
        require_one_device("flash-attn", query, *args, **kwargs)
        return torch.empty_like(query)

    model = shardload.from_pretrained(mistral[0], device="cpu").to("meta")
    if backend != "SDPA":
        use_flash(monkeypatch, SimpleNamespace(**dict.fromkeys(FUNCTIONS, shape_only)))
    with OneDevice():
        assert model(torch.tensor([[1, 2, 3]] * 2)).is_meta
        cache, sequences = model.new_cache(2), [CachedSequence(), CachedSequence()]
        for tokens in ([[1] * 9, [2]], [[3], [4]], [[5, 6], [7]]):
            assert model.step(tokens, cache, sequences).is_meta
        with pytest.raises(AssertionError):
            model.lm_head.weight[torch.tensor([1, 2])]
