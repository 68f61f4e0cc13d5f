"""GGUF, llama.cpp's format, read as the model of transformers that it was converted from."""

from shardload.loader.formats.gguf.model import read_shard

__all__ = ["read_shard"]
