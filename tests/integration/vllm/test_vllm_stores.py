"""Models in an object store, of which vLLM itself sees only the outline."""

import pytest
import torch
import vllm_on_cpu
from vllm_loading import loaded
from vllm_on_cpu import on_ranks

from engine_models import (
    assert_same,
    changed,
    write_many_experts,
    write_model,
    write_quantized,
    write_sentence_transformer,
)


def own_head(folder):
    """vLLM finds it in the headers, and unties it."""
    write_model(folder.with_name("tied"), "qwen3", tie_word_embeddings=True)
    changed(folder.with_name("tied"), folder, {"lm_head.weight": torch.randn(100, 128)})


WRITERS = {
    "a head that the config ties": own_head,
    "gptq": lambda folder: write_quantized(folder, "gptq"),
    "sentence-transformers": write_sentence_transformer,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_model_in_a_store_equals_the_same_in_a_folder(tmp_path, bucket, name):
    vllm_on_cpu.import_models()
    WRITERS[name](folder := tmp_path / "model")
    settings = {"dtype": "bfloat16", "tensor_parallel_size": 2}
    address = bucket.push("run/model", folder)
    ours = on_ranks(as_arrays, address, load_format="shardload", **settings)
    assert_same(ours, on_ranks(as_arrays, folder, **settings))


@pytest.mark.parametrize("kind", ["dense", "experts", "split experts"])
def test_the_ranks_of_a_host_fetch_each_byte_once(tmp_path, bucket, kind):
    vllm_on_cpu.import_models()
    if kind == "dense":
        write_model(folder := tmp_path / "model", "llama", hidden_size=512, intermediate_size=4096)
    else:
        folder = write_many_experts(tmp_path / "model")
    settings = {"tensor_parallel_size": 2, "enable_expert_parallel": kind == "split experts"}
    ours = on_ranks(as_arrays, bucket.push("model", folder), load_format="shardload", **settings)
    assert 0.99 < bucket.bytes_sent() / (folder / "model.safetensors").stat().st_size < 1.1
    assert_same(ours, on_ranks(as_arrays, folder, **settings))


def test_a_later_start_reads_the_disk_cache(tmp_path, bucket, monkeypatch):
    vllm_on_cpu.import_models()
    monkeypatch.setenv("SHARDLOAD_CACHE", str(tmp_path / "kept"))
    write_model(folder := tmp_path / "model", "llama", hidden_size=512, intermediate_size=4096)
    address, size = bucket.push("model", folder), (folder / "model.safetensors").stat().st_size
    for ranks, share in (2, 1.1), (1, 0.02):
        bucket.requests.clear()
        ours = on_ranks(as_arrays, address, load_format="shardload", tensor_parallel_size=ranks)
        assert bucket.bytes_sent() < share * size
    assert_same(ours, on_ranks(as_arrays, folder))


def as_arrays(config):
    """Tensors would go to the test through shared memory, which the rank's end takes away."""
    load = config.load_config
    state = loaded(config, load.load_format, **load.model_loader_extra_config)
    return {name: tensor.float().numpy() for name, tensor in state.items()}
