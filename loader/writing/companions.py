"""The small files that go with a model's weights. Code is never among them."""

from collections.abc import Callable, Mapping
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.files import Folder
from shardload.loader.formats.described import is_companion
from shardload.loader.formats.family import families_of, optional_subfolder
from shardload.loader.quantized.methods import SETTINGS_FILES, stated_in
from shardload.loader.sources.folder import open_file, read_optional_json
from shardload.loader.writing.safetensors import write_json
from shardload.loader.writing.targets import Target

_CHUNK_BYTES = 1 << 20


def copy_companions(
    source: Folder,
    target: Target,
    config: Mapping[str, Any] | None,
    only: Callable[[str], bool] = lambda name: True,
) -> None:
    """Copy the tokenizer, generation settings and licence, and write `config` as config.json."""
    outdated = () if config is None or stated_in(config) else SETTINGS_FILES
    names = [
        name for name in filter(only, source.names()) if is_companion(name) and name not in outdated
    ]
    source.fetch(names)
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        file = open_file(source, name)
        with (target / name).open("xb") as copy:
            for offset in range(0, file.size, _CHUNK_BYTES):
                copy.write(file.read(offset, _CHUNK_BYTES))
    if config is not None:
        write_json(target / "config.json", config)


def copy_subfolders(model: Checkpoint, target: Target) -> None:
    """The configs and tokenizers that the model's family keeps in subfolders."""
    for name in (name for family in families_of(model) for name in family.subfolders):
        if inner := optional_subfolder(model.folder, name):
            copy_companions(inner, target / name, read_optional_json(inner, "config.json"))
