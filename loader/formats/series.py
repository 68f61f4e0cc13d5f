"""Files that are numbered, as in model-00001-of-00003.safetensors, and the choice among models."""

import re
from collections.abc import Sequence

from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import Folder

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
