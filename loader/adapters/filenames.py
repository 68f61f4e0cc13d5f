"""What the files in an adapter's folder are called."""

from shardload.loader.core.files import Folder

PEFT_CONFIG = "adapter_config.json"
PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def files_with_suffix(folder: Folder, suffixes: tuple[str, ...]) -> list[str]:
    return [n for n in folder.names() if n.lower().endswith(suffixes) and not n.startswith(".")]
