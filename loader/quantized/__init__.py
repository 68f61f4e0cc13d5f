"""Quantized language models, as checkpoints of the floats that they stand for."""

from shardload.loader.quantized.dequantizing import dequantized, holds_quantized, is_blank_bias
from shardload.loader.quantized.methods import quantization_method

__all__ = ["dequantized", "holds_quantized", "is_blank_bias", "quantization_method"]
