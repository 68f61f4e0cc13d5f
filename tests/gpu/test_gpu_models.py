"""Whole models on a real GPU, against transformers on the CPU."""

import importlib.util
import json

import pytest
import torch

import shardload
from shardload.parallel import flash
from shardload.parallel.attention import attend
from shardload.parallel.kv_cache import Batch, CachedSequence, KVCache
from support import TOKENS, assert_close, cli_process, reference_logits, tiny_model

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def saved(request, tmp_path_factory):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    reference = tiny_model(request.param, **(experts if "moe" in request.param else {}))
    folder = tmp_path_factory.mktemp(request.param)
    reference.save_pretrained(folder)
    return folder, reference


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("rank", "size"), [(0, 1), (1, 2), (2, 3)])
def test_weights_equal_those_loaded_to_the_cpu(saved, rank, size, dtype):
    options = {"group": shardload.ParallelGroup(rank, size), "dtype": dtype}
    actual = shardload.from_pretrained(saved[0], device=GPU, **options).state_dict()
    expected = shardload.from_pretrained(saved[0], device="cpu", **options).state_dict()
    assert {tensor.device for tensor in actual.values()} == {GPU}
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_device=False)


def gpu_logits(group, folder):
    return shardload.from_pretrained(folder, group=group, device=GPU)(torch.tensor(TOKENS)).cpu()


def test_logits(saved):
    assert_close(gpu_logits(None, saved[0]), reference_logits(saved[1]))


def test_two_gloo_ranks_share_one_gpu(saved, ranks):
    for logits in ranks.run(2, gpu_logits, saved[0]):
        assert_close(logits, reference_logits(saved[1]))


@pytest.mark.parametrize("tp", [1, 2], ids=["alone", "NCCL"])
def test_generating_from_the_command_line(llama_original, llama_reference, tp):
    if torch.cuda.device_count() < tp:
        pytest.skip("needs two GPUs")
    prompt = ("--token-ids", ",".join(map(str, TOKENS)), "--max-tokens", 8)
    result = cli_process(
        "generate", llama_original, *prompt, "--tp", tp, "--device", "cuda", "--json"
    )
    assert result.returncode == 0, result.stderr
    new = json.loads(result.stdout)["token_ids"]
    logits = reference_logits(llama_reference, TOKENS + new)[len(TOKENS) - 1 : -1]
    assert len(new) == 8 and new == logits.argmax(-1).tolist()


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["SDPA", "flash-attn"])
def test_attention_equals_float32_on_the_cpu(monkeypatch, backend, dtype, window):
    if backend == "SDPA":
        monkeypatch.setattr(flash, "obstacle", lambda *_: "the test asks for SDPA")
    elif importlib.util.find_spec("flash_attn_2_cuda") is None:
        pytest.skip("flash-attn 2 is not installed")
    else:
        assert flash.obstacle(GPU, dtype, 64) is None

    def steps(like):
        generator = torch.Generator().manual_seed(0)
        cache, sequences = KVCache(1, 4, 2, 64, like), [CachedSequence(), CachedSequence()]
        cache.storage.fill_(torch.nan)  # Pages are not cleared, so nothing may read past the end.
        for counts in [(255, 3), (1, 1), (1, 1), (1, 260), (30, 1), (1, 1)]:
            fused = torch.randn(sum(counts), 12, 64, generator=generator).to(dtype).to(like)
            batch = Batch(counts, like.device, cache, sequences)
            yield attend(*fused.split([8, 2, 2], dim=1), batch, 0, window).float().cpu()

    actual, expected = steps(torch.empty(0, dtype=dtype, device=GPU)), steps(torch.empty(0))
    torch.testing.assert_close(list(actual), list(expected), atol=0.03, rtol=0.02)
