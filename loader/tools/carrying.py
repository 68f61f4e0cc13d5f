"""What a written model takes along.

That is the files that libraries look for by name, and whatever those name in turn. Code is only
searched as text.
"""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shardload.loader.core.config import decoded
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError, quote
from shardload.loader.core.files import (
    Folder,
    is_web_page,
    read_whole,
)
from shardload.loader.formats.companions import CONFIG, DescribedFolder, is_companion
from shardload.loader.formats.components import INDEX, files_in
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.formats.weight_files import has_model_stem, is_trainer_state, path_inside
from shardload.loader.storage.remote_file import Denied, Missing
from shardload.loader.storage.remote_folder import RemoteFolder
from shardload.loader.storage.sources import open_file, subfolders_of

MODULES = "modules.json"
"""Lists the modules of a sentence-transformers model, such as its pooling, with their folders."""
TEMPLATES, GENERATE = "additional_chat_templates", "custom_generate"

Carried = dict[str, tuple[Folder, str]]
"""For each path in the output, the folder that has the file and its name there."""

_FOLDERS_OF = {
    "tokenizer_config.json": TEMPLATES,
    CONFIG: GENERATE,
    "alphabet.json": "language_model",
    "speaker_embeddings_path.json": "speaker_embeddings",
}
_SECOND_PROCESSOR = re.compile(r"\w+_(tokenizer|processor|feature_extractor)")
_FILES_OF = {
    CONFIG: ("spk_dict.pt",),  # Qwen2.5-Omni's voices.
    MODULES: ("sentence_bert_config.json", "config_sentence_transformers.json"),
}
_NAMING_CODE = ("auto_map", "custom_pipelines", "type", "fast_tokenizer_files")
_IMPORT = re.compile(r"(?m)^[ \t]*from +\.([\w.]*) +import +(\([^)]*|.*)")
_FILE_IN_CODE = re.compile(r"""["'](?:\./)?(\w[\w./-]{0,200}\.[A-Za-z]\w{0,11})["']""")
_BY_DIGEST = re.compile(r"[0-9a-f]{30}")
_MAX_DEPTH = 4


def carried(folder: Folder, also: Sequence[str] = ()) -> Carried:
    """All but the weights and the config. `also` has more files to take, if they exist."""
    found: Carried = {}
    names = [name for name in folder.names() if is_companion(name) or name in (CONFIG, INDEX)]
    pending = [(name, _owner(folder, name)) for name in names]
    for name in (MODULES, *also):
        pending += _files_at(_owner(folder, CONFIG)[0], name)
    while pending:
        path, (home, name) = pending.pop()
        if path not in found:
            found[path] = home, name
            _require_no_foreign_link(home, name)
            pending += _named_by(path, home, name)
    return {path: found[path] for path in sorted(found.keys() - {CONFIG, INDEX})}


_Found = Iterator[tuple[str, tuple[Folder, str]]]


def _owner(folder: Folder, name: str) -> tuple[Folder, str]:
    while isinstance(folder, DescribedFolder):
        folder, name = folder.borrowed.get(name, (folder.real, name))
    return folder, name


def _named_by(path: str, home: Folder, name: str) -> _Found:
    """What the file `name` in `home`, which is written to `path`, makes a library read."""
    place, role = posixpath.split(path)
    found: list[tuple[str, tuple[Folder, str]]] = []
    for wanted in dict.fromkeys(_wanted_by(role, home, name)):
        found += _files_at(home, wanted)
    if role in ("tokenizer_config.json", "processor_config.json"):
        for inner in filter(_SECOND_PROCESSOR.fullmatch, subfolders_of(home)):
            found += _files_under(home, inner, _is_of_a_model)
    if role in _FOLDERS_OF:
        found += _files_under(home, _FOLDERS_OF[role])
    if role == MODULES:
        for inner, kind in module_folders(home).items():
            files = list(_files_under(home, inner))
            if not files and not kind.endswith("Normalize"):  # It has no settings.
                raise CheckpointError(
                    f"{home} lacks the folder {quote(inner)}, which its {MODULES} names; "
                    "download or copy it again"
                )
            found += files
    return ((posixpath.join(place, inner), file) for inner, file in found)


def _wanted_by(role: str, home: Folder, name: str) -> Iterator[str]:
    """Paths that may or may not exist."""
    if role.endswith(".py"):
        text = decoded(read_whole(open_file(home, name), MAX_INDEX_BYTES))
        yield from (f for f in _FILE_IN_CODE.findall(text) if not _is_written_anew(f))
        for module, members in _IMPORT.findall(text):
            for each in [module] if module else re.findall(r"\w+", members):
                yield from _files_of_module(each)
    elif role.endswith("config.json") or role in (INDEX, MODULES):
        yield from _FILES_OF.get(role, ())
        for text in _texts_in(_settings(home, name), wanted=role == INDEX):
            if re.fullmatch(r"tokenizer[\d.]+json", text):  # For one release of transformers.
                yield text
            if re.fullmatch(r"[\w.-]{1,200}", text) and "--" not in text:  # Not another repository.
                yield from _files_of_module(text.rpartition(".")[0] or text)


def _files_of_module(module: str) -> list[str]:
    path = module.replace(".", "/")
    return [f"{path}.py", f"{path}/__init__.py"] if path else []


def _settings(folder: Folder, name: str) -> object:
    with suppress(ValueError, RecursionError):  # A broken file is copied as it is.
        return json.loads(decoded(read_whole(open_file(folder, name), MAX_INDEX_BYTES)))
    return None


def _texts_in(value: object, wanted: bool) -> Iterator[str]:
    """The strings, at any depth, under the keys that name code."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts_in(inner, wanted or key in _NAMING_CODE)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts_in(inner, wanted)
    elif wanted and isinstance(value, str):
        yield value


def module_folders(folder: Folder) -> dict[str, str]:
    """The subfolders that its modules.json names, each with the module's class."""
    modules, folders = _settings(folder, MODULES), {}
    for module in modules if isinstance(modules, list) else ():
        path = module.get("path") if isinstance(module, dict) else None
        if isinstance(path, str) and posixpath.normpath(path) != ".":
            inside = path_inside(folder, f"{path}/{CONFIG}")
            if not inside:
                raise CheckpointError(
                    f"the {MODULES} of {folder} names {quote(path)}, which is outside it; "
                    "move that folder inside, and correct the path"
                )
            folders[posixpath.dirname(inside)] = str(module.get("type"))
    return folders


def _is_written_anew(path: str) -> bool:
    """Code that names the model's own weights, or an adapter's, must not bring the old ones."""
    is_weights = path.removesuffix(".index.json").endswith(weight_suffixes())
    return path.startswith("adapter_") or (is_weights and has_model_stem(path))


def _is_of_a_model(name: str) -> bool:
    return name == CONFIG or is_companion(name) or has_model_stem(name)


def _may_be_carried(folder: Folder, path: str) -> bool:
    name = posixpath.basename(path)
    is_state = is_trainer_state(name) and not name.endswith((".py", "_config.json"))
    return path_inside(folder, path) == path and not is_state and "/." not in f"/{path}"


def _files_at(folder: Folder, path: str) -> _Found:
    """The file, if it exists."""
    if not _may_be_carried(folder, path):
        return
    place, name = posixpath.split(path)
    inner = folder.subfolder(place) if place else folder
    if name in files_in(inner):
        yield path, (inner, name)
    elif isinstance(inner, RemoteFolder):  # A web server lists nothing.
        with suppress(Missing, Denied):
            if not is_web_page(inner.file(name).read(0, 64)):
                yield path, (inner, name)


def _files_under(folder: Folder, path: str, only: Callable[[str], bool] = bool) -> _Found:
    inner = folder.subfolder(path)
    for name in filter(only, files_in(inner)):
        if _may_be_carried(folder, f"{path}/{name}"):
            yield f"{path}/{name}", (inner, name)
    if path.count("/") < _MAX_DEPTH:
        for name in subfolders_of(inner):
            if not name.startswith((".", "__pycache__")):
                yield from _files_under(folder, f"{path}/{name}", only)


def _require_no_foreign_link(folder: Folder, name: str) -> None:
    """A cloned repository may link a file to the user's secrets. Caches link to digests."""
    if folder.path is None or name in (CONFIG, INDEX) or not (folder.path / name).is_symlink():
        return
    real = Path(os.path.realpath(folder.path / name))
    if not (real.name == name or is_companion(real.name) or _BY_DIGEST.search(real.name)):
        raise CheckpointError(
            f"{folder.path / name} is a link to {quote(str(real))}, which may be no part of the "
            "model; remove the link, or put a copy in its place"
        )
