"""Element types, described without torch, and the one rule for casting between them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.errors import CheckpointError, UsageError, quote

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True, eq=False)
class ElementType:
    code: str
    """Its name in safetensors headers."""
    name: str
    """Its name in torch."""
    bits: int

    def __reduce__(self) -> tuple[object, ...]:
        return element_of, (self.name,)  # Element types are compared by identity.

    @property
    def size(self) -> int:
        """Bytes per element."""
        if self.bits % 8:
            raise CheckpointError(f"{self.code} tensors pack elements within bytes: unsupported")
        return self.bits // 8

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.name)
        return dtype


FLOAT16 = ElementType("F16", "float16", 16)
BFLOAT16 = ElementType("BF16", "bfloat16", 16)
FLOAT32 = ElementType("F32", "float32", 32)
FLOAT64 = ElementType("F64", "float64", 64)
PLAIN_FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
FP4_PAIR = ElementType("F4", "float4_e2m1fn_x2", 8)
"""As in torch, a shape counts the pairs. A safetensors header counts the single values."""

_ELEMENTS = (
    *PLAIN_FLOATS,
    ElementType("BOOL", "bool", 8),
    *(ElementType(f"U{bits}", f"uint{bits}", bits) for bits in (8, 16, 32, 64)),
    *(ElementType(f"I{bits}", f"int{bits}", bits) for bits in (8, 16, 32, 64)),
    ElementType("C64", "complex64", 64),
    ElementType("F8_E4M3", "float8_e4m3fn", 8),
    ElementType("F8_E5M2", "float8_e5m2", 8),
    ElementType("F8_E8M0", "float8_e8m0fnu", 8),
    ElementType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
    ElementType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
    FP4_PAIR,
    ElementType("F4", "float4_e2m1fn", 4),  # Only in rows of an odd length, which torch lacks.
    ElementType("F6_E2M3", "float6_e2m3", 6),
    ElementType("F6_E3M2", "float6_e3m2", 6),
)
BY_CODE = {element.code: element for element in _ELEMENTS}
BY_NAME = {element.name: element for element in _ELEMENTS}

OVERFLOW_HEADING = "a cast would change the model"
_NICKNAMES = {
    "fp16": FLOAT16,
    "half": FLOAT16,
    "bf16": BFLOAT16,
    "fp32": FLOAT32,
    "float": FLOAT32,
    "fp64": FLOAT64,
    "double": FLOAT64,
}


@functools.cache
def element_of(dtype: torch.dtype | str) -> ElementType:
    """The element type of a torch dtype, or of a dtype's name as people type it."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    element = BY_NAME.get(name) or _NICKNAMES.get(name)
    if element is None:
        raise UsageError(f"unknown dtype {quote(str(dtype))}; use bfloat16, float16 or float32")
    return element


def float_element(dtype: torch.dtype | str) -> ElementType:
    """Like `element_of`, for a dtype that a model is to compute in."""
    element = element_of(dtype)
    if element not in PLAIN_FLOATS:
        raise UsageError(f"weights cannot be cast to {element.name}; use a 16- or 32-bit float")
    return element


def cast_problem(source: ElementType, target: ElementType) -> str | None:
    """Why stored values of one type must not become the other, or None if they may."""
    if source.bits % 8:
        return f"is {source.code}, which packs elements within bytes and is not supported"
    if source is target or (source in PLAIN_FLOATS and target in PLAIN_FLOATS):
        return None
    problem = f"is {source.name} but the model holds {target.name}"
    if target in PLAIN_FLOATS:
        return f"{problem}; it looks quantized, and a cast without its scale would be wrong"
    return f"{problem}; only 16-, 32- and 64-bit floats are cast"


def overflow_problem(name: str, source: ElementType, target: ElementType) -> str:
    """The message for a cast that turned a finite value into an infinite one."""
    fitting = "bfloat16 or float32" if target is FLOAT16 and source is not FLOAT64 else source.name
    return f"{quote(name)} has values too large for {target.name}; use the dtype {fitting}"
