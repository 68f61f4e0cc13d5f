"""What bytes mean: the formats of files, and the layouts of folders."""

from shardload.loader.core.checkpoint import Source
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.opening import OpenOptions, open_checkpoint

__all__ = ["OpenOptions", "Source", "open_checkpoint", "open_folder"]
