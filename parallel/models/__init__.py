"""The architectures: one module each, and one entry in registry.py."""

from shardload.parallel.models.options import BuildOptions, choose_dtype
from shardload.parallel.models.registry import ARCHITECTURES, build_model

__all__ = ["ARCHITECTURES", "BuildOptions", "build_model", "choose_dtype"]
