"""The schemes whose tensors are `weight` and `weight_scale`, as their configs state them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardload.loader.core.errors import quote
from shardload.loader.core.settings import Settings
from shardload.loader.core.values import Shape
from shardload.loader.quantized.stored import MAX_SCHEMES, unsupported, word

_WHOLE = 0  # In a scheme's block: all rows, or all columns.
PER_TENSOR, _PER_CHANNEL = (_WHOLE, _WHOLE), (1, _WHOLE)

_MX_BLOCK = (1, 32)
DIVIDING, MULTIPLYING = "_global_scale", "_scale_2"

_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("dense", "fakequant", "mixed-precision"),
)


@dataclass(frozen=True)
class Scheme:
    """One way in which weights may be stored."""

    is_float: bool
    bits: int
    block: Shape
    """The rows and columns that share a scale."""
    symmetric: bool = True
    overall: str | None = None
    """NVFP4 scales its scales. This is how the name of the tensor that does so ends."""

    @property
    def may_have_exponents(self) -> bool:
        """The MX formats store a power of two as a byte."""
        return self.is_float and self.block == _MX_BLOCK and not self.overall

    def __str__(self) -> str:
        names: dict[Shape, str] = {PER_TENSOR: "per tensor", _PER_CHANNEL: "per channel"}
        rows, columns = self.block
        extent = f"in groups of {columns}" if rows == 1 else f"in blocks of {rows}x{columns}"
        kind = "NVFP" if self.overall else "FP" if self.is_float else "int"
        return f"{kind}{self.bits} {names.get(self.block, extent)}"

    def blocks(self, shape: Shape) -> list[Shape]:
        """What one scale may cover in a matrix of this shape, or in a stack of matrices."""
        matrix = (step or max(size, 1) for step, size in zip(self.block, shape[-2:], strict=True))
        block = (*(1,) * (len(shape) - 2), *matrix)
        shared_by_stack = self.block == PER_TENSOR and len(shape) > 2 and all(shape)
        return [block, shape] if shared_by_stack else [block]


FP8_PER_TENSOR, _FP8_PER_CHANNEL = PLAIN_FP8 = (
    Scheme(True, 8, PER_TENSOR),
    Scheme(True, 8, _PER_CHANNEL),
)
_PRESETS = {
    "UNQUANTIZED": None,
    "W8A8|INT8": Scheme(False, 8, _PER_CHANNEL),
    "W4A16_ASYM": Scheme(False, 4, (1, 128), symmetric=False),
    **{f"W{bits}A(4|8|16|FP8)": Scheme(False, bits, (1, 128)) for bits in range(2, 9)},
    "FP8": FP8_PER_TENSOR,
    "FP8_DYNAMIC": _FP8_PER_CHANNEL,
    "FP8_BLOCK": Scheme(True, 8, (128, 128)),
    "NVFP4(A16)?": Scheme(True, 4, (1, 16), overall=DIVIDING),
    "MXFP4(A16|XFP8)?": Scheme(True, 4, _MX_BLOCK),
    "MXFP8(A16)?": Scheme(True, 8, _MX_BLOCK),
}
"""The weights of compressed-tensors' named groups. The first pattern that fits counts."""


def fp8(settings: Settings) -> Iterable[Scheme]:
    if settings.get("weight_block_size") is None:
        return PLAIN_FP8
    return [Scheme(True, 8, _block(settings, "weight_block_size"))]


def modelopt(settings: Settings, source: str) -> list[Scheme]:
    layers = [settings.within(settings.section("quantization") or settings.values)]
    if word(layers[0].get("quant_algo")) == "mixed-precision":
        listed = settings.within(layers[0].section("quantized_layers"))
        layers = [settings.within(listed.section(name)) for name in listed.values]
    schemes: list[Scheme] = []
    for layer in layers:
        match word(stated := layer.get("quant_algo")):
            case "fp8":
                schemes.append(FP8_PER_TENSOR)
            case "fp8-per-channel-per-token":
                schemes.append(_FP8_PER_CHANNEL)
            case "nvfp4" | "w4a16-nvfp4":
                schemes.append(
                    Scheme(True, 4, (1, layer.size("group_size", 16)), True, MULTIPLYING)
                )
            case "none":  # Only the KV cache is quantized.
                pass
            case _:
                raise unsupported(source, f"ModelOpt's {quote(stated)}")
    return _distinct(schemes, settings)


def _distinct(schemes: Iterable[Scheme], settings: Settings) -> list[Scheme]:
    distinct = list(dict.fromkeys(schemes))
    if len(distinct) > MAX_SCHEMES:
        settings.problems.append(f"it has more different schemes than the limit of {MAX_SCHEMES}")
    return distinct


def compressed_tensors(settings: Settings, source: str) -> list[Scheme]:
    if "config_groups" not in settings.values:  # Early releases had them one level down.
        settings = settings.within({**settings.values, **settings.section("quantization_config")})
    _require_format(settings.get("format", "dense"), source)
    sparsity = settings.section("sparsity_config").get("format") or "dense"
    if word(sparsity) != "dense":
        raise unsupported(source, f"the sparse format {quote(sparsity)}")
    if settings.section("moe_sparsity_config"):
        raise unsupported(source, "pruned experts (moe_sparsity_config)")
    if settings.section("transform_config").get("config_groups"):
        raise unsupported(source, "rotations (transform_config)")
    groups = settings.within(settings.section("config_groups"))
    schemes = (_group_scheme(groups, name, source) for name in groups.values)
    return _distinct(filter(None, schemes), settings)


def _group_scheme(groups: Settings, name: str, source: str) -> Scheme | None:
    if isinstance(groups.get(name), list):
        for pattern, preset in _PRESETS.items():
            if re.fullmatch(pattern, name.upper()):
                return preset
        raise unsupported(source, f"the preset {quote(name)}")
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
            block = _PER_CHANNEL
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
