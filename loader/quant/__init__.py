"""Decoding quantized weights, and computing on those that stay packed."""
