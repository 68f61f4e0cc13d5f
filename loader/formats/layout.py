"""Which files of a folder make up its checkpoint."""

import os
import posixpath
import re
from dataclasses import dataclass

from shardload.loader.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.formats.folder import Folder, open_file
from shardload.loader.jsonfile import read_json
from shardload.loader.limits import MAX_INDEX_BYTES, MAX_TENSORS
from shardload.loader.report import Note

_MODEL_STEMS = ("model", "diffusion_pytorch_model")
_INDEX = re.compile(r".+\.index(\.\w+)?\.json")
_SAFETENSORS_INDEX_SUFFIX = ".safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")
_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
# Files that tools save beside a model's own: other formats, adapters, variants, trainer state.
_BYSTANDER = re.compile(
    rf"(consolidated|adapter_model|optimizer|({'|'.join(_MODEL_STEMS)})\.(?!safetensors$)).*"
)


@dataclass(frozen=True)
class Layout:
    files: list[str]
    owners: dict[str, str] | None
    """The file that holds each tensor, where an index says so."""
    notes: list[Note]


def choose_files(folder: Folder, named: str | None) -> Layout:
    """`named` is a file that the user chose: weights, or an index."""
    if named is not None and named != "config.json":
        return _read_index(folder, named) if _INDEX.fullmatch(named) else Layout([named], None, [])
    # Hidden files include the `._name` twins that macOS leaves on foreign file systems.
    names = [name for name in folder.names() if not name.startswith(".")]
    if index := _choose_index(folder, names):
        layout, reason = _read_index(folder, index), f"not named in {index}"
        whole = index.removesuffix(".index.json")
        if whole in names and whole not in layout.files:
            raise CheckpointError(
                f"{folder} holds both {quote(whole)} and the shards of {quote(index)}, which may "
                "be different models; give the path of one of those two files, or remove one"
            )
    else:
        layout, reason = Layout(_unindexed(folder, names), None, []), "not part of the model"
    chosen = set(layout.files)
    ignored = [name for name in names if name.endswith(WEIGHT_SUFFIXES) and name not in chosen]
    return Layout(layout.files, layout.owners, [Note("ignored_file", n, reason) for n in ignored])


def _choose_index(folder: Folder, names: list[str]) -> str | None:
    indexes = [name for name in names if name.endswith(_SAFETENSORS_INDEX_SUFFIX)]
    for stem in _MODEL_STEMS:
        if stem + _SAFETENSORS_INDEX_SUFFIX in indexes:
            return stem + _SAFETENSORS_INDEX_SUFFIX
        if f"{stem}.safetensors" in names:
            return None
    if len(indexes) > 1:
        raise CheckpointError(f"{folder} has the indexes {quote_some(indexes)}; give one's path")
    return indexes[0] if indexes else None


def _unindexed(folder: Folder, names: list[str]) -> list[str]:
    candidates = [name for name in names if name.lower().endswith(".safetensors")]
    if not candidates:
        content = f"it holds {quote_some(names)}" if names else "it has no files"
        raise CheckpointError(
            f"{folder} has no safetensors weights: {content}; give the folder that holds the model"
        )
    files = [name for name in candidates if not _BYSTANDER.fullmatch(name)] or candidates
    series = {(m[1], len(m[2]), m[3], m[4]): m for m in map(_NUMBERED.fullmatch, files) if m}
    present = set(files)
    problems = []
    for stem, digits, count, suffix in series:
        shards = [f"{stem}-{n:0{digits}}-of-{count}{suffix}" for n in range(int(count) + 1)]
        # Some writers count from zero, and differ on whether the last number is the count.
        expected = shards[:-1] if shards[0] in present else shards[1:]
        problems += [f"{quote(name)} is missing" for name in expected if name not in present]
    refuse_if(problems, f"{folder} lacks shards; download or copy them again")
    return files


def _read_index(folder: Folder, name: str) -> Layout:
    file = open_file(folder, name)
    weight_map = read_json(file, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f'{file} has no "weight_map" from tensor names to files')
    if len(weight_map) > MAX_TENSORS:
        raise CheckpointError(
            f"{file} lists {len(weight_map):,} tensors; the limit is {MAX_TENSORS:,}"
        )
    if not all(isinstance(entry, str) for entry in weight_map.values()):
        raise CheckpointError(f'the "weight_map" of {file} must give a file name for each tensor')
    paths = {entry: _path_inside(folder, entry) for entry in set(weight_map.values())}
    refuse_if(
        sorted(quote(entry) for entry, path in paths.items() if not path),
        f"{file} points outside its checkpoint; it may name only files in its own folder",
    )
    owners = {tensor: paths[entry] for tensor, entry in weight_map.items()}
    return Layout(sorted(set(paths.values())), owners, [])


def _path_inside(folder: Folder, entry: str) -> str:
    """`entry` as a clean relative path, or "" if it leads out of the folder.

    The file itself may be a link to anywhere, as in the Hub cache: whoever filled the folder
    made that link, not the index.
    """
    path = posixpath.normpath(entry.strip().replace("\\", "/"))
    if not path.isprintable() or re.match(r"/|\.\.?(/|$)|[A-Za-z]:/", path):
        return ""
    root = os.path.realpath(folder.path)
    parent = os.path.realpath(os.path.join(root, posixpath.dirname(path)))
    return path if os.path.commonpath([root, parent]) == root else ""
