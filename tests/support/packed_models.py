"""Tiny models in the packed formats, written in plain torch: random codes, and their values.

tests/integration/quantized/ checks the same formats on files from their own libraries.
"""

import copy
import functools
import json

import torch
from safetensors.torch import save_file

import shardload
from shardload import ParallelGroup
from support import tiny_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NF4 = torch.tensor(
    [
        *(-1, -0.69619, -0.52507, -0.39492, -0.28444, -0.18477, -0.09105, 0),
        *(0.07958, 0.16093, 0.24611, 0.33792, 0.44071, 0.56262, 0.72296, 1),
    ]
)


def packable_model(model_type="qwen2", **settings):
    """Its sizes suit every format, and three ranks cut its MLP inside groups and words."""
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}
    return tiny_model(model_type, **sizes | heads | settings)


def words(codes, bits):
    """The last dimension as a little-endian bit stream in int32."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def nibbles(low, high):
    return (low | high << 4).byte()


def gptq(rows, columns, bits=4, group=32, version=1, reordered=False, symmetric=False):
    group = columns if group < 0 else group
    codes, count = torch.randint(1 << bits, (rows, columns)), -(-columns // group)
    zeros = torch.randint(2 - version, 1 << bits, (count, rows))
    zeros = torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    scales = ((1 + torch.rand(count, rows)) / 4 / 2**bits).half()
    groups = (torch.randperm(columns) if reordered else torch.arange(columns)) // group
    stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros - (2 - version), bits)}
    values = (codes - zeros[groups].T) * scales[groups].T.float()
    return stored | {"scales": scales, "g_idx": groups.int()}, values


def awq(rows, columns):
    codes, zeros = torch.randint(16, (columns, rows)), torch.randint(16, (columns // 32, rows))
    scales = ((1 + torch.rand(zeros.shape)) / 64).half()
    qweight, qzeros = (
        words(each.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for each in (codes, zeros)
    )
    values = (codes - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values.T


def nvfp4(rows, columns):
    codes, overall = torch.randint(16, (rows, columns)), (1 + torch.rand(())) / 3000
    scales = (20 + 100 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    stored = {"weight": nibbles(codes[:, ::2], codes[:, 1::2]), "weight_scale": scales}
    values = E2M1[codes] * (scales.float() * overall).repeat_interleave(16, 1)
    return stored | {"weight_scale_2": overall, "input_scale": torch.ones(())}, values


def nf4(rows, columns, size=64, nested=False):
    count = rows * columns
    codes, blocks = torch.randint(16, (count + count % 2,)), -(-count // size)
    absmax = (1 + torch.rand(blocks)) / 4
    state = {"quant_type": "nf4", "blocksize": size, "dtype": "float32", "shape": [rows, columns]}
    stored = {"weight": nibbles(codes[1::2], codes[::2])[:, None], "weight.absmax": absmax}
    if nested:
        small, table = torch.randint(256, (blocks,)), torch.linspace(-1, 1, 256) ** 3
        outer = torch.rand(-(-blocks // 20)) / 8
        absmax = table[small] * outer.repeat_interleave(20)[:blocks] + 0.3
        state |= {"nested_blocksize": 20, "nested_dtype": "float32", "nested_offset": 0.3}
        stored |= {"weight.absmax": small.byte(), "weight.nested_absmax": outer}
        stored["weight.nested_quant_map"] = table
    stored |= {"weight.quant_map": NF4, "weight.quant_state.bitsandbytes__nf4": as_text(state)}
    values = NF4[codes[:count]] * absmax.repeat_interleave(size)[:count]
    return stored, values.view(rows, columns)


def as_text(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def int8(rows, columns):
    codes, largest = torch.randint(-127, 128, (rows, columns)), (1 + torch.rand(rows)) / 4
    stored = {"weight": codes.char(), "SCB": largest, "weight_format": torch.tensor(0).byte()}
    return stored, codes * largest[:, None] * (1 / 127)


def mxfp4(rows, columns):
    """Two experts, whose values are [experts, inputs, outputs]."""
    codes = torch.randint(16, (2, rows, columns // 32, 32))
    scales = torch.randint(119, 125, codes.shape[:-1])
    stored = {"weight_blocks": nibbles(codes[..., ::2], codes[..., 1::2])}
    values = E2M1[codes] * 2.0 ** (scales[..., None] - 127)
    return stored | {"weight_scales": scales.byte()}, values.flatten(2).mT


def _gptq(bits=4, group=32, version=1, reordered=False, symmetric=False):
    stated = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": reordered}
    stated |= {"sym": symmetric, "checkpoint_format": "gptq_v2" if version == 2 else "gptq"}
    return stated, lambda *shape: gptq(*shape, bits, group, version, reordered, symmetric)


_BITSANDBYTES = {"quant_method": "bitsandbytes"}
LINEAR_FORMATS = {
    "gptq": _gptq(symmetric=True),
    "gptq-2-per-channel": _gptq(2, -1),
    "gptq-3": _gptq(3, 64),
    "gptq-8-v2": _gptq(8, version=2),
    "gptq-reordered": _gptq(reordered=True),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, nvfp4),
    "nf4": (_BITSANDBYTES, nf4),
    "nf4-nested": (_BITSANDBYTES, functools.partial(nf4, nested=True)),
    "nf4-nested-in-rows": (_BITSANDBYTES, functools.partial(nf4, size=32, nested=True)),
    "bitsandbytes-int8": (_BITSANDBYTES, int8),
}
FORMATS = LINEAR_FORMATS | {"mxfp4": ({"quant_method": "mxfp4"}, mxfp4)}
"""The quantization_config of each, and a function from a shape to tensors and their values."""


def random_weight(name, rows, columns, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return FORMATS[name][1](rows, columns)


def save_packed(model, folder, name, seed=0):
    """Save `model` with random projections in a format. Returns a copy with their values."""
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))

    def quantize(layer):
        return random_weight(name, *layer.weight.shape, next(seeds))

    return save_with(model, folder, FORMATS[name][0], quantize)


def save_with(model, folder, stated, quantize):
    """`quantize` gives a projection's stored tensors, and their values."""
    reference, tensors = copy.deepcopy(model), dict(model.state_dict())
    for path, layer in reference.named_modules():
        if path.endswith("_proj"):
            stored, values = quantize(layer)
            del tensors[f"{path}.weight"]
            tensors |= {f"{path}.{part}": tensor for part, tensor in stored.items()}
            layer.weight.data = values.contiguous()
    config = json.loads(model.config.to_json_string())
    save_tensors(folder, tensors, config | ({"quantization_config": stated} if stated else {}))
    return reference


def save_tensors(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    owned = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(owned, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same_on_every_rank(folder, plain, sizes=(1, 2, 3, 4, 7), **options):
    """Slices of the quantized folder equal, bit for bit, slices of the whole dequantized one."""
    for size in sizes:
        for rank in range(size):
            group = ParallelGroup(rank, size)
            ours, expected = (
                shardload.from_pretrained(source, group=group, device="cpu", **options).state_dict()
                for source in (folder, plain)
            )
            torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def assert_holds_slices_of(reference, folder, sizes=(1, 2, 3), **options):
    config = json.loads(reference.config.to_json_string())
    config.pop("quantization_config", None)
    plain = save_tensors(folder.with_name(f"{folder.name}-plain"), reference.state_dict(), config)
    assert_same_on_every_rank(folder, plain, sizes, **options)
