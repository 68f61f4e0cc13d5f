"""Quantized language models, as checkpoints of the floats that they stand for."""

from shardload.loader.quantized.dequantizing import dequantized, holds_quantized, is_blank_bias
from shardload.loader.quantized.methods import quantization_method
from shardload.loader.quantized.recipe import is_quantized

__all__ = ["dequantized", "holds_quantized", "is_blank_bias", "is_quantized", "quantization_method"]
