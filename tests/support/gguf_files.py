"""GGUF files, written by the `gguf` package."""

import json
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from gguf_conversion import ARCHITECTURES, settings_of, tensors_of

_STAYS_F32 = re.compile("gate_inp|conv1d|bias")
# Where the blocks of each type have their float16 scales.
SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q1_0"), (0,)),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
}


def package_values(kind, blocks):
    """As the `gguf` package dequantizes them. It has a size for Q1_0, but no values yet."""
    if kind != "Q1_0":
        return gguf.quants.dequantize(blocks, Type[kind])
    each = blocks.reshape(-1, 18)
    signs = 2 * np.unpackbits(each[:, 2:], axis=1, bitorder="little").astype(np.float32) - 1
    return (signs * each[:, :2].view(np.float16)).reshape(*blocks.shape[:-1], -1)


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
    elif kind == "NVFP4":
        blocks[:, :4] %= 32
    elif kind == "IQ1_M":  # These bits are the sign and most of the exponent of its scale.
        blocks[:, 55] &= 0x9F
    return blocks.reshape(*shape[:-1], -1)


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
        is_matrix = {n: v.ndim > 1 and not _STAYS_F32.search(n) for n, v in stored.items()}
        stored = {name: encode(name, v) if is_matrix[name] else v for name, v in stored.items()}
    stored = {name: value for name, value in (stored | dict(tensors)).items() if value is not None}
    architecture = ARCHITECTURES[model.config.model_type]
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
