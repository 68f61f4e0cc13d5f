"""Which source a name such as a path or a Hub id belongs to.

A source is a module with `locate(name, options)`, and an entry in `SOURCES`. `locate` gives a
`Folder` (core/files.py) with the file in it that the name leads to, if it leads to one. It gives
None to leave the name to the sources after it.
"""

import importlib
import os
import re
from pathlib import Path
from typing import Protocol

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.sources.folder import open_file
from shardload.loader.sources.local import LocalFile
from shardload.loader.sources.options import HubOptions
from shardload.loader.sources.paths import BUCKET_SCHEME, is_address

_LOCAL = "shardload.loader.sources.local"
_FILE_NAME = r".*\.(safetensors|json|bin|pt|pth|ckpt|tar|gguf)$"

SOURCES = {
    _LOCAL: r"(?s).+",
    # A mistyped file name is not sent to the Hub. But GGUF models are named by their file.
    "shardload.loader.sources.hub": (
        rf"(?a)(?!{_FILE_NAME})(https://huggingface\.co/)?\w[\w.-]*(/\w[\w.-]*)?/?"
        r"|(https://huggingface\.co/)?(\w[\w.-]*/){2}(\w[^/]*/)*\w[^/]*\.gguf(\?download=true)?"
        r"|hf://.*"
    ),
    "shardload.loader.sources.remote.addresses": rf"(?s)({BUCKET_SCHEME}|(?i:https?)://).*",
}
"""Each module, and the names for which it is imported and asked. They are asked in this order."""


class _Source(Protocol):
    def locate(self, name: str, options: HubOptions) -> tuple[Folder, str | None] | None: ...


def locate(source: str | os.PathLike[str], options: HubOptions) -> tuple[Folder, str | None]:
    """The folder that `source` names, and the file in it if it names one."""
    if unknown := options.keys() - HubOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    typed = os.fspath(source)
    unquoted = typed.strip().strip("'\"")
    if not unquoted:
        raise UsageError("the source is empty; give a folder, a file or a Hub id")
    for module in SOURCES if isinstance(source, str) else [_LOCAL]:
        for name in dict.fromkeys((typed, unquoted)):
            if re.fullmatch(SOURCES[module], name):
                place: _Source = importlib.import_module(module)
                if found := place.locate(name, options):
                    return found
    cause = "is an address that no source reads" if is_address(typed) else "does not exist"
    if is_address(typed) and not isinstance(source, str):
        raise UsageError(f"{quote(typed)} is an address; give it as a string, not as a Path")
    raise CheckpointError(f"{quote(typed)} {cause}; give a folder, a file or a Hub id")


def file_at(place: str | os.PathLike[str]) -> ByteSource:
    """One file, by its path or its address."""
    if not is_address(os.fspath(place)):
        return LocalFile.at(Path(os.path.expanduser(place)))
    folder, name = locate(place, {})
    if name is None:
        raise UsageError(f"{folder} is a folder; give the address of a file")
    return open_file(folder, name)
