"""Whole models on a real GPU, against transformers on the CPU."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from benchmarks import checkpoints
from gpu_support import GPU, real_gpu
from safetensors.torch import load_file, save_file

import shardload
from adapter_support import logits_of, train
from shardload.loader.reload import stage_reload
from shardload.parallel import flash
from shardload.parallel.attention import attend
from shardload.parallel.kv_cache import Batch, CachedSequence, KVCache
from support import TOKENS, assert_close, cli_process, randomise, reference_logits, tiny_model

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("precision", ["highest", "high"], ids=["float32", "TF32"])
def test_dequantizing_and_merging(tmp_path, precision):
    pytest.importorskip("compressed_tensors")
    from quantized_models import ASYMMETRIC, FP8, INT4, groups_of, save_quantized, scheme

    blocks = FP8 | {"strategy": "block", "block_structure": [7, 12]}
    dense = save_quantized(
        tiny_model("qwen3", intermediate_size=48),
        tmp_path / "base",
        scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized", ["re:.*self_attn.*_proj"]),
        scheme(blocks, "naive-quantized", ["re:.*mlp.*_proj"]),
    )
    reference = train(dense, tmp_path / "dora", use_dora=True)
    torch.set_float32_matmul_precision(precision)
    try:
        model = shardload.from_pretrained(
            tmp_path / "base", adapters=[tmp_path / "dora"], device=GPU
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(model(torch.tensor(TOKENS)).cpu(), logits_of(reference))


def test_a_merge_that_overflows_is_refused(llama_original, llama_reference, tmp_path):
    train(llama_reference, tmp_path, lora_alpha=10**8)
    with pytest.raises(shardload.CheckpointError, match="too large for float16"):
        shardload.from_pretrained(llama_original, adapters=[tmp_path], device=GPU, dtype="float16")


def test_a_reload(llama_original, llama_reference, tmp_path):
    reference = train(llama_reference, tmp_path)
    model = shardload.from_pretrained(llama_original, device=GPU)
    shardload.reload(model, llama_original, adapters=[tmp_path])
    assert_close(model(torch.tensor(TOKENS)).cpu(), logits_of(reference))


@pytest.mark.parametrize("size", [1, 2])
def test_fp8_with_a_lora_equals_that_on_the_cpu(tmp_path, size):
    config = checkpoints.DENSE | checkpoints.SMALL
    base = checkpoints.write_checkpoint(tmp_path / "base", config | checkpoints.FP8)
    options = {"group": shardload.ParallelGroup(size - 1, size), "dtype": "float32"}
    for adapters in ([], [checkpoints.write_lora(tmp_path / "lora", config)]):
        actual, expected = (
            shardload.from_pretrained(base, device=place, adapters=adapters, **options).state_dict()
            for place in (GPU, "cpu")
        )
        error = 1e-8 if adapters else 0
        torch.testing.assert_close(actual, expected, atol=error, rtol=0, check_device=False)


@pytest.mark.parametrize(("rank", "dora"), [(64, False), (16, True)])
def test_adapters_on_uneven_ranks_equal_those_on_the_cpu(tmp_path, rank, dora):
    config = checkpoints.DENSE | checkpoints.SMALL
    base = checkpoints.write_checkpoint(tmp_path / "base", config)
    options = {"group": shardload.ParallelGroup(1, 3), "dtype": "float32"}
    options["adapters"] = [checkpoints.write_lora(tmp_path / "lora", config, rank, dora)]
    actual, expected = (
        shardload.from_pretrained(base, device=place, **options).state_dict()
        for place in (GPU, "cpu")
    )
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-5, check_device=False)


def test_damage_is_refused_and_a_reload_keeps_the_old_weights(llama, llama_original):
    tensors, name = load_file(llama / "model.safetensors"), "model.layers.1.self_attn.k_proj.weight"
    tensors = {key: tensor + 1 for key, tensor in tensors.items()}
    tensors[name][3, 5] = torch.nan
    save_file(tensors, llama / "model.safetensors")
    model = shardload.from_pretrained(llama_original, device=GPU)
    before = model(torch.tensor(TOKENS))
    with pytest.raises(shardload.CheckpointError, match=f"'{name}' gets NaN"):
        shardload.from_pretrained(llama, device=GPU)
    with pytest.raises(shardload.CheckpointError, match=f"'{name}' gets NaN"):
        shardload.reload(model, llama)
    assert torch.equal(model(torch.tensor(TOKENS)), before)


@real_gpu
def test_a_commit_allocates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_RING_MIB", "1")
    values, module = torch.randn(700, 300), torch.nn.Module()
    save_file({"turned": values, "plain": values + 1}, tmp_path / "model.safetensors")
    module.turned = torch.nn.Parameter(torch.zeros(300, 700, device=GPU).T)
    module.plain = torch.nn.Parameter(torch.zeros(700, 300, device=GPU))
    before = torch.cuda.memory_allocated(GPU)
    staged = stage_reload(module, tmp_path / "model.safetensors")
    assert torch.cuda.memory_allocated(GPU) - before <= 2**20 // 4
    allocations = torch.cuda.memory_stats(GPU)["allocation.all.allocated"]
    staged.commit()
    assert torch.cuda.memory_stats(GPU)["allocation.all.allocated"] == allocations
    assert torch.equal(module.turned.cpu(), values) and torch.equal(module.plain.cpu(), values + 1)


LEAVING = """
import sys, torch, shardload
from shardload.parallel import group, world
device = torch.device(sys.argv[2])
world.start_world(device, group._let_go)
model = shardload.from_pretrained(sys.argv[1], device=device)
for place in (device, "cpu"):
    torch.distributed.all_reduce(torch.ones(4, device=place))
print("loaded", flush=True)
assert sys.argv[3] == "ends"
"""


@pytest.mark.parametrize(("ending", "status"), [("ends", 0), ("fails", 1)])
def test_a_script_leaves_its_world_with_no_call(llama_original, ending, status):
    """A world of one rank, since NCCL needs a GPU for each."""
    world = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-c", LEAVING, llama_original, str(GPU), ending]
    environment = os.environ | world | {"NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (status, "loaded\n"), done.stderr
    assert "atexit" not in done.stderr and "destroy_process_group" not in done.stderr


@real_gpu
def test_forked_ranks_can_start_cuda(llama_original):
    """Two ranks that name one GPU get as far as asking it for its UUID."""
    result = cli_process("load", llama_original, "--tp", 2, "--device", "cuda:0")
    assert result.returncode == 1 and "share a GPU" in result.stderr, result.stderr


@pytest.mark.parametrize("rows", [2, 2048])
def test_a_foreign_loader_keeps_its_order(tmp_path, rows):
    def loader(param, weight):
        param.data.fill_(7)
        param.data.copy_(weight[:, 512:])
        param.data.mul_(2)

    values, module = torch.randn(rows, 1024), torch.nn.Module()
    save_file({"weight": values}, tmp_path / "model.safetensors")
    module.weight = torch.nn.Parameter(torch.empty(rows, 512, dtype=torch.half, device=GPU))
    module.weight.weight_loader = loader
    shardload.load_model(module, tmp_path / "model.safetensors")
    assert torch.equal(module.weight.cpu(), values[:, 512:].half() * 2)


@pytest.mark.parametrize("kind", ["t5", "deepseek_v2"])
def test_models_with_the_code_of_transformers(tmp_path, kind):
    from transformers import T5Config, T5ForConditionalGeneration

    if kind == "t5":
        sizes = {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
        config = T5Config(**sizes, num_heads=3, decoder_start_token_id=0)
        reference = randomise(T5ForConditionalGeneration(config))
    else:
        sizes = {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": None}
        reference = tiny_model(kind, **sizes, **experts, **heads)
    reference.save_pretrained(tmp_path)
    actual, expected = (
        shardload.generate(shardload.from_pretrained(tmp_path, device=place), TOKENS, max_tokens=4)
        for place in (GPU, "cpu")
    )
    assert actual.token_ids == expected.token_ids
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("tp", [1, 2], ids=["alone", "NCCL"])
def test_generating_from_the_command_line(llama_original, llama_reference, tp):
    if max(torch.cuda.device_count(), 1) < tp:
        pytest.skip("needs two GPUs")
    prompt = ("--token-ids", ",".join(map(str, TOKENS)), "--max-tokens", 8)
    result = cli_process(
        "generate", llama_original, *prompt, "--tp", tp, "--device", GPU.type, "--json"
    )
    assert result.returncode == 0, result.stderr
    new = json.loads(result.stdout)["token_ids"]
    logits = reference_logits(llama_reference, TOKENS + new)[len(TOKENS) - 1 : -1]
    assert len(new) == 8 and new == logits.argmax(-1).tolist()


@real_gpu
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
