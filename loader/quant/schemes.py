"""What each exporter calls the schemes of scaled.py in a `quantization_config`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from shardload.loader.core.config import Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Shape
from shardload.loader.quant.scaled import (
    DIVIDING,
    FP8_PER_TENSOR,
    MULTIPLYING,
    MX_BLOCK,
    PER_CHANNEL,
    PER_TENSOR,
    Scaled,
    Scheme,
)
from shardload.loader.quant.stored import MAX_SCHEMES, unsupported, word

_Row = TypeVar("_Row")

_FP8_PER_CHANNEL, _FP8_BLOCKS = Scheme(True, 8, PER_CHANNEL), Scheme(True, 8, (128, 128))
_PLAIN_FP8 = FP8_PER_TENSOR, _FP8_PER_CHANNEL
_INT8 = Scheme(False, 8, PER_CHANNEL)
_MXFP4, _MXFP8 = Scheme(True, 4, MX_BLOCK), Scheme(True, 8, MX_BLOCK)
_NVFP4 = Scheme(True, 4, (1, 16), overall=DIVIDING)

_MODELOPT = {
    "none": None,  # Only the KV cache is quantized.
    "fp8": FP8_PER_TENSOR,
    "fp8-per-channel-per-token": _FP8_PER_CHANNEL,
    "fp8-(pb-wo|pb-real|block-scales)": _FP8_BLOCKS,
    "w8a16|w8a8-sq-per-channel": _INT8,
    "(w4a16-)?nvfp4|nvfp4-awq|w4a8-nvfp4-fp8": replace(_NVFP4, overall=MULTIPLYING),
    "(w4a16-)?mxfp4|w4a8-mxfp4-fp8": _MXFP4,
    "mxfp8": _MXFP8,
}
"""By `quant_algo`. A `group_size` replaces the size of the blocks."""
_AUTO_ROUND_FLOATS = {
    "mx-fp(4|4e2m1)?(-rceil)?/4": (_MXFP4,),
    "mx-fp(8|8e4m3)?(-rceil)?/8": (_MXFP8,),
    "nv-fp4?(-with-static-gs)?/4": (_NVFP4,),
    "fp(8|8-e4m3|8-e5m2|8-sym)?/8": _PLAIN_FP8,
}
"""By `data_type` and `bits`."""
_AUTO_ROUND_PACKING = r"none|auto-round(:(llm-compressor|fp8|fp8-static|mx-fp.*|nv-fp))?"
_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("dense", "fakequant", "mixed-precision"),
)
_PRESETS = {
    "UNQUANTIZED": None,
    "W8A8|INT8": _INT8,
    "W4A16_ASYM": Scheme(False, 4, (1, 128), symmetric=False),
    **{f"W{bits}A(4|8|16|FP8)": Scheme(False, bits, (1, 128)) for bits in range(2, 9)},
    "FP8": FP8_PER_TENSOR,
    "FP8_DYNAMIC": _FP8_PER_CHANNEL,
    "FP8_BLOCK": _FP8_BLOCKS,
    "NVFP4(A16)?": _NVFP4,
    "MXFP4(A16|XFP8)?": _MXFP4,
    "MXFP8(A16)?": _MXFP8,
}
"""The weights of compressed-tensors' named groups."""


def read_fp8(settings: Settings, source: str) -> Scaled:
    modules = settings.within(settings.section("dynamic"))  # GPTQModel's, for single modules.
    own = (settings.within({**settings.values, **modules.section(name)}) for name in modules.values)
    schemes: list[Scheme] = []
    divides = settings.get(key := "weight_scale_semantics") is not None
    for each in (settings, *own):
        if word(each.get(key)) != ("inverse" if divides else "none"):
            each.reject(key, "supported is inverse, for all modules")
        if each.get("weight_block_size") is None:
            schemes += _PLAIN_FP8
        else:
            schemes.append(Scheme(True, 8, _block(each, "weight_block_size")))
    if not divides:
        # Labs keep this method's name for experts in FP4. Only the tensors always show those.
        schemes += [_MXFP4, *_modelopt_schemes(settings, source)]
    return Scaled(_distinct(schemes, settings), divides)


def read_mxfp8(settings: Settings, source: str) -> Scaled:
    block = {"weight_block_size": settings.get("weight_block_size") or list(MX_BLOCK)}
    return read_fp8(settings.within({**settings.values, **block}), source)


def read_fbgemm(settings: Settings, source: str) -> Scaled:
    return Scaled(_PLAIN_FP8, transposes_codes_alone=True)


def read_modelopt(settings: Settings, source: str) -> Scaled:
    schemes = _distinct(_modelopt_schemes(settings, source), settings)
    return Scaled(schemes, transposes_codes_alone=True)


def _modelopt_schemes(settings: Settings, source: str) -> Iterator[Scheme]:
    layers = [top := settings.within(settings.section("quantization") or settings.values)]
    if word(top.get("quant_algo")) == "mixed-precision":
        listed = settings.within(top.section("quantized_layers"))
        layers = [settings.within(listed.section(name)) for name in listed.values]
    layers.append(settings.within({"quant_algo": top.get("moe_quant_algo")}))
    for layer in layers:
        stated = layer.get("quant_algo")
        scheme = _row(_MODELOPT, word(stated), unsupported(source, f"ModelOpt's {quote(stated)}"))
        if scheme and all(scheme.block) and layer.get("group_size"):
            size = layer.size("group_size")
            scheme = replace(scheme, block=(1 if scheme.block[0] == 1 else size, size))
        if scheme:
            yield scheme
        if scheme is _FP8_PER_CHANNEL:  # It gives each expert of a stack one scale even so.
            yield FP8_PER_TENSOR


def read_auto_round_floats(settings: Settings, source: str) -> Scaled:
    if not re.fullmatch(_AUTO_ROUND_PACKING, word(packing := settings.get("packing_format"))):
        raise unsupported(source, f"auto-round's floats in the packing_format {quote(packing)}")
    modules = settings.within(settings.section("extra_config"))
    schemes: list[Scheme] = []
    for own in ({}, *map(modules.section, modules.values)):
        each = settings.within({**settings.values, **own})
        if (bits := each.size("bits")) >= 16:
            continue
        kind = each.get("data_type")
        refusal = unsupported(source, f"auto-round's {quote(kind)} of {bits} bits among floats")
        found = _row(_AUTO_ROUND_FLOATS, f"{word(kind)}/{bits}", refusal)
        if isinstance(each.get("group_size"), list):
            found = (replace(found[0], block=_block(each, "group_size")),)
        schemes += found
    return Scaled(_distinct(schemes, settings))


def _row(table: Mapping[str, _Row], name: str, refusal: CheckpointError) -> _Row:
    """The first whose pattern fits."""
    for pattern, row in table.items():
        if re.fullmatch(pattern, name):
            return row
    raise refusal


def _distinct(schemes: Iterable[Scheme], settings: Settings) -> list[Scheme]:
    distinct = list(dict.fromkeys(schemes))
    if len(distinct) > MAX_SCHEMES:
        settings.problems.append(f"it has more different schemes than the limit of {MAX_SCHEMES}")
    return distinct


def read_compressed_tensors(settings: Settings, source: str) -> Scaled:
    if "config_groups" not in settings.values:  # Early releases had them one level down.
        settings = settings.within({**settings.values, **settings.section("quantization_config")})
    _require_format(settings.get("format", "dense"), source)
    sparsity = settings.section("sparsity_config").get("format") or "dense"
    if word(sparsity) != "dense":
        raise unsupported(source, f"the sparse format {quote(sparsity)}")
    groups = settings.within(settings.section("config_groups"))
    schemes = (_group_scheme(groups, name, source) for name in groups.values)
    return Scaled(_distinct(filter(None, schemes), settings))


def _group_scheme(groups: Settings, name: str, source: str) -> Scheme | None:
    if isinstance(groups.get(name), list):
        return _row(_PRESETS, name.upper(), unsupported(source, f"the preset {quote(name)}"))
    group = groups.within(groups.section(name))
    _require_format(group.get("format", "dense"), source)
    weights = group.section("weights")
    spelled = {key: _as_the_library_reads(value) for key, value in weights.items()}
    return _weights_scheme(group.within(spelled)) if weights else None


def _as_the_library_reads(value: object) -> object:
    """It takes names in any case, and numbers and booleans in quotes."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return (
        int(text)
        if re.fullmatch(r"-?[0-9]{1,9}", text)
        else {"true": True, "false": False}.get(text, text)
    )


def _require_format(stated: object, source: str) -> None:
    if word(stated) not in _FORMATS:
        raise unsupported(source, f"the format {quote(stated)}")


def _weights_scheme(weights: Settings) -> Scheme:
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.size("num_bits", 8)
    if bits > 8 or (is_float and bits not in (4, 8)):
        weights.reject("num_bits", "supported are floats of 4 and 8 bits, and integers of up to 8")
    implied = {"None": "tensor", "-1": "channel"}.get(str(weights.get("group_size")), "group")
    strategies = ("tensor", "channel", "group", "block", *["tensor_group"] * is_float)
    block: Shape
    match strategy := weights.choice("strategy", strategies, implied):
        case "tensor":
            block = PER_TENSOR
        case "channel":
            block = PER_CHANNEL
        case "block":
            block = _block(weights, "block_structure")
        case _:
            block = (1, weights.size("group_size"))
    overall = DIVIDING if strategy == "tensor_group" else None
    return Scheme(is_float, bits, block, weights.flag("symmetric", True), overall)


def _block(settings: Settings, key: str) -> Shape:
    sizes = settings.get(key)
    if isinstance(sizes, str):  # As in "128x128".
        sizes = [int(s) if s.isdecimal() and len(s) < 10 else s for s in sizes.split("x")]
    if isinstance(sizes, list) and len(sizes) == 2:
        return tuple(Settings({key: size}, settings.problems).size(key) for size in sizes)
    settings.reject(key, "it must give the rows and columns of a block, as in [128, 128]")
    return (1, 1)
