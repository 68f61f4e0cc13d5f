"""Which files of a folder make up its checkpoint."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.core.settings import Settings
from shardload.loader.formats.family import all_families
from shardload.loader.formats.index import has_any, path_inside, read_index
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
from shardload.loader.sources.folder import read_optional_json

WEIGHTS_KEY = "transformers_weights"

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
    index: str | None = None
    spare: Sequence[str] = ()
    """Those of `files` that merely lie beside the model's own file. transformers reads none."""
    is_stated: bool = False
    """Whether config.json chose the files."""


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
    stated, notes = (None, []) if variant else _stated_file(folder, names)
    if stated:
        layout = replace(choose_files(folder, stated), is_stated=True)
        reason = f"config.json names {stated}"
    else:
        layout = _choose_among(folder, names, variant)
        reason = f"not named in {layout.index}" if layout.index else "not part of the model"
    chosen, suffixes = set(layout.files), weight_suffixes()
    ignored = [name for name in names if name.endswith(suffixes) and name not in chosen]
    notes += [*layout.notes, *(Note("ignored_file", name, reason) for name in ignored)]
    return replace(layout, notes=notes)


def _stated_file(folder: Folder, names: list[str]) -> tuple[str | None, list[Note]]:
    """The weights or the index that config.json names, which transformers prefers."""
    try:
        config = Settings(read_optional_json(folder, "config.json") or {})
    except CheckpointError:
        return None, []  # Opening reports it, along with what is wrong with the other files.
    if (stated := config.get(WEIGHTS_KEY)) is None:
        return None, []
    path = path_inside(folder, stated) if isinstance(stated, str) else ""
    if not path.removesuffix(_INDEX_SUFFIX).endswith(readable_suffixes()):
        config.reject(WEIGHTS_KEY, "it must name weights or an index inside the folder")
    elif path not in names and "/" not in path:
        config.doubt(WEIGHTS_KEY, "there is no such file, so the folder's other weights are read")
        path = ""
    return path or None, config.check(f"the config of {folder}")


def _choose_among(folder: Folder, names: list[str], variant: str | None) -> Layout:
    candidates = _candidates(folder, names, variant)
    if not (index := _choose_index(folder, candidates)):
        files = _unindexed(folder, candidates)
        main = next((candidates[name] for name in usual_names() if name in candidates), None)
        spare = [name for name in files if name != main and not NUMBERED.fullmatch(name)]
        return Layout(files, None, [], spare=spare if main in files else ())
    layout = _read_index(folder, candidates[index])
    if not has_any(folder, layout.files) and (other := _beside(folder, names, variant, layout)):
        return other
    whole = candidates.get(index.removesuffix(_INDEX_SUFFIX))
    if whole and whole not in layout.files:
        raise CheckpointError(
            f"{folder} holds both {quote(whole)} and the shards of {quote(candidates[index])}, "
            "which may be different models; give the path of one of those two files, or remove one"
        )
    return layout


def _beside(folder: Folder, names: list[str], variant: str | None, stale: Layout) -> Layout | None:
    """The model beside an index that has none of its shards. A stray file must not pass for it."""
    index = str(stale.index)
    try:
        other = _choose_among(folder, [name for name in names if name != index], variant)
    except CheckpointError:
        return None
    is_model = any(has_model_stem(name) or index.startswith(name) for name in other.files)
    if not (is_model and has_any(folder, other.files)):
        return None
    note = Note("ignored_file", index, "none of the shards that it names is there")
    return replace(other, notes=[note, *other.notes])


def _standalone_files(names: list[str]) -> list[str]:
    """They are conversions, and so count only in a folder that has no other weights."""
    weights = [name for name in names if name.lower().endswith(readable_suffixes())]
    if not all(map(is_trainer_state, weights)):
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


def usual_names() -> list[str]:
    """What models call their own file, best first."""
    usual = [stem + suffix for suffix in readable_suffixes() for stem in MODEL_STEMS]
    return usual + [name for family in all_families() for name in family.weight_files]


def is_trainer_state(name: str) -> bool:
    return bool(_TRAINER_STATE.fullmatch(name))


def has_model_stem(name: str) -> bool:
    return re.split(r"[.-]", name)[0] in MODEL_STEMS


def _choose_index(folder: Folder, candidates: dict[str, str]) -> str | None:
    for name in usual_names():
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
        usual = [candidates[name] for name in usual_names() if name in candidates]
        numbered = [name for name in files if NUMBERED.fullmatch(name)]
        files = usual[:1] or numbered or files
        if len(files) > 1 and not numbered:
            raise CheckpointError(
                f"{folder} holds the {found.name} files {quote_some(files)}; give the path of one"
            )
    require_whole_series(folder, files)
    return files


def _read_index(folder: Folder, name: str) -> Layout:
    owners = read_index(folder, name)
    return Layout(sorted(set(owners.values())), owners, [], name)
