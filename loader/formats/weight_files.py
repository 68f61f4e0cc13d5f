"""Which files of a folder make up its checkpoint."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from shardload import _engine
from shardload.loader.core.config import Settings, read_json
from shardload.loader.core.errors import (
    MAX_INDEX_BYTES,
    MAX_TENSORS,
    CheckpointError,
    UsageError,
    quote,
    quote_some,
    refuse_if,
)
from shardload.loader.core.files import ByteSource, Folder, InMemory, read_whole
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import without_borrowed
from shardload.loader.formats.families import all_families
from shardload.loader.formats.registry import (
    FORMATS,
    FileFormat,
    readable_suffixes,
    refuse_other_formats,
    standalone_suffixes,
    weight_suffixes,
)
from shardload.loader.storage.sources import open_file, read_optional_json


class Index(Mapping[str, str]):
    """The file of each tensor. It is kept by file, as a table of all names is seldom needed."""

    def __init__(self, by_file: dict[str, list[str]], origin: object) -> None:
        self.by_file, self._origin = by_file, origin

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        owners: dict[str, str] = {}
        for file, names in self.by_file.items():
            if twice := next(filter(owners.__contains__, names), None):
                raise CheckpointError(f"{self._origin} gives {quote(twice)} two values; keep one")
            owners |= dict.fromkeys(names, file)
        return owners

    def __getitem__(self, name: str) -> str:
        return self._owners[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)


def read_index(folder: Folder, name: str) -> Index:
    file = open_file(folder, name)
    listed = _names_by_file(file)
    if (count := sum(map(len, listed.values()))) > MAX_TENSORS:
        raise CheckpointError(f"{file} lists {count:,} tensors; the limit is {MAX_TENSORS:,}")
    paths = {entry: path_inside(folder, entry) for entry in listed}
    refuse_if(
        sorted(quote(entry) for entry, path in paths.items() if not path),
        f"{file} points outside its checkpoint; it may name only files in its own folder",
    )
    by_file: dict[str, list[str]] = {}
    for entry, names in listed.items():
        by_file.setdefault(paths[entry], []).extend(names)
    return Index(by_file, file)


_WEIGHT_MAP = re.compile(rb'"weight_map"\s*:')


def _names_by_file(file: ByteSource) -> dict[str, list[str]]:
    """The map is nearly all of an index, so it is scanned apart. A mark is parsed in its place."""

    def parsed(text: bytes) -> object:
        return read_json(InMemory(str(file), memoryview(text)), MAX_INDEX_BYTES).get("weight_map")

    text = read_whole(file, MAX_INDEX_BYTES)
    if (key := _WEIGHT_MAP.search(text)) and (found := _engine.scan_index(text, key.end())):
        with suppress(CheckpointError):  # The message must count the lines of the whole file.
            if parsed(text[: key.end()] + b'"scanned"' + text[found[1] :]) == "scanned":
                return found[0]
    if not isinstance(weight_map := parsed(text), dict) or not weight_map:
        raise CheckpointError(f'{file} has no "weight_map" from tensor names to files')
    if set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f'the "weight_map" of {file} must give a file name for each tensor')
    by_file: dict[str, list[str]] = {}
    for name, entry in weight_map.items():
        by_file.setdefault(entry, []).append(name)
    return by_file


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


NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})((?:\.\w+){1,2})")
# Published beside language models: image encoders, and the statistics that quantizing used.
_NO_MODEL = re.compile(r"(?i)(.*mmproj.*|imatrix[^.]*|.*\.imatrix)\.gguf")


def require_whole_series(folder: Folder, files: Sequence[str]) -> None:
    series = {(m[1], len(m[2]), m[3], m[4]): m for m in map(NUMBERED.fullmatch, files) if m}
    present = set(files)
    problems = []
    for stem, digits, count, suffix in series:
        shards = [f"{stem}-{n:0{digits}}-of-{count}{suffix}" for n in range(int(count) + 1)]
        # Some writers count from zero, and differ on whether the last number is the count.
        expected = shards[:-1] if shards[0] in present else shards[1:]
        problems += [f"{quote(name)} is missing" for name in expected if name not in present]
    refuse_if(problems, f"{folder} lacks shards; download or copy them again")


def series_of(folder: Folder, name: str) -> list[str]:
    """All files of the model that has the file `name`."""
    if not NUMBERED.fullmatch(name):
        return [name]
    files = sorted({name, *(n for n in folder.names() if _unnumbered(n) == _unnumbered(name))})
    require_whole_series(folder, files)
    return files


def only_model(folder: Folder, files: Sequence[str], variant: str | None) -> list[str]:
    """Each of `files`, or each series, is a model. A `variant` is how one's name ends."""
    models: dict[tuple[str, ...], str] = {}
    for name in [name for name in files if not _NO_MODEL.fullmatch(name)] or files:
        models.setdefault(_unnumbered(name), name)
    ending = re.compile(rf"(?is)(.*[-._])?{re.escape(variant)}" if variant else "(?s).*")
    chosen = [name for (stem, *_), name in models.items() if ending.fullmatch(stem)]
    if len(chosen) == 1:
        return series_of(folder, chosen[0])
    found = "several models" if chosen else f"no variant {quote(variant)}"
    raise CheckpointError(
        f"{folder} has {found}; add one of these names to its path, or give the end of a name as "
        "--variant:\n" + "\n".join(f"  - {quote(name)}" for name in chosen or models.values())
    )


def _unnumbered(name: str) -> tuple[str, ...]:
    """The name's stem, and what else the files of a series share."""
    numbered = NUMBERED.fullmatch(name)
    return numbered.group(1, 3, 4) if numbered else name.rpartition(".")[::2]


MODEL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")

_NUMBERING = r"(?:-\d+-of-\d+)?"
_VARIANT = r"(?P<variant>(?!safetensors\b)[A-Za-z]\w*)"
_FORMS = [
    re.compile(rf"(?P<stem>.+?){_NUMBERING}\.{_VARIANT}{_NUMBERING}\.(safetensors|bin)"),
    re.compile(rf"(?P<stem>.+)\.(safetensors|bin)\.index\.{_VARIANT}\.json"),
    re.compile(rf"(?P<stem>.+)\.{_VARIANT}\.(safetensors|bin)\.index\.json"),
]
# Other files have dots in their names for other reasons.
_USUAL_VARIANT = re.compile(r"(fp|bf|int)\d+\w*|(non?_)?ema")


def variant_of(name: str, asked: str | None = None) -> str | None:
    """The variant that a file of weights, or an index, belongs to."""
    for form in _FORMS:
        if found := form.fullmatch(name):
            variant = found["variant"]
            if (
                variant == asked
                or found["stem"] in MODEL_STEMS
                or _USUAL_VARIANT.fullmatch(variant)
            ):
                return variant
    return None


def plain_name(name: str, variant: str | None) -> str:
    """What the file would be called if it were no variant."""
    return name if variant is None else "".join(name.rsplit(f".{variant}", 1))


def choose_variant(folder: object, models: Sequence[str], asked: str | None) -> str | None:
    """The variant asked for, else the plain files (None), else the only variant in `models`."""
    present = list(dict.fromkeys(variant_of(name, asked) for name in models))
    if asked in present or not present:
        return asked
    if asked is None and len(present) == 1:
        return present[0]
    variants = quote_some([variant for variant in present if variant])
    if asked is None:
        raise CheckpointError(f"{folder} has the variants {variants}; choose one with --variant")
    found = f"it has {variants}" if variants else "it has only plain files, so leave it out"
    raise CheckpointError(f"{folder} has no variant {quote(asked)}; {found}")


WEIGHTS_KEY = "transformers_weights"

_INDEX = re.compile(r".+\.index(\.\w+)?\.json")
_INDEX_SUFFIX = ".index.json"
# Files that tools save beside a model's own: other formats and adapters, then trainer state.
_BYSTANDER = re.compile(r"(consolidated|adapter_model|openvino_).*")
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args).*")


@dataclass(frozen=True)
class WeightFiles:
    files: list[str]
    owners: Index | None
    """The file that holds each tensor, where an index says so."""
    notes: list[Note]
    index: str | None = None
    spare: Sequence[str] = ()
    """Those of `files` that merely lie beside the model's own file. transformers reads none."""
    is_stated: bool = False
    """Whether config.json chose the files."""


def choose_files(folder: Folder, named: str | None, variant: str | None = None) -> WeightFiles:
    """`named` is a file that the user chose: weights, or an index."""
    if named is not None and named != "config.json":
        if variant is not None and variant_of(named, variant) != variant:
            raise UsageError(
                f"{quote(named)} is not of the variant {quote(variant)}; give one only"
            )
        if named.lower().endswith(standalone_suffixes()):
            return WeightFiles(series_of(folder, named), None, [])
        return (
            _read_index(folder, named)
            if _INDEX.fullmatch(named)
            else WeightFiles([named], None, [])
        )
    # Hidden files include the `._name` twins that macOS leaves on foreign file systems.
    names = [name for name in folder.names() if not name.startswith(".")]
    if standalone := _standalone_files(names):
        return WeightFiles(only_model(folder, standalone, variant), None, [])
    if not variant and (stated := _stated_file(folder, names)):
        layout = replace(choose_files(folder, stated), is_stated=True)
        reason = f"config.json names {stated}"
    else:
        layout = _choose_among(folder, names, variant)
        reason = f"not named in {layout.index}" if layout.index else "not part of the model"
    chosen, suffixes = set(layout.files), weight_suffixes()
    ignored = [name for name in names if name.endswith(suffixes) and name not in chosen]
    notes = [*layout.notes, *(Note("ignored_file", name, reason) for name in ignored)]
    return replace(layout, notes=notes)


def _stated_file(folder: Folder, names: list[str]) -> str | None:
    """The weights or the index that its own config.json names, which transformers prefers."""
    try:
        config = Settings(read_optional_json(without_borrowed(folder), "config.json") or {})
    except CheckpointError:
        return None  # Opening reports it, along with what is wrong with the other files.
    if (stated := config.get(WEIGHTS_KEY)) is None:
        return None
    path = path_inside(folder, stated) if isinstance(stated, str) else ""
    if not path.removesuffix(_INDEX_SUFFIX).endswith(readable_suffixes()):
        config.reject(WEIGHTS_KEY, "it must name weights or an index inside the folder")
    elif path not in names and "/" not in path:
        cure = "copy it there, or give the path of the weights that you want"
        config.reject(WEIGHTS_KEY, f"there is no such file; {cure}")
    config.check(f"the config of {folder}")
    return path


def _choose_among(folder: Folder, names: list[str], variant: str | None) -> WeightFiles:
    candidates = _candidates(folder, names, variant)
    if not (index := _choose_index(folder, candidates)):
        files = _unindexed(folder, candidates)
        main = next((candidates[name] for name in usual_names() if name in candidates), None)
        spare = [name for name in files if name != main and not NUMBERED.fullmatch(name)]
        return WeightFiles(files, None, [], spare=spare if main in files else ())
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


def _beside(
    folder: Folder, names: list[str], variant: str | None, stale: WeightFiles
) -> WeightFiles | None:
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


def _read_index(folder: Folder, name: str) -> WeightFiles:
    owners = read_index(folder, name)
    return WeightFiles(sorted(owners.by_file), owners, [], name)
