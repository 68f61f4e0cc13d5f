"""bitsandbytes: NF4 and FP4, in blocks of the flattened weight, and int8 with a scale per row."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from shardload.loader.core.config import Settings, parse_object
from shardload.loader.core.dtypes import FLOAT32, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import MAX_DIMENSIONS, quote
from shardload.loader.core.formulas import stream
from shardload.loader.core.values import LazyTensor, Shape, Stored
from shardload.loader.core.views import reshape
from shardload.loader.quant.decoder import Decoder
from shardload.loader.quant.known_keys import BITSANDBYTES_STATE, refused_keys
from shardload.loader.quant.recipe import decoded
from shardload.loader.quant.stored import (
    INT8,
    UINT8,
    Decoded,
    Spelling,
    StoredWeight,
    Tensors,
    bytes_of,
    is_dense,
    numbers_of,
    stems,
)

_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096
# Rounded: they only vouch for the file's own table, which the library's kernels do not read.
_TABLES = {
    "nf4": (
        *(-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0),
        *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1),
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
_NESTED = (".nested_absmax", ".nested_quant_map")
_PARTS = ("", ".absmax", ".quant_map", *_NESTED, *(_STATE + kind for kind in _TABLES))
_INT8_PARTS = (".weight", ".SCB", ".weight_format")
# GPTQModel holds the parts as buffers, whose names can have no dots.
_ANY_STATE = ".quant_state"
_SPELLINGS = (
    *(Spelling(part, f"_{part[1:]}") for part in (".absmax", ".quant_map", *_NESTED, _ANY_STATE)),
    Spelling(".SCB", ".weight_scb"),
)


class BitsAndBytes:
    """Each weight has its own settings beside it, so the config's are not needed."""

    replaces_layers: ClassVar[bool] = True

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        states = [name.partition(_STATE)[0] for name in tensors if _STATE in name]
        names = dict.fromkeys((*states, *stems(tensors, ".absmax", ".quant_map", "_quant_state")))
        bare = [name for name in stems(tensors, ".weight") if _is_int8(tensors[f"{name}.weight"])]
        modules = dict.fromkeys((*stems(tensors, ".SCB"), *bare))
        weights = [
            *(StoredWeight.among(tensors, name, name, _PARTS) for name in names),
            *(StoredWeight.among(tensors, f"{name}.weight", name, _INT8_PARTS) for name in modules),
        ]
        return [weight.with_spellings(tensors, _SPELLINGS) for weight in weights]

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        return (_four_bits if weight.name == weight.stem else _eight_bits)(weight, element)


def _is_int8(value: LazyTensor) -> bool:
    return value.element is INT8 and len(value.shape) == 2


def _eight_bits(weight: StoredWeight, element: ElementType) -> Decoded:
    codes = weight.need(".weight", [INT8])
    if not _is_int8(codes):
        raise weight.problem(f"has the shape {list(codes.shape)}, not that of a matrix", ".weight")
    largest = weight.need(".SCB", PLAIN_FLOATS, codes.shape[:1])
    order = weight.parts.get(".weight_format")
    if order is not None and (order.numel() != 1 or any(bytes_of(order))):
        raise weight.problem(
            "names a GPU's tiled order, which is not supported; save the model again with a "
            "current bitsandbytes",
            ".weight_format",
        )
    decoder = Decoder(block=(max(codes.shape[1], 1),), scale=Decoder(1), times=1 / 127)
    return Decoded(decoded(decoder, [codes, largest], codes.shape, element), "bitsandbytes int8")


def _four_bits(weight: StoredWeight, element: ElementType) -> Decoded:
    part, kind, state = _state_of(weight)
    shape, size = _shape_in(state), state.size("blocksize")
    is_nested = any(each in weight.parts for each in _NESTED) or "nested_offset" in state.values
    if is_nested:
        outer, offset = (
            state.size("nested_blocksize"),
            state.number("nested_offset", positive=False),
        )
    state.check(quote(weight.name_of(part)))

    table = _table(weight, ".quant_map", 16)
    if any(abs(ours - theirs) > 1e-3 for ours, theirs in zip(_TABLES[kind], table, strict=True)):
        raise weight.problem(f"is not the table of {kind.upper()}", ".quant_map")
    count = math.prod(shape)
    width = count if shape[-1] % 2 else shape[-1]  # Rows of an odd width begin within a byte.
    rows, blocks = count // width, -(-count // size)
    absmax = weight.need(".absmax", [UINT8] if is_nested else PLAIN_FLOATS, (blocks,))
    crosses_rows = rows > 1 and width % size != 0
    sources = [_codes(weight, shape, rows), absmax if crosses_rows else reshape(absmax, (rows, -1))]
    scale = Decoder(1)
    if is_nested:
        coding = stream(8, 8, table=_table(weight, ".nested_quant_map", 256))
        sources.append(weight.need(".nested_absmax", PLAIN_FLOATS, (-(-blocks // outer),)))
        scale = Decoder(1, coding, (outer,), Decoder(2), plus=offset)
        scale = scale if crosses_rows else replace(scale, flat_width=blocks // rows)
    coding = stream(4, 8, table=table, order=(1, 0))
    decoder = Decoder(0, coding, (size,), scale, flat_width=width * crosses_rows)
    value = reshape(decoded(decoder, sources, (rows, width), element), shape)
    return Decoded(value, f"bitsandbytes {kind.upper()} in blocks of {size}")


def _state_of(weight: StoredWeight) -> tuple[str, str, Settings]:
    """The part that has the settings, the kind of the codes, and the settings."""
    parts = [part for part in weight.parts if part.startswith(_ANY_STATE)]
    if len(parts) != 1:
        names = " and ".join(quote(weight.stem + _STATE + kind) for kind in _TABLES)
        raise weight.problem(f"is quantized, so it needs exactly one of {names}")
    text = weight.need(part := parts[0], [UINT8])
    if text.nbytes > _MAX_STATE_BYTES:
        raise weight.problem(f"is larger than the limit of {_MAX_STATE_BYTES:,} bytes", part)
    state = Settings(
        parse_object(bytes_of(text).decode(errors="replace"), quote(weight.name_of(part)))
    )
    kinds = [kind for kind in _TABLES if part in (_ANY_STATE, _STATE + kind)]
    kind = state.choice("quant_type", kinds, kinds[0])
    state.problems += refused_keys(state.values, BITSANDBYTES_STATE)
    return part, kind, state


def _shape_in(state: Settings) -> Shape:
    sizes = state.get("shape")
    if isinstance(sizes, list) and 0 < len(sizes) <= MAX_DIMENSIONS:
        return tuple(state.within({"shape": size}).size("shape") for size in sizes)
    state.reject("shape", "it must be a list of sizes")
    return ()


def _table(weight: StoredWeight, part: str, size: int) -> tuple[float, ...]:
    table = numbers_of(weight.need(part, [FLOAT32], (size,)))
    if not abs(table).max() <= 1:
        raise weight.problem("has values outside -1 to 1: the file is damaged", part)
    return tuple(table.tolist())


def _codes(weight: StoredWeight, shape: Shape, rows: int) -> LazyTensor:
    codes, nbytes = weight.need(""), -(-math.prod(shape) // 2)
    if codes.element is not UINT8 and isinstance(codes, Stored) and is_dense(codes):
        # For FSDP, the same bytes are labelled as floats (`bnb_4bit_quant_storage`).
        codes = Stored(codes.file, codes.offset, (codes.nbytes,), (1,), UINT8)
    if codes.element is not UINT8 or codes.nbytes != nbytes:
        raise weight.problem(
            f"has {codes.nbytes:,} bytes of {weight.parts[''].element.name}, but its shape "
            f"{list(shape)} takes {nbytes:,} of uint8"
        )
    return reshape(codes, (rows, -1))


def read_bitsandbytes(settings: Settings, source: str) -> BitsAndBytes:
    return BitsAndBytes()
