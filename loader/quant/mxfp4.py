"""MXFP4 as gpt-oss stores its experts: `_blocks` of 32 FP4 codes, and their `_scales`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardload.loader.core.config import Settings
from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.formulas import EXPONENTS, FP4_PAIRS
from shardload.loader.core.views import reshape
from shardload.loader.quant.decoder import Decoder
from shardload.loader.quant.recipe import decoded
from shardload.loader.quant.stored import UINT8, Decoded, StoredWeight, Tensors, stems

_PARTS = ("_blocks", "_scales")
# The model multiplies from the right, so it holds each expert as [inputs, outputs].
_DECODER = Decoder(0, FP4_PAIRS, (32,), Decoder(1, EXPONENTS), transposed=True)


class Mxfp4:
    replaces_layers: ClassVar[bool] = False

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        packed = {name: value for name, value in tensors.items() if value.element is UINT8}
        return [StoredWeight.among(tensors, name, name, _PARTS) for name in stems(packed, *_PARTS)]

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        blocks = weight.need("_blocks", [UINT8])
        if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
            raise weight.problem(
                f"has the shape {list(blocks.shape)}, not [experts, outputs, blocks, 16]", "_blocks"
            )
        experts, outputs, count, _ = blocks.shape
        scales = weight.need("_scales", [UINT8], blocks.shape[:-1])
        sources = reshape(blocks, (experts, outputs, 16 * count)), scales
        return Decoded(decoded(_DECODER, sources, (experts, 32 * count, outputs), element), "MXFP4")


def read_mxfp4(settings: Settings, source: str) -> Mxfp4:
    return Mxfp4()
