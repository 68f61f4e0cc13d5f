"""GGUF files, written by the `gguf` package in the way of llama.cpp's converter."""

import json
import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
# Where the blocks of each type have their float16 scales.
SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_blocks(kind, shape, seed=0, scale=1e-3):
    """The bytes of a tensor of `shape`. Every bit is random, but the scales are moderate."""
    values, nbytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (math.prod(shape) // values, nbytes), dtype=np.uint8)
    for byte in SCALE_BYTES[kind]:
        scales = random.uniform(-scale, scale, (len(blocks), 1)).astype(np.float16)
        blocks[:, byte : byte + 2] = scales.view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 8 + 116
    return blocks.reshape(*shape[:-1], -1)


def settings_of(config):
    """The header's keys for a config of transformers, without the architecture's prefix."""
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "rope.dimension_count": head_size,
        "vocab_size": config.vocab_size,
    }
    if config.model_type in ("mixtral", "qwen3_moe"):
        settings["expert_count"] = config.num_local_experts
        settings["expert_used_count"] = config.num_experts_per_tok
    if config.model_type == "qwen3_moe":
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    if config.model_type in ("mistral", "mixtral") and config.sliding_window:
        settings["attention.sliding_window"] = config.sliding_window
    rope = config.rope_parameters
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings


def tensors_of(model):
    """Float32 arrays under GGUF's names. The package's own table gives those."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    tensors = {}
    for name, value in model.named_parameters():
        value = value.detach().float()
        if ".experts." in name:
            parts = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
            for part, stack in zip(parts, value.chunk(len(parts), 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = stack
            continue
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if architecture is gguf.MODEL_ARCH.LLAMA and (count := heads.get(name.split(".")[-2])):
            value = value.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        tensors[name] = value
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = torch.where(plain / scaled < 1.00001, 1, plain / scaled)
    return {name: value.contiguous().numpy() for name, value in tensors.items()}


def vocabulary_of(tokenizer, splitting):
    """The header's keys for a byte-level tokenizer of transformers."""
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {token["id"]: 3 if token["special"] else 4 for token in content["added_tokens"]}
    ids = tokenizer.get_vocab()
    keys = {
        "model": "gpt2",
        "pre": splitting,
        "tokens": sorted(ids, key=ids.get),
        "token_type": [added.get(index, 1) for index in range(len(ids))],
        "merges": [" ".join(pair) for pair in content["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": tokenizer.chat_template}


def write_gguf(path, architecture, settings, tensors, keys=(), **options):
    """A tensor is an array of floats, or a type's name with its bytes. None leaves a key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    values = {f"{architecture}.{key}": value for key, value in settings.items()} | dict(keys)
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        kind, data = value if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, model, encode=None, *, settings=(), tensors=(), keys=(), **options):
    """`encode(name, array)` gives each matrix as it is stored. The rest changes the file."""
    stored = tensors_of(model)
    if encode:
        is_matrix = {n: v.ndim > 1 and "gate_inp" not in n for n, v in stored.items()}
        stored = {name: encode(name, v) if is_matrix[name] else v for name, v in stored.items()}
    stored = {name: value for name, value in (stored | dict(tensors)).items() if value is not None}
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]]
    settings = settings_of(model.config) | dict(settings)
    return write_gguf(path, architecture, settings, stored, keys, **options)


def quantized_as(kind):
    """For `encode`, with a type that the package can write."""
    return lambda name, array: (kind, gguf.quants.quantize(array, Type[kind]))


def transformers_model(path, dtype=torch.float32):
    """As transformers' GGUF loader reads it."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=dtype
    ).eval()
