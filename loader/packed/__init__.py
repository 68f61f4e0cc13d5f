"""Quantized weights that stay at their stored width, and are expanded only as they are used."""

from shardload.loader.packed.choice import Quantized, keeps_packed, quantized_mode
from shardload.loader.packed.layout import can_be_packed
from shardload.loader.packed.packing import Packing, packed_bytes
from shardload.loader.packed.weight import is_packed

__all__ = [
    "Packing",
    "Quantized",
    "can_be_packed",
    "is_packed",
    "keeps_packed",
    "packed_bytes",
    "quantized_mode",
]
