"""Other files than bfloat16 safetensors: FP8, LoRA, torch, DCP, GGUF and GPTQ."""

import json
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks import checkpoints
from benchmarks.case import Case, Contender, Files, Target
from benchmarks.cases import common
from benchmarks.cases.common import LORA, SHORT, Weights, load_model, ours, timed
from benchmarks.checkpoints import Config, tensor_shapes
from benchmarks.run import Run, in_forks, join_group

_GGUF_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}


def _tensors_of(base: Path) -> dict[str, torch.Tensor]:
    shards = map(load_file, sorted(base.glob("*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def write_torch_file(folder: Path, config: Config, base: Path) -> None:
    torch.save(_tensors_of(base), folder / "pytorch_model.bin")
    shutil.copy(base / "config.json", folder)


def save_dcp(state: dict[str, torch.Tensor], folder: Path, rank: int, size: int) -> None:
    from torch.distributed import checkpoint

    checkpoint.save({"model": state}, checkpoint_id=folder)


def write_dcp(folder: Path, config: Config, base: Path, size: int = 4, save=save_dcp) -> None:
    """Real ranks save it. Each tensor is split by rows, as FSDP2 has it."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def as_rank(rank: int) -> None:
        torch.set_num_threads(1)
        join_group(folder / ".store", rank, size)
        mesh = init_device_mesh("cpu", (size,))
        state = {
            name: DTensor.from_local(whole.tensor_split(size)[rank].clone(), mesh, [Shard(0)])
            for name, whole in _tensors_of(base).items()
        }
        save(state, folder, rank, size)

    in_forks([partial(as_rank, rank) for rank in range(size)])
    shutil.copy(base / "config.json", folder)


def write_gguf(folder: Path, config: Config) -> None:
    """The types of Q4_K_M. It has no vocabulary, over which transformers would spend seconds."""
    import gguf
    from gguf import GGMLQuantizationType as Type

    writer, random = gguf.GGUFWriter(folder / "model.gguf", "llama"), np.random.default_rng(0)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for key, name in _GGUF_SIZES.items():
        writer.add_uint32(f"llama.{key}", config[name])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in tensor_shapes(config):
        stored = names.get_name(name, try_suffixes=(".weight",))
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
            continue
        has_six_bits = name.endswith(("v_proj.weight", "down_proj.weight", "lm_head.weight"))
        kind, high_bytes = (Type.Q6_K, [209]) if has_six_bits else (Type.Q4_K, [1, 3])
        values, nbytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (shape[0], shape[1] // values, nbytes), dtype=np.uint8)
        blocks[..., high_bytes] = 1  # Of each float16 scale, which keeps those small.
        writer.add_tensor(stored, blocks.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gptq(folder: Path, config: Config, group: int = 128) -> None:
    """Random codes. As in published models, the embedding and the head are not quantized."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, generator=generator)
    for name, shape in tensor_shapes(config):
        if not checkpoints.is_linear(name):
            tensors[name] = checkpoints.random_weight(shape, generator)
            continue
        layer, (rows, columns) = name.removesuffix(".weight"), shape
        scales = (1 + torch.rand(columns // group, rows, generator=generator)) / 400
        tensors[f"{layer}.qweight"] = words((columns // 8, rows))
        tensors[f"{layer}.qzeros"] = torch.full((len(scales), rows // 8), 0x77777777).int()
        tensors[f"{layer}.scales"] = scales.half()
        tensors[f"{layer}.g_idx"] = (torch.arange(columns) // group).int()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))


FP8 = Files("fp8", SHORT.config | checkpoints.FP8)
TORCH_FILE = Files("torch", SHORT.config, write_torch_file, base=SHORT, file="pytorch_model.bin")
DCP = Files("dcp", SHORT.config, write_dcp, base=SHORT)
GGUF = Files("gguf", SHORT.config, write_gguf, file="model.gguf")
GPTQ = Files("gptq", SHORT.config, write_gptq)


def convert_and_load(run: Run) -> Weights:
    """The load is ours, which is the quickest that we know of for a torch file."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(run.source, converted := run.scratch / "converted.pt")
    shutil.copy(run.source / "config.json", run.scratch)
    return common.load_weights(run, source=converted)


def gguf_with_transformers(run: Run) -> Weights:
    from transformers import AutoModelForCausalLM

    options = {"gguf_file": run.source.name, "dtype": torch.bfloat16}
    return list(AutoModelForCausalLM.from_pretrained(run.folder, **options).parameters())


def with_tokens(name: str, source: Files, **options: str) -> Contender:
    """The first token of a packed model includes arranging its weights, so it stands apart."""

    def load_and_run(run: Run) -> None:
        with run.timed():
            model = load_model(run, **options)
        times = []
        for token in range(5):
            start = time.perf_counter()
            with torch.inference_mode():
                model(torch.tensor([token]))
            times.append(time.perf_counter() - start)
        run.figures["first_token_seconds"] = times[0]
        run.figures["token_seconds"] = statistics.median(times[1:])
        run.figures["weight_bytes"] = model.load_report.bytes_held

    return Contender(name, load_and_run, source=source)


_unlike = partial(ours, checked=False)
_slow_peer = partial(Contender, peer=True, host=common.WITH_TRANSFORMERS)
CASES = [
    Case(
        "features, FP8 and LoRA",
        SHORT,
        [_unlike("plain"), _unlike("block FP8", source=FP8), _unlike("LoRA", others=[LORA])],
        [Target("plain", 2, contender="block FP8"), Target("plain", 3, contender="LoRA")],
    ),
    Case(
        "gguf, dequantized",
        GGUF,
        [
            ours(options={"dtype": "bfloat16", "quantized": "dequantize"}, needs=["gguf"]),
            _slow_peer("transformers", timed(gguf_with_transformers)),
        ],
        [Target("transformers", at_most=0.2)],
        spare=1,
    ),
    Case(
        "packed, GPTQ",
        SHORT,
        [
            with_tokens("bfloat16", SHORT),
            with_tokens("packed", GPTQ, quantized="packed"),
            with_tokens("packed, in float16", GPTQ, quantized="packed", dtype="float16"),
            with_tokens("dequantized", GPTQ, quantized="dequantize"),
        ],
    ),
]
