"""Quantized language models, as checkpoints of the floats that they stand for."""

from shardload.loader.quantized.dequantizing import dequantized, holds_quantized
from shardload.loader.quantized.methods import quantization_method

__all__ = ["dequantized", "holds_quantized", "quantization_method"]
