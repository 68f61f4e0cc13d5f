"""Random checkpoints with the shapes of real models."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Config = dict[str, Any]

_COMMON: Config = {
    "vocab_size": 32000,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
DENSE: Config = _COMMON | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 18,
}
"""2.45 GB."""
EXPERTS: Config = _COMMON | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 192,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 14,
}
"""2.39 GB, with 5,376 expert tensors."""
_LARGE: Config = {"vocab_size": 128256, "head_dim": 128}
LARGE_DENSE = DENSE | _LARGE | {"hidden_size": 4096, "intermediate_size": 14336}
LARGE_DENSE["num_hidden_layers"] = 32
"""16.06 GB: the shapes of Llama 3 8B."""
LARGE_EXPERTS = EXPERTS | _LARGE | {"hidden_size": 2048, "moe_intermediate_size": 384}
"""10.1 GB, with 5,376 expert tensors."""
SMALL: Config = {"vocab_size": 512, "hidden_size": 256, "head_dim": 16, "num_hidden_layers": 2}
SMALL |= {"intermediate_size": 512, "moe_intermediate_size": 16}

_FP8_BLOCK = 128
FP8: Config = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK]}
}
"""Add it to a config whose sizes are multiples of the block."""
LORA_RANK = 16

SHARD_BYTES = 1_000_000_000
_LARGEST = 0.03


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    query, key_value = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        for name, rows in (("q", query), ("k", key_value), ("v", key_value)):
            yield f"{layer}.self_attn.{name}_proj.weight", (rows, hidden)
        yield f"{layer}.self_attn.o_proj.weight", (hidden, query)
        mlps, width = [f"{layer}.mlp"], config["intermediate_size"]
        if experts := config.get("num_experts"):
            yield f"{layer}.self_attn.q_norm.weight", (head,)
            yield f"{layer}.self_attn.k_norm.weight", (head,)
            yield f"{layer}.mlp.gate.weight", (experts, hidden)
            mlps = [f"{layer}.mlp.experts.{expert}" for expert in range(experts)]
            width = config["moe_intermediate_size"]
        for mlp in mlps:
            yield f"{mlp}.gate_proj.weight", (width, hidden)
            yield f"{mlp}.up_proj.weight", (width, hidden)
            yield f"{mlp}.down_proj.weight", (hidden, width)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (config["vocab_size"], hidden)


def model_bytes(config: Config) -> int:
    """In bfloat16."""
    return sum(2 * math.prod(shape) for _, shape in tensor_shapes(config))


def write_checkpoint(folder: Path, config: Config, seed: int = 0, device: str = "cpu") -> Path:
    """Indexed safetensors, written by the safetensors library. A finished folder is kept.

    `device` makes the random numbers.
    """
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    total = 0
    for name, shape in tensor_shapes(config):
        if total >= len(shards) * SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
        total += 2 * torch.Size(shape).numel()
    generator = torch.Generator(device).manual_seed(seed)
    weight_map = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {}
        for name, shape in shapes.items():
            values = random_weight(shape, generator)
            if "quantization_config" in config and is_linear(name):
                grid = tuple(size // _FP8_BLOCK for size in shape)
                scale = (random_weight(grid, generator).float() + 1) * (_LARGEST / 448)
                tensors[f"{name}_scale_inv"] = scale.cpu()
                values = (values * (440 / _LARGEST)).to(torch.float8_e4m3fn)
            tensors[name] = values.cpu()
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_lora(
    folder: Path,
    config: Config,
    rank: int = LORA_RANK,
    dora: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Path:
    """A PEFT adapter for every linear layer of the model's blocks."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, tensors, modules = torch.Generator().manual_seed(1), {}, set()
    for name, shape in tensor_shapes(config):
        if is_linear(name):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = random_weight((rank, shape[1]), generator)
            tensors[f"{module}.lora_B.weight"] = random_weight((shape[0], rank), generator)
            if dora:
                tensors[f"{module}.lora_magnitude_vector"] = 1 + random_weight(shape[:1], generator)
            modules.add(module.rpartition(".")[2])
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora}
    settings["target_modules"] = sorted(modules)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def is_linear(name: str) -> bool:
    return name.endswith("_proj.weight")


def random_weight(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    empty = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return empty.uniform_(-_LARGEST, _LARGEST, generator=generator)
