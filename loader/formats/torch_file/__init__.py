"""Files of torch.save, read without torch and without running anything that they name."""

from shardload.loader.formats.torch_file.reader import is_torch_file, read_shard

__all__ = ["is_torch_file", "read_shard"]
