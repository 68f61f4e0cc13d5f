"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, stored with the inputs along the rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shardload.loader.core.config import Settings
from shardload.loader.core.dtypes import PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import quote
from shardload.loader.core.formulas import stream
from shardload.loader.core.values import Computed, LazyTensor, Shape
from shardload.loader.core.views import transpose
from shardload.loader.quant.decoder import Decoder, Groups
from shardload.loader.quant.recipe import decoded
from shardload.loader.quant.stored import (
    INT32,
    MAX_SCHEMES,
    Decoded,
    Method,
    StoredWeight,
    Tensors,
    bytes_of,
    stems,
    unsupported,
    word,
)

if TYPE_CHECKING:
    import torch

_PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
_ALL_INPUTS = -1
_AWQ_CODES = stream(4, order=(0, 4, 1, 5, 2, 6, 3, 7))
_AWQ, _V1, _V2 = "AWQ", "GPTQ", "GPTQ v2"
_GPTQ_LAYOUTS = {"gptq": _V1, "gptq-v2": _V2}
_AUTO_ROUND_LAYOUTS = {
    **dict.fromkeys(("auto-round", "auto-round:gptqmodel"), _V2),
    **dict.fromkeys(("auto", "auto-round:gptq", "auto-round:auto-gptq"), _V1),
    **dict.fromkeys(("auto-round:awq", "auto-round:auto-awq"), _AWQ),
}
_EARLY_BACKEND = re.compile(r"(?:auto-round:)?(?:auto-)?(gptq|awq)(?::.*)?")
"""Before `packing_format`, the name of a kernel said which it is."""
# These take the one off whole words, so a zero point of 0 borrows from its neighbour.
_BORROWING_WRITERS = re.compile(r"gptqmodel:(0\.9|[1-5])\.")


class Width(NamedTuple):
    bits: int
    group_size: int

    def __str__(self) -> str:
        extent = "per channel" if self.group_size < 0 else f"in groups of {self.group_size}"
        return f"int{self.bits} {extent}"


@dataclass(frozen=True)
class Grouped:
    replaces_layers: ClassVar[bool] = True
    layout: str
    widths: Collection[Width]
    """A module's tensors tell which is its own: the config's names are regular expressions."""
    symmetric: bool
    reorders: bool | None
    """`desc_act`, if it is stated and holds for all modules."""
    borrows: bool
    """Whether the config names one of `_BORROWING_WRITERS`."""

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        modules = stems(tensors, ".qweight", ".qzeros")
        return [StoredWeight.among(tensors, f"{name}.weight", name, _PARTS) for name in modules]

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        codes, zeros = weight.need(".qweight", [INT32]), weight.need(".qzeros", [INT32])
        scales = weight.need(".scales", PLAIN_FLOATS)
        width, shape = self._choose(weight, codes, zeros, scales)
        size = shape[1] if width.group_size == _ALL_INPUTS else width.group_size
        layout = self.layout
        if layout == _AWQ:
            if ".g_idx" in weight.parts:
                raise weight.problem("belongs to GPTQ, but the config names AWQ", ".g_idx")
            zero, sources = Decoder(2, _AWQ_CODES), [codes, scales, zeros]
            decoder = Decoder(0, _AWQ_CODES, (size, 1), Decoder(1), zero, transposed=True)
        else:
            layout, zeros, less = self._zero_points(weight, zeros, width.bits)
            sources, groups = [transpose(codes), scales, zeros], None
            if self._is_reordered(weight, shape[1], size):
                sources, groups = [*sources, weight.parts[".g_idx"]], Groups(3, scales.shape[0])
            zero = Decoder(2, stream(width.bits, offset=-less), transposed=True)
            scale = Decoder(1, transposed=True)
            decoder = Decoder(0, stream(width.bits), (size,), scale, zero, groups=groups)
        return Decoded(decoded(decoder, sources, shape, element), f"{layout}, {width}")

    def _choose(
        self, weight: StoredWeight, codes: LazyTensor, zeros: LazyTensor, scales: LazyTensor
    ) -> tuple[Width, Shape]:
        """The one width that gives the tensors their shapes, and the shape of the weight."""
        found, readings = [value.shape for value in (codes, zeros, scales)], {}
        is_matrix = all(len(shape) == 2 and all(shape) for shape in found)
        for width in self.widths if is_matrix else ():
            outputs, is_awq = scales.shape[1], self.layout == _AWQ
            inputs = codes.shape[0] if is_awq else codes.shape[0] * 32 / width.bits
            size = inputs if width.group_size == _ALL_INPUTS else min(width.group_size, inputs)
            groups, words = -(-inputs // size), outputs * width.bits / 32
            packed = (inputs, words) if is_awq else (codes.shape[0], outputs)
            if inputs % 1 == 0 and found == [packed, (groups, words), (groups, outputs)]:
                readings[width.bits, size] = width, (outputs, int(inputs))
        if len(readings) == 1:
            return readings.popitem()[1]
        listed = ", ".join(map(str, list(self.widths)[:8]))
        raise weight.problem(
            f"has qweight {list(codes.shape)}, qzeros {list(zeros.shape)} and scales "
            f"{list(scales.shape)}, which fits {'several' if readings else 'none'} of the config's "
            f"schemes ({self.layout}: {listed})"
        )

    def _is_reordered(self, weight: StoredWeight, columns: int, size: int) -> bool:
        import numpy as np

        if ".g_idx" not in weight.parts:
            if self.reorders and size < columns:
                raise weight.problem("is missing, and desc_act is true", ".g_idx")
            return False
        groups = weight.groups_of_columns(".g_idx", columns, size)
        if groups is None:
            return False
        if np.bincount(groups).max() > size:
            raise weight.problem(f"puts more than {size} columns in a group", ".g_idx")
        if self.reorders is False:
            raise weight.problem(
                "is out of order, but desc_act is false, and engines differ in which they follow; "
                "if the model was quantized with desc_act, set it to true",
                ".g_idx",
            )
        return True

    def _zero_points(
        self, weight: StoredWeight, zeros: LazyTensor, bits: int
    ) -> tuple[str, LazyTensor, int]:
        """The version, the words, and what was taken off each code: the versions differ in that.

        Of a symmetric weight, one row is read.
        """
        if self.symmetric:
            stored, ones = _as_number(zeros.narrow(0, 0, 1), bits)
            middle = {_V1: (1 << bits - 1) - 1, _V2: 1 << bits - 1}
            version = next((name for name in middle if stored == middle[name] * ones), None)
            # Releases say "gptq" over version 2's values. As version 1 they would not be symmetric.
            if version in (self.layout, _V2):
                return version, zeros, int(version == _V1)
            if version:
                raise weight.problem(
                    "has the symmetric zero points of the checkpoint_format gptq, which the "
                    "config does not name; correct the config",
                    ".qzeros",
                )
        if self.layout == _V1:
            stored, all_set = _as_number(zeros, bits)
            for shift in range(bits):
                all_set &= stored >> shift
            if all_set and self.borrows and bits in (2, 4, 8):
                return _V1, Computed.whole(_PlusOnes(zeros, bits), zeros.shape, INT32), 0
            if all_set:
                raise weight.problem(
                    f"holds {(1 << bits) - 1}, which GPTQ's libraries read in different ways; save "
                    "the model with the checkpoint_format gptq_v2",
                    ".qzeros",
                )
        return self.layout, zeros, int(self.layout == _V1)


@dataclass(frozen=True)
class _PlusOnes:
    """Adds 1 to each code of each word, with carries."""

    words: LazyTensor
    bits: int

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.words.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].add(0xFFFF_FFFF // ((1 << self.bits) - 1))


def _as_number(words: LazyTensor, bits: int) -> tuple[int, int]:
    """The bit stream as one integer, and another in which each of its codes is 1."""
    ones = ((1 << 8 * words.nbytes) - 1) // ((1 << bits) - 1)
    return int.from_bytes(bytes_of(words), "little"), ones


def read_gptq(settings: Settings, source: str) -> Grouped:
    stated = {word(settings.get(key)) for key in ("checkpoint_format", "format")} - {"none"}
    if unknown := stated - _GPTQ_LAYOUTS.keys():
        raise unsupported(source, f"GPTQ in the format {quote(min(unknown))}")
    if len(stated) > 1:
        settings.reject("format", "checkpoint_format names the other version")
    if word(settings.get("pack_dtype", "int32")).removeprefix("torch.") != "int32":
        settings.reject("pack_dtype", "supported is int32")
    return _grouped(_GPTQ_LAYOUTS[min(stated, default="gptq")], settings)


def read_awq(settings: Settings, source: str) -> Grouped:
    for key in ("version", "format", "checkpoint_format"):
        if word(settings.get(key, "gemm")) != "gemm":
            raise unsupported(source, f"AWQ in the {key} {quote(settings.get(key))}")
    if word(settings.get("backend")) == "llm-awq":
        raise unsupported(source, "AWQ for the backend llm-awq")
    older = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size")}
    stated = {key: value for key, value in settings.values.items() if value is not None}
    return _grouped(_AWQ, settings.within(older | stated))


def read_auto_round(settings: Settings, source: str) -> Method:
    if not word(settings.get("data_type", "int")).startswith("int"):
        from shardload.loader.quant.schemes import read_auto_round_floats

        return read_auto_round_floats(settings, source)
    stated = settings.get("packing_format")
    if stated is None and (early := _EARLY_BACKEND.fullmatch(word(settings.get("backend")))):
        stated = f"auto-round:{early[1]}"
    if not (layout := _AUTO_ROUND_LAYOUTS.get(word(stated))):
        raise unsupported(source, f"auto-round in the packing_format {quote(stated)}")
    return _grouped(layout, settings)


def _grouped(layout: str, settings: Settings) -> Grouped:
    everywhere = [settings]
    shared = {key: settings.get(key) for key in ("bits", "group_size", "sym", "desc_act")}
    for key in ("dynamic", "extra_config"):  # Settings for single modules.
        modules = settings.within(settings.section(key))
        for name in modules.values:
            own = modules.section(name)
            if own.get("bits") not in (16, 32):
                everywhere.append(settings.within({**shared, **own}))
    widths = dict.fromkeys(_width(each, layout) for each in everywhere)
    if len(widths) > MAX_SCHEMES:
        settings.problems.append(f"it has more different schemes than the limit of {MAX_SCHEMES}")
    orders = {None if e.get("desc_act") is None else e.flag("desc_act") for e in everywhere}
    symmetric = all(each.flag("sym", True) for each in everywhere)
    reorders = orders.pop() if len(orders) == 1 else None
    writers = meta.get("quantizer") if isinstance(meta := settings.get("meta"), Mapping) else None
    return Grouped(
        layout, widths, symmetric, reorders, bool(_BORROWING_WRITERS.search(word(writers)))
    )


def _width(settings: Settings, layout: str) -> Width:
    bits = settings.size("bits")
    if layout == _AWQ and bits != 4:
        settings.reject("bits", "AWQ is supported with 4")
    elif not 2 <= bits <= 8:
        settings.reject("bits", "supported are 2 to 8")
    if not word(settings.get("data_type", "int")).startswith("int"):
        settings.reject("data_type", "supported is int")
    if settings.get("group_size") == _ALL_INPUTS:
        return Width(bits, _ALL_INPUTS)
    return Width(bits, settings.size("group_size", 128))
