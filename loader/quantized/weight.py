"""One quantized weight: which scheme its tensors fit, and the lazy value that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.dtypes import BY_CODE, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.settings import Settings
from shardload.loader.core.values import Joined, LazyTensor, Shape, Stored, replaced
from shardload.loader.quantized.affine import affine, by_column, fits_grid
from shardload.loader.quantized.bits import packed_length, unpacked
from shardload.loader.quantized.schemes import PER_TENSOR, Scheme

FP8 = tuple(BY_CODE[code] for code in ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"))
INT8, _INT32 = BY_CODE["I8"], BY_CODE["I32"]
_INDICES = (_INT32, BY_CODE["I64"])
_FP8_PER_TENSOR = Scheme(True, 8, PER_TENSOR)
_SCALE_TYPES = (*PLAIN_FLOATS, BY_CODE["F8_E8M0"])

PARTS = ("", "_packed", "_scale", "_scale_inv", "_zero_point", "_shape", "_g_idx")
"""What follows the name of a weight, in the names of the tensors that store it."""


@dataclass
class QuantizedWeight:
    name: str
    parts: Mapping[str, LazyTensor]
    """By their suffix in `PARTS`."""

    def dequantized(
        self, schemes: Sequence[Scheme], element: ElementType, config: Mapping[str, Any]
    ) -> tuple[LazyTensor, Scheme]:
        stored = self._one_of("", "_packed")
        scale = self._one_of("_scale", "_scale_inv")  # Both multiply, despite the name.
        if stored.element in PLAIN_FLOATS:
            raise self._problem(
                f"is {stored.element.name} but has a scale, which may or may not be applied "
                "already; if it is, ignore the scales and zero points"
            )
        if scale.element not in _SCALE_TYPES:
            raise self._problem(f"has a scale of {scale.element.name}, not of floats")
        shape = self._stated_shape() if "_packed" in self.parts else stored.shape
        possible = [scheme for scheme in schemes if self._can_store(scheme, stored, shape)]
        if _FP8_PER_TENSOR in possible and len(self.parts) == len(shape) == 2 and all(shape):
            heights = self._fused_rows(shape[0], config)
            if heights and scale.shape == (len(heights),):
                return _with_a_scale_per_part(stored, scale, heights, element), _FP8_PER_TENSOR
        scheme, block = self._choose(possible, scale, shape, schemes)
        if "_packed" in self.parts:
            stored = unpacked(stored, scheme.bits, shape[-1], signed=True)
        return self._value(scheme, stored, scale, block, element), scheme

    def _problem(self, predicate: str, suffix: str = "") -> CheckpointError:
        return CheckpointError(f"{quote(self.name + suffix)} {predicate}")

    def _one_of(self, *suffixes: str) -> LazyTensor:
        found = [self.parts[suffix] for suffix in suffixes if suffix in self.parts]
        if len(found) != 1:
            names = " and ".join(quote(self.name + suffix) for suffix in suffixes)
            raise self._problem(f"is quantized, so it needs exactly one of {names}")
        return found[0]

    def _stated_shape(self) -> Shape:
        """The one value that is read early: packing hides the width of a weight's last word."""
        value = self.parts.get("_shape")
        if value is None or value.element not in _INDICES or value.shape not in ((2,), (3,)):
            raise self._problem("is missing, or is not a list of 2 or 3 sizes", "_shape")
        if not (isinstance(value, Stored) and value.strides == (1,)):
            return tuple(value.read().tolist())
        data, size = value.file.read(value.offset, value.nbytes), value.element.size
        return tuple(
            int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)
        )

    def _can_store(self, scheme: Scheme, stored: LazyTensor, shape: Shape) -> bool:
        if len(shape) < 2:
            return False
        if "_packed" not in self.parts:
            return stored.element in (FP8 if scheme.is_float else (INT8,))
        words = (*shape[:-1], packed_length(shape[-1], scheme.bits))
        return not scheme.is_float and stored.element is _INT32 and stored.shape == words

    def _choose(
        self, possible: Sequence[Scheme], scale: LazyTensor, shape: Shape, named: Sequence[Scheme]
    ) -> tuple[Scheme, Shape]:
        """The tensors decide, not the config's `targets`: those are regular expressions."""
        readings: dict[tuple[int, Shape], Scheme] = {}
        for scheme in sorted(possible, key=lambda scheme: not scheme.symmetric):
            for block in scheme.blocks(shape):
                if fits_grid(scale.shape, shape, block):
                    # Schemes are the same reading if they differ only in what does not matter.
                    bits = scheme.bits if "_packed" in self.parts else 8
                    clipped = tuple(max(min(pair), 1) for pair in zip(block, shape, strict=True))
                    readings.setdefault((bits, clipped), scheme)
        if len(readings) == 1:
            (_, block), scheme = readings.popitem()
            return scheme, block
        stored = self._one_of("", "_packed")
        verdict = "several" if readings else "none"
        listed = ", ".join(map(str, list(readings.values() or named)[:8])) or "it names none"
        raise self._problem(
            f"of shape {list(shape)} is stored as {stored.element.name} {list(stored.shape)} with "
            f"scales {list(scale.shape)}, which fits {verdict} of the config's schemes ({listed})"
        )

    def _value(
        self, scheme: Scheme, codes: LazyTensor, scale: LazyTensor, block: Shape, to: ElementType
    ) -> LazyTensor:
        zero = self._zero_point(scheme, scale)
        if (groups := self.parts.get("_g_idx")) is not None:
            grouped = len(codes.shape) == len(scale.shape) == 2 and block[0] == 1
            if not grouped or groups.shape != codes.shape[1:] or groups.element not in _INDICES:
                raise self._problem("does not give a group for each column", "_g_idx")
            scale = by_column(scale, groups, block[1], f"{self.name}_g_idx")
            if zero is not None:
                zero = by_column(zero, groups, block[1], f"{self.name}_g_idx")
            block = (1, 1)
        return affine(codes, scale, block, to, zero=zero)

    def _zero_point(self, scheme: Scheme, scale: LazyTensor) -> LazyTensor | None:
        zero = self.parts.get("_zero_point")
        if zero is None:
            if not scheme.symmetric:
                raise self._problem("is missing, and the scheme is asymmetric", "_zero_point")
            return None
        if "_packed" in self.parts and zero.element is _INT32 and len(scale.shape) > 1:
            rows, dim = scale.shape[-2], len(scale.shape) - 2
            if zero.shape == replaced(scale.shape, dim, packed_length(rows, scheme.bits)):
                return unpacked(zero, scheme.bits, rows, dim, signed=True)
        elif zero.shape == scale.shape and zero.element in (INT8, *FP8, *PLAIN_FLOATS):
            return zero
        raise self._problem(
            f"is {zero.element.name} {list(zero.shape)}, which does not match the scales "
            f"{list(scale.shape)}",
            "_zero_point",
        )

    def _fused_rows(self, rows: int, config: Mapping[str, Any]) -> list[int]:
        """The heights of the parts, if this is a weight that was fused before it was saved."""
        settings = Settings(config)
        heads = settings.size("num_attention_heads")
        kv_heads = settings.size("num_key_value_heads", heads)
        match self.name.split(".")[-2:]:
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
