"""Which files of a folder make up its checkpoint."""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES, MAX_TENSORS
from shardload.loader.core.report import Note
from shardload.loader.formats.family import all_families
from shardload.loader.formats.other import refuse_other_formats
from shardload.loader.formats.registry import (
    FORMATS,
    FileFormat,
    readable_suffixes,
    standalone_suffixes,
    weight_suffixes,
)
from shardload.loader.formats.series import NUMBERED, only_model, require_whole_series, series_of
from shardload.loader.formats.variants import MODEL_STEMS, choose_variant, plain_name, variant_of
from shardload.loader.sources.folder import open_file

_INDEX = re.compile(r".+\.index(\.\w+)?\.json")
_INDEX_SUFFIX = ".index.json"
# Files that tools save beside a model's own: other formats and adapters, then trainer state.
_BYSTANDER = re.compile(r"(consolidated|adapter_model|openvino_).*")
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args).*")


@dataclass(frozen=True)
class Layout:
    files: list[str]
    owners: dict[str, str] | None
    """The file that holds each tensor, where an index says so."""
    notes: list[Note]


def choose_files(folder: Folder, named: str | None, variant: str | None = None) -> Layout:
    """`named` is a file that the user chose: weights, or an index."""
    if named is not None and named != "config.json":
        if variant is not None and variant_of(named, variant) != variant:
            raise UsageError(
                f"{quote(named)} is not of the variant {quote(variant)}; give one only"
            )
        if named.lower().endswith(standalone_suffixes()):
            return Layout(series_of(folder, named), None, [])
        return _read_index(folder, named) if _INDEX.fullmatch(named) else Layout([named], None, [])
    # Hidden files include the `._name` twins that macOS leaves on foreign file systems.
    names = [name for name in folder.names() if not name.startswith(".")]
    if standalone := _standalone_files(names):
        return Layout(only_model(folder, standalone, variant), None, [])
    candidates = _candidates(folder, names, variant)
    if index := _choose_index(folder, candidates):
        layout, reason = _read_index(folder, candidates[index]), f"not named in {candidates[index]}"
        whole = candidates.get(index.removesuffix(_INDEX_SUFFIX))
        if whole and whole not in layout.files:
            raise CheckpointError(
                f"{folder} holds both {quote(whole)} and the shards of {quote(candidates[index])}, "
                "which may be different models; give the path of one of those two files, or "
                "remove one"
            )
    else:
        layout, reason = Layout(_unindexed(folder, candidates), None, []), "not part of the model"
    chosen = set(layout.files)
    suffixes = weight_suffixes()
    ignored = [name for name in names if name.endswith(suffixes) and name not in chosen]
    return Layout(layout.files, layout.owners, [Note("ignored_file", n, reason) for n in ignored])


def _standalone_files(names: list[str]) -> list[str]:
    """They are conversions, and so count only in a folder that has no other weights."""
    weights = [name for name in names if name.lower().endswith(readable_suffixes())]
    if not all(map(_TRAINER_STATE.fullmatch, weights)):
        return []
    return [name for name in names if name.lower().endswith(standalone_suffixes())]


def _candidates(folder: Folder, names: list[str], asked: str | None) -> dict[str, str]:
    """The weights and indexes of one variant and one format, by their names without the variant."""
    plain = {name: plain_name(name, variant_of(name, asked)) for name in names}
    stored = {name: plain[name].lower().removesuffix(_INDEX_SUFFIX) for name in names}
    weights = [name for name in names if stored[name].endswith(readable_suffixes())]
    if not weights:
        refuse_other_formats(folder, names)
        content = f"it holds {quote_some(names)}" if names else "it has no files"
        formats = " or ".join(entry.name for entry in FORMATS)
        raise CheckpointError(
            f"{folder} has no {formats} weights: {content}; give the folder that holds the model"
        )
    for unlikely in (_TRAINER_STATE, _BYSTANDER):
        weights = [name for name in weights if not unlikely.fullmatch(name)] or weights
    # Downloads of one variant or format often come with the indexes of all.
    files = [name for name in weights if not _INDEX.fullmatch(name)] or weights
    # A stray file without a variant must not pass for the plain files of a model that has none.
    variant = choose_variant(folder, list(filter(has_model_stem, files)) or files, asked)
    weights = [name for name in weights if variant_of(name, asked) == variant]
    suffixes = _best_format(stored[name] for name in set(files).intersection(weights)).suffixes
    return {plain[name]: name for name in weights if stored[name].endswith(suffixes)}


def _best_format(files: Iterable[str]) -> FileFormat:
    names = [name.lower() for name in files]
    return next(entry for entry in FORMATS if any(name.endswith(entry.suffixes) for name in names))


def _usual_names() -> list[str]:
    """What models call their own file, best first."""
    usual = [stem + suffix for suffix in readable_suffixes() for stem in MODEL_STEMS]
    return usual + [name for family in all_families() for name in family.weight_files]


def has_model_stem(name: str) -> bool:
    return re.split(r"[.-]", name)[0] in MODEL_STEMS


def _choose_index(folder: Folder, candidates: dict[str, str]) -> str | None:
    for name in _usual_names():
        if name + _INDEX_SUFFIX in candidates:
            return name + _INDEX_SUFFIX
        if name in candidates:
            return None
    indexes = [name for name in candidates if name.endswith(_INDEX_SUFFIX)]
    if len(indexes) > 1:
        found = quote_some([candidates[name] for name in indexes])
        raise CheckpointError(f"{folder} has the indexes {found}; give one's path")
    return indexes[0] if indexes else None


def _unindexed(folder: Folder, candidates: dict[str, str]) -> list[str]:
    files = [name for plain, name in candidates.items() if not plain.endswith(_INDEX_SUFFIX)]
    if not (found := _best_format(files)).one_model_per_folder:
        # Several files are several models, or one model at several times, unless numbered.
        usual = [candidates[name] for name in _usual_names() if name in candidates]
        numbered = [name for name in files if NUMBERED.fullmatch(name)]
        files = usual[:1] or numbered or files
        if len(files) > 1 and not numbered:
            raise CheckpointError(
                f"{folder} holds the {found.name} files {quote_some(files)}; give the path of one"
            )
    require_whole_series(folder, files)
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
    if set(map(type, weight_map.values())) != {str}:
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
    if folder.path is None:
        return path
    root = os.path.realpath(folder.path)
    parent = os.path.realpath(os.path.join(root, posixpath.dirname(path)))
    return path if os.path.commonpath([root, parent]) == root else ""
