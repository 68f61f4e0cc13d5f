"""The schemes whose tensors are `weight` and `weight_scale`, and which one a weight's fit."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from shardload.loader.core.config import Settings
from shardload.loader.core.dtypes import BY_CODE, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import quote
from shardload.loader.core.formulas import EXPONENTS, FP4_PAIRS, Coding, packed_length, stream
from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.core.views import transpose
from shardload.loader.quant.decoder import Decoder, Groups, fits_grid, grid_of
from shardload.loader.quant.recipe import affine, decoded
from shardload.loader.quant.stored import (
    INDICES,
    INT8,
    INT32,
    MAX_SCHEMES,
    UINT8,
    Decoded,
    StoredWeight,
    Tensors,
    numbers_of,
    unsupported,
    word,
)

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


def read_fp8(settings: Settings, source: str) -> "Scaled":
    modules = settings.within(settings.section("dynamic"))  # GPTQModel's, for single modules.
    own = (settings.within({**settings.values, **modules.section(name)}) for name in modules.values)
    schemes: list[Scheme] = []
    divides = settings.get(key := "weight_scale_semantics") is not None
    for each in (settings, *own):
        if word(each.get(key)) != ("inverse" if divides else "none"):
            each.reject(key, "supported is inverse, for all modules")
        if each.get("weight_block_size") is None:
            schemes += PLAIN_FP8
        else:
            schemes.append(Scheme(True, 8, _block(each, "weight_block_size")))
    return Scaled(_distinct(schemes, settings), divides)


def read_fbgemm(settings: Settings, source: str) -> "Scaled":
    return Scaled(PLAIN_FP8)


def read_modelopt(settings: Settings, source: str) -> "Scaled":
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
    return Scaled(_distinct(schemes, settings))


def _distinct(schemes: Iterable[Scheme], settings: Settings) -> list[Scheme]:
    distinct = list(dict.fromkeys(schemes))
    if len(distinct) > MAX_SCHEMES:
        settings.problems.append(f"it has more different schemes than the limit of {MAX_SCHEMES}")
    return distinct


def read_compressed_tensors(settings: Settings, source: str) -> "Scaled":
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


_FP8 = tuple(BY_CODE[code] for code in ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"))
_SCALE_TYPES = (*PLAIN_FLOATS, BY_CODE["F8_E8M0"])
_OVERALL = (DIVIDING, MULTIPLYING)
_PARTS = ("", "_packed", "_scale", "_scale_inv", "_zero_point", "_shape", "_g_idx", *_OVERALL)


@dataclass(frozen=True)
class Scaled:
    replaces_layers: ClassVar[bool] = False
    schemes: Iterable[Scheme]
    divides: bool = False
    """Whether `weight_scale_inv` is what its name says. For most exporters it is a factor."""

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        names: dict[str, None] = {}
        for name, value in tensors.items():
            is_codes = value.element in (INT8, *_FP8) and len(value.shape) > 1
            if name.endswith("_packed") and value.element not in PLAIN_FLOATS:
                names[name.removesuffix("_packed")] = None
            elif (
                (is_codes and "_zero_point" not in name and not name.endswith("_scale"))
                or f"{name}_scale_inv" in tensors
                or (name.endswith("weight") and f"{name}_scale" in tensors)
                or (name.endswith("weight") and f"{name}{MULTIPLYING}" in tensors)
            ):
                names[name] = None
        return [StoredWeight.among(tensors, name, name, _PARTS) for name in names]

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        codes = _one_of(weight, "", "_packed")
        scale = _one_of(weight, "_scale", "_scale_inv")
        if self.divides:
            weight.need("_scale_inv", PLAIN_FLOATS)
        if codes.element in PLAIN_FLOATS:
            raise weight.problem(
                f"is {codes.element.name} but has a scale, which may or may not be applied "
                "already; if it is, ignore the scales and zero points"
            )
        shape = _shape_of(weight, codes)
        possible = [each for each in self.schemes if _can_store(each, weight, codes, shape)]
        if FP8_PER_TENSOR in possible and len(weight.parts) == len(shape) == 2 and all(shape):
            is_one = self.divides or scale.numel() == 1
            heights = [] if is_one else _fused_rows(weight.name, shape[0], config)
            if heights and scale.shape == (len(heights),) and scale.element in _SCALE_TYPES:
                value = _with_a_scale_per_part(codes, scale, heights, element)
                return Decoded(value, str(FP8_PER_TENSOR))
        scheme, block = self._choose(weight, possible, scale, shape)
        sources = [codes, scale]
        coding = _coding_of(scheme) if codes.element in (UINT8, INT32) else None
        grid = grid_of(shape, block)
        scales = _scale(weight, scheme, grid, sources)
        zero = _zero_point(weight, scheme, sources)
        groups = _groups(weight, shape, block, sources)
        decoder = Decoder(0, coding, block, scales, zero, divides=self.divides, groups=groups)
        return Decoded(decoded(decoder, sources, shape, element), str(scheme))

    def _choose(
        self, weight: StoredWeight, possible: Sequence[Scheme], scale: LazyTensor, shape: Shape
    ) -> tuple[Scheme, Shape]:
        """The tensors decide, not the config's `targets`: those are regular expressions."""
        readings: dict[tuple[int, Shape], Scheme] = {}
        for scheme in sorted(possible, key=lambda scheme: not scheme.symmetric):
            for block in scheme.blocks(shape):
                if fits_grid(scale.shape, shape, block):
                    # Schemes are the same reading if they differ only in what does not matter.
                    bits = scheme.bits if "_packed" in weight.parts else 8
                    clipped = tuple(max(min(pair), 1) for pair in zip(block, shape, strict=True))
                    readings.setdefault((bits, clipped), scheme)
        if len(readings) == 1:
            (_, block), scheme = readings.popitem()
            return scheme, block
        codes = _one_of(weight, "", "_packed")
        verdict = "several" if readings else "none"
        listed = ", ".join(map(str, list(readings.values() or self.schemes)[:8])) or "it names none"
        raise weight.problem(
            f"of shape {list(shape)} is stored as {codes.element.name} {list(codes.shape)} with "
            f"scales {list(scale.shape)}, which fits {verdict} of the config's schemes ({listed})"
        )


def _one_of(weight: StoredWeight, *parts: str) -> LazyTensor:
    found = [weight.parts[part] for part in parts if part in weight.parts]
    if len(found) != 1:
        names = " and ".join(quote(weight.stem + part) for part in parts)
        raise weight.problem(f"is quantized, so it needs exactly one of {names}")
    return found[0]


def _shape_of(weight: StoredWeight, codes: LazyTensor) -> Shape:
    if codes.element is UINT8 and codes.shape:
        return (*codes.shape[:-1], 2 * codes.shape[-1])
    if "_packed" not in weight.parts:
        return codes.shape
    # Packing hides the width of a weight's last word.
    value = weight.parts.get("_shape")
    if value is None or value.element not in INDICES or value.shape not in ((2,), (3,)):
        raise weight.problem("is missing, or is not a list of 2 or 3 sizes", "_shape")
    return tuple(numbers_of(value).tolist())


def _can_store(scheme: Scheme, weight: StoredWeight, codes: LazyTensor, shape: Shape) -> bool:
    if len(shape) < 2 or min(shape) < 0:
        return False
    if scheme.is_float and scheme.bits == 4:
        return codes.element is UINT8
    if "_packed" not in weight.parts:
        return codes.element in (_FP8 if scheme.is_float else (INT8,))
    words = (*shape[:-1], packed_length(shape[-1], scheme.bits))
    return not scheme.is_float and codes.element is INT32 and codes.shape == words


def _coding_of(scheme: Scheme) -> Coding:
    """Integers are stored with half their range added."""
    return FP4_PAIRS if scheme.is_float else stream(scheme.bits, offset=1 << scheme.bits - 1)


def _added(sources: list[LazyTensor], value: LazyTensor) -> int:
    sources.append(value)
    return len(sources) - 1


def _scale(weight: StoredWeight, scheme: Scheme, grid: Shape, sources: list[LazyTensor]) -> Decoder:
    scale = sources[1]
    for part in _OVERALL:
        if part in weight.parts and part != scheme.overall:
            raise weight.problem(f"does not belong to the config's scheme ({scheme})", part)
    if scale.element is UINT8 and scheme.may_have_exponents and scale.shape == grid:
        return Decoder(1, EXPONENTS)
    if scale.element not in _SCALE_TYPES and not (scheme.overall and scale.element is _FP8[0]):
        raise weight.problem(f"has a scale of {scale.element.name}, not of floats")
    if not scheme.overall:
        return Decoder(1)
    overall = weight.need(scheme.overall, PLAIN_FLOATS)
    whole = tuple(max(size, 1) for size in grid)
    for block in (whole, (*(1,) * (len(grid) - 2), *whole[-2:])):  # For all, or for each matrix.
        if fits_grid(overall.shape, grid, block):
            outer = Decoder(_added(sources, overall))
            return Decoder(1, None, block, outer, divides=scheme.overall == DIVIDING)
    raise weight.problem(f"has the shape {list(overall.shape)}, not one value", scheme.overall)


def _zero_point(weight: StoredWeight, scheme: Scheme, sources: list[LazyTensor]) -> Decoder | None:
    zero, scale = weight.parts.get("_zero_point"), sources[1]
    if zero is None:
        if not scheme.symmetric:
            raise weight.problem("is missing, and the scheme is asymmetric", "_zero_point")
        return None
    if sources[0].element is zero.element is INT32 and len(scale.shape) == len(sources[0].shape):
        rows, dim = scale.shape[-2], len(scale.shape) - 2
        if zero.shape == replaced(scale.shape, dim, packed_length(rows, scheme.bits)):
            # These are packed along the outputs.
            return Decoder(_added(sources, transpose(zero)), _coding_of(scheme), transposed=True)
    elif zero.shape == scale.shape and zero.element in (INT8, *_FP8, *PLAIN_FLOATS):
        return Decoder(_added(sources, zero))
    raise weight.problem(
        f"is {zero.element.name} {list(zero.shape)}, which does not match the scales "
        f"{list(scale.shape)}",
        "_zero_point",
    )


def _groups(
    weight: StoredWeight, shape: Shape, block: Shape, sources: list[LazyTensor]
) -> Groups | None:
    if "_g_idx" not in weight.parts:
        return None
    if not (len(shape) == len(sources[1].shape) == 2 and block[0] == 1):
        raise weight.problem("does not give a group for each column", "_g_idx")
    if weight.groups_of_columns("_g_idx", shape[1], block[1]) is None:
        return None
    return Groups(_added(sources, weight.parts["_g_idx"]), sources[1].shape[1])


def _fused_rows(name: str, rows: int, config: Mapping[str, Any]) -> list[int]:
    """The heights of the parts, if this is a weight that was fused before it was saved."""
    settings = Settings(config)
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    match name.split(".")[-2:]:
        case ["qkv_proj", "weight"] if not settings.problems:
            shares = [heads, kv_heads, kv_heads]
        case ["gate_up_proj", "weight"]:
            shares = [1, 1]
        case _:
            return []
    unit, rest = divmod(rows, sum(shares))
    return [unit * share for share in shares] if unit and not rest else []


def _with_a_scale_per_part(
    codes: LazyTensor, scale: LazyTensor, heights: Sequence[int], to: ElementType
) -> LazyTensor:
    parts, row = [], 0
    for index, height in enumerate(heights):
        part = codes.narrow(0, row, height)
        parts.append(affine(part, scale.narrow(0, index, 1), part.shape, to))
        row += height
    return Joined(tuple(parts), 0, codes.shape, to)
