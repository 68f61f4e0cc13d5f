"""A dequantizing load of a GGUF file, beside transformers' GGUF loader.

The file has the types of Q4_K_M, and is warm. Both loads end with the same bfloat16 weights.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import shardload
from benchmarks.checkpoints import DENSE, SMALL, Config, tensor_shapes
from benchmarks.machine import touched_memory

TARGET = 5
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}
_HIGH_BYTES = {Type.Q4_K: [1, 3], Type.Q6_K: [209]}
_AT_SIX_BITS = ("v_proj.weight", "down_proj.weight", "lm_head.weight")


def random_rows(kind: Type, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Random bytes, but for the high byte of each float16 scale, which keeps those small."""
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (shape[0], shape[1] // values, nbytes), dtype=np.uint8)
    blocks[..., _HIGH_BYTES[kind]] = 1
    return blocks.reshape(shape[0], -1)


def write_file(path: Path, config: Config) -> Path:
    """It has no vocabulary, over which transformers would spend seconds before any weight."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for key, name in _SIZES.items():
        writer.add_uint32(f"llama.{key}", config[name])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in tensor_shapes(config):
        stored = names.get_name(name, try_suffixes=(".weight",))
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
        else:
            kind = Type.Q6_K if name.endswith(_AT_SIX_BITS) else Type.Q4_K
            writer.add_tensor(stored, random_rows(kind, shape, random), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load_ours(path: Path) -> torch.nn.Module:
    return shardload.from_pretrained(path, device="cpu", dtype="bfloat16", quantized="dequantize")


def load_theirs(path: Path) -> torch.nn.Module:
    options = {"gguf_file": path.name, "dtype": torch.bfloat16}
    return AutoModelForCausalLM.from_pretrained(path.parent, **options)


def checksum(model: torch.nn.Module) -> int:
    """Of all rows, in any order: ours are fused."""
    rows = (weight.detach().view(torch.int16).sum(-1) for weight in model.parameters())
    return sum(int((each * each).sum()) for each in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each adds 120 MB of bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    contenders = {"shardload": load_ours, "transformers": load_theirs}
    times, sums = {name: [] for name in contenders}, set()
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_file(Path(scratch, "tiny.gguf"), DENSE | SMALL | {"hidden_size": 512})
        path = write_file(Path(scratch, "a.gguf"), DENSE | {"num_hidden_layers": arguments.layers})
        size = os.path.getsize(path)
        for load in contenders.values():
            load(tiny)  # For the imports.
        for _ in range(arguments.repeats):
            for name, load in contenders.items():
                touched_memory(6 * size)
                start = time.perf_counter()
                model = load(path)
                times[name].append(time.perf_counter() - start)
                sums.add(checksum(model))
                del model
    if len(sums) > 1:
        raise SystemExit("the loaders gave different weights")
    print(f"{size / 1e9:.2f} GB of Q4_K and Q6_K (target {TARGET}x)")
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:14} {seconds:6.2f} s  {seconds / medians['shardload']:5.2f}x")


if __name__ == "__main__":
    main()
