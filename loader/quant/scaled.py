"""The schemes whose tensors are `weight` and `weight_scale`, and which one a weight's fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shardload.loader.core.config import Settings
from shardload.loader.core.dtypes import BY_CODE, FP4_PAIR, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.formulas import EXPONENTS, FP4_PAIRS, Coding, packed_length, stream
from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.core.views import reshape, transpose
from shardload.loader.quant.decoder import Decoder, Groups, fits_grid, grid_of
from shardload.loader.quant.recipe import affine, decoded
from shardload.loader.quant.stored import (
    INDICES,
    INT8,
    INT32,
    UINT8,
    Decoded,
    Spelling,
    StoredWeight,
    Tensors,
    numbers_of,
)

_WHOLE = 0  # In a scheme's block: all rows, or all columns.
PER_TENSOR, PER_CHANNEL = (_WHOLE, _WHOLE), (1, _WHOLE)

MX_BLOCK = (1, 32)
DIVIDING, MULTIPLYING = "_global_scale", "_scale_2"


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
        """The MX formats store a power of two as a byte, and some exporters of FP8 blocks do."""
        return self.is_float and not self.overall and (self.block == MX_BLOCK or self.block[0] > 1)

    @property
    def has_pairs(self) -> bool:
        return self.is_float and self.bits == 4

    def __str__(self) -> str:
        names: dict[Shape, str] = {PER_TENSOR: "per tensor", PER_CHANNEL: "per channel"}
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


FP8_PER_TENSOR = Scheme(True, 8, PER_TENSOR)

_FP8 = tuple(BY_CODE[code] for code in ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"))
_CODES = (INT8, FP4_PAIR, *_FP8)
_SCALE_TYPES = (*PLAIN_FLOATS, BY_CODE["F8_E8M0"])
_OVERALL = (DIVIDING, MULTIPLYING)
_PARTS = ("", "_packed", "_scale", "_scale_inv", "_zero_point", "_shape", "_g_idx", *_OVERALL)
_SPELLINGS = (
    Spelling("_scale_inv", ".scale", ".weight"),  # DeepSeek's own.
    Spelling("_scale_inv", ".qscale_weight", ".weight"),  # Mistral's own.
    # ModelOpt's, for a stack of experts, whose name does not end in `weight`.
    *(Spelling(part, f"_weight{part}") for part in ("_scale", "_scale_inv", *_OVERALL)),
)
"""They are tried only for a weight that lacks the usual scale."""
_BYTES = (UINT8, INT8, FP4_PAIR)
"""What exporters label pairs of FP4 codes as."""


@dataclass(frozen=True)
class Scaled:
    replaces_layers: ClassVar[bool] = False
    schemes: Iterable[Scheme]
    divides: bool = False
    """Whether `weight_scale_inv` is what its name says. For most exporters it is a factor."""
    transposes_codes_alone: bool = False
    """Whether a stack of [inputs, outputs] may have scales that are still [outputs, 1]."""

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        names: dict[str, None] = {}
        text = "\n".join([*tensors, ""])  # Most checkpoints have only two of the parts.
        parts = [part for part in _PARTS if f"{part}\n" in text]
        for name, value in tensors.items():
            is_codes = value.element in _CODES and len(value.shape) > 1
            is_bytes = value.element is UINT8 and "scale" not in name
            if name.endswith("_packed") and value.element not in PLAIN_FLOATS:
                names[name.removesuffix("_packed")] = None
            elif (
                (is_codes and "_zero_point" not in name and not name.endswith("scale"))
                or f"{name}_scale_inv" in tensors
                or (name.endswith("weight") and f"{name}_scale" in tensors)
                or (name.endswith("weight") and f"{name}{MULTIPLYING}" in tensors)
                or (is_bytes and _among(tensors, name, parts).other_names)
            ):
                names[name] = None
        return [_among(tensors, name, parts) for name in names]

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        codes = _one_of(weight, "", "_packed")
        if len(codes.shape) != 3:
            return self._decode(weight, element, config)
        readings: list[Decoded] = []
        errors = []
        for turned in self._ways_round(weight, codes):
            parts = {p: transpose(v) if p in turned else v for p, v in weight.parts.items()}
            try:
                value, scheme = self._decode(replace(weight, parts=parts), element, config)
            except CheckpointError as error:
                errors.append(error)
                continue
            if readings and len(turned) == 1 and codes.shape[1] == codes.shape[2] > 1:
                raise weight.problem(
                    "is square, so its scales may belong to its rows or to its columns; "
                    "use a release in another scheme"
                )
            readings.append(Decoded(transpose(value) if turned else value, scheme))
        if not readings:
            raise errors[0]
        return readings[0]

    def _ways_round(self, weight: StoredWeight, codes: LazyTensor) -> list[set[str]]:
        """The parts to transpose for each reading of a stack, with the stored order first.

        Pairs, groups and channels run along the inputs, which some models hold as the rows.
        """
        stacked = {part for part, value in weight.parts.items() if len(value.shape) == 3}
        ways = [set(), *[stacked] * (len(stacked) > 1)]
        scale = _one_of(weight, "_scale", "_scale_inv")
        one_for_each_column = scale.shape[1:] in (codes.shape[2:], (codes.shape[2], 1))
        if self.transposes_codes_alone and one_for_each_column:
            ways.append({""})
        return ways

    def _decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        codes = _one_of(weight, "", "_packed")
        scale = _one_of(weight, "_scale", "_scale_inv")
        if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # As ModelOpt's blocks are.
            scale = reshape(scale, scale.shape[::2])
        if self.divides:
            weight.need("_scale_inv", PLAIN_FLOATS)
        if codes.element in PLAIN_FLOATS:
            raise weight.problem(
                f"is {codes.element.name} but has a scale, which may or may not be applied "
                "already; if it is, ignore the scales and zero points"
            )
        # Signed bytes are pairs only where no scheme has integers.
        has_pairs = codes.element in _BYTES and (
            codes.element is not INT8 or all(each.is_float for each in self.schemes)
        )
        shape = _shape_of(weight, codes, has_pairs)
        possible = [
            each
            for each in self.schemes
            if each.has_pairs == has_pairs and _can_store(each, weight, codes, shape)
        ]
        if FP8_PER_TENSOR in possible and len(weight.parts) == len(shape) == 2 and all(shape):
            is_one = self.divides or scale.numel() == 1
            heights = [] if is_one else _fused_rows(weight.name, shape[0], config)
            if heights and scale.shape == (len(heights),) and scale.element in _SCALE_TYPES:
                value = _with_a_scale_per_part(codes, scale, heights, element)
                return Decoded(value, str(FP8_PER_TENSOR))
        scheme, block = self._choose(weight, possible, scale, shape)
        sources = [codes, scale]
        coding = _coding_of(scheme) if has_pairs or codes.element is INT32 else None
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


def _among(tensors: Tensors, name: str, parts: Iterable[str]) -> StoredWeight:
    weight = StoredWeight.among(tensors, name, name, parts)
    has_scale = "_scale" in weight.parts or "_scale_inv" in weight.parts
    return weight if has_scale else weight.with_spellings(tensors, _SPELLINGS)


def _one_of(weight: StoredWeight, *parts: str) -> LazyTensor:
    found = [weight.parts[part] for part in parts if part in weight.parts]
    if len(found) != 1:
        names = " and ".join(quote(weight.stem + part) for part in parts)
        raise weight.problem(f"is quantized, so it needs exactly one of {names}")
    return found[0]


def _shape_of(weight: StoredWeight, codes: LazyTensor, has_pairs: bool) -> Shape:
    if has_pairs and codes.shape:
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
    if scheme.has_pairs:
        return True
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
