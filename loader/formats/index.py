"""The index of a sharded checkpoint, which says in which file each tensor lies."""

import os
import posixpath
import re
from collections.abc import Iterable

from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES, MAX_TENSORS
from shardload.loader.sources.folder import open_file


def read_index(folder: Folder, name: str) -> dict[str, str]:
    file = open_file(folder, name)
    weight_map = read_json(file, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f'{file} has no "weight_map" from tensor names to files')
    if len(weight_map) > MAX_TENSORS:
        raise CheckpointError(
            f"{file} lists {len(weight_map):,} tensors; the limit is {MAX_TENSORS:,}"
        )
    if set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f'the "weight_map" of {file} must give a file name for each tensor')
    paths = {entry: path_inside(folder, entry) for entry in set(weight_map.values())}
    refuse_if(
        sorted(quote(entry) for entry, path in paths.items() if not path),
        f"{file} points outside its checkpoint; it may name only files in its own folder",
    )
    return {tensor: paths[entry] for tensor, entry in weight_map.items()}


def has_any(folder: Folder, paths: Iterable[str]) -> bool:
    """Downloads by pattern bring an index without its shards. Subfolders count as present."""
    names = set(folder.names())
    return any(path in names or "/" in path for path in paths)


def path_inside(folder: Folder, entry: str) -> str:
    """`entry` as a clean relative path, or "" if it leads out of the folder.

    The file itself may be a link to anywhere, as in the Hub cache: whoever filled the folder
    made that link, not the index.
    """
    path = posixpath.normpath(entry.strip().replace("\\", "/"))
    if not path.isprintable() or re.match(r"/|\.\.?(/|$)|[A-Za-z]:/", path):
        return ""
    if folder.path is None:
        return path
    root = os.path.realpath(folder.path)
    parent = os.path.realpath(os.path.join(root, posixpath.dirname(path)))
    return path if os.path.commonpath([root, parent]) == root else ""
