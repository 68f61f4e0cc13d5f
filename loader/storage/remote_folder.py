"""From an address such as s3://bucket/run to a folder, whose files are read where they lie."""

import importlib.util
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from shardload.loader.core.config import read_json
from shardload.loader.core.errors import (
    MAX_INDEX_BYTES,
    CheckpointError,
    UsageError,
    quote,
    quote_some,
)
from shardload.loader.core.files import ByteSource, Folder, is_web_page
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel
from shardload.loader.storage.paths import HubOptions
from shardload.loader.storage.remote_file import (
    Denied,
    Missing,
    RangeClient,
    RemoteFile,
    Replaced,
    Unlistable,
)
from shardload.loader.storage.sources import is_description

if TYPE_CHECKING:
    from shardload.loader.storage.bucket import Bucket

USUAL_NAMES = (
    *("config.json", "generation_config.json", "model_index.json", "scheduler_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "SHA256SUMS"),
    *(
        f"{stem}.{suffix}{index}"
        for stem in ("model", "diffusion_pytorch_model", "pytorch_model")
        for suffix in ("safetensors", "bin")
        for index in ("", ".index.json")
    ),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "expert_cfg.json"),
    *("pytorch_lora_weights.safetensors", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "LICENSE"),
)

_NUMBERED = re.compile(r"(.+-)(\d{1,6})(-of-(\d{1,6})\..+)")
_MAX_NAMES = 4096
_FIRST_OF_A_MODEL = {"config.json", "model.safetensors", "model.safetensors.index.json"}
_NEXT_OF_A_MODEL = re.compile(
    r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def probe(open_file: Callable[[str], ByteSource], named: str | None) -> list[str]:
    """Those that exist of the usual files, of `named`, and of the files that these name.

    Raises the server's refusal if it refuses everything.
    """
    found: dict[str, ByteSource] = {}
    refusals: dict[str, Denied] = {}

    def look(name: str) -> None:
        try:
            file = open_file(name)
        except Denied as refusal:
            refusals[name] = refusal
        except Missing:
            pass
        else:
            if name == named or not is_web_page(file.read(0, 64)):  # Some have a page for all.
                found[name] = file

    asked: set[str] = set()
    names = [*_series(named or ""), *USUAL_NAMES]
    while names := [n for n in dict.fromkeys(names) if n not in asked][: _MAX_NAMES - len(asked)]:
        asked.update(names)
        in_parallel(look, names, REQUESTS_AT_ONCE)
        names = [inner for name in names if name in found for inner in _named_in(name, found[name])]
    if refusals and not found:
        raise refusals.get(named or USUAL_NAMES[0]) or refusals[min(refusals)]
    return list(found)


def _series(name: str) -> list[str]:
    if not (numbered := _NUMBERED.fullmatch(name)):
        return [name] if name else []
    head, number, tail, count = numbered.groups()
    numbers = range(1, min(int(count), _MAX_NAMES // 2) + 1)
    return [name, *(f"{head}{each:0{len(number)}}{tail}" for each in numbers)]


def _named_in(name: str, file: ByteSource) -> Iterable[str]:
    if name != "config.json" and not re.search(r"\.index(\.\w+)?\.json$", name):
        return ()
    try:
        content = read_json(file, MAX_INDEX_BYTES)
    except CheckpointError:
        return ()  # Whoever needs the file reports that.
    shards = content.get("weight_map")
    stated = [
        content.get("transformers_weights"),
        *(shards.values() if isinstance(shards, dict) else ()),
    ]
    return {n for n in stated if isinstance(n, str) and re.fullmatch(r"[^./\\][^/\\]*", n)}


class RemoteStore(Protocol):
    """A bucket, a web server or a repository. A key is a file's path, with no leading slash."""

    def name_of(self, key: str) -> str: ...

    def client(self, key: str) -> RangeClient: ...

    def listing(self, prefix: str) -> dict[str, str | None] | None:
        """What lies directly under `prefix`, with any ETags. Folders end in a slash.

        None if it cannot tell.
        """


class RemoteFolder:
    """Its files as they were at one time: a config must not meet the weights of a later save.

    It is listed once, and has one `RemoteFile` for each name.
    """

    path = None

    def __init__(self, store: RemoteStore, prefix: str, named: str | None = None) -> None:
        """`named` is a file to look for, beside the usual ones, if there is no listing."""
        self.store, self.prefix, self._named = store, prefix, named
        self._entries: dict[str, str | None] | None = None
        self._is_inner = False
        self._files: dict[str, RemoteFile] = {}
        self._folders: dict[str, RemoteFolder] = {}

    def __str__(self) -> str:
        return self.store.name_of(self.prefix)

    __repr__ = __str__

    def names(self) -> list[str]:
        return [name for name in self._listed() if not name.endswith("/")]

    def subfolders(self) -> list[str]:
        return [name[:-1] for name in self._listed() if name.endswith("/")]

    def subfolder(self, name: str) -> "RemoteFolder":
        if not name:
            return self
        inner = RemoteFolder(self.store, f"{self._key(name)}/")
        inner._is_inner = True
        return self._folders.setdefault(name, inner)

    def fetch(self, names: Sequence[str]) -> None:
        """Get the first block of each. One that is missing fails when it is used.

        The files that a load asks for next come with them, which saves it two round trips.
        """

        def begin(name: str) -> None:
            with suppress(Missing if name in names else CheckpointError):
                self.file(name)

        wanted = [name for name in names if name in self._listed() or "/" in name]
        if not _FIRST_OF_A_MODEL.isdisjoint(set(wanted) - self._files.keys()):
            following = filter(_NEXT_OF_A_MODEL.fullmatch, self.names())
            wanted += sorted(following, key=is_description, reverse=True)[:REQUESTS_AT_ONCE]
        in_parallel(begin, list(dict.fromkeys(wanted)), REQUESTS_AT_ONCE)

    def file(self, name: str) -> RemoteFile:
        file = self._files.setdefault(name, RemoteFile(self.store.client(self._key(name))))
        self._require_as_listed(name, file)
        return file

    def _require_as_listed(self, name: str, file: RemoteFile) -> None:
        etag, entries = file.pin().etag, self._entries or {}
        if etag and (listed := entries.get(name)) and listed.strip('"') != etag.strip('"'):
            # Some stores list other ETags than they serve, so only a second listing can tell.
            if (self.store.listing(self.prefix) or {}).get(name) != listed:
                raise Replaced(file)
            entries[name] = None

    def _listed(self) -> dict[str, str | None]:
        if self._entries is None:
            entries, refusal = None, None
            try:
                entries = self.store.listing(self.prefix)
            except Denied as denied:  # The right to read may come without the right to list.
                refusal = denied
            try:
                entries = self._probed() if entries is None else entries
            except Denied as denied:
                if not self._is_inner:  # There, it is how such a server says that nothing exists.
                    raise refusal or denied from None
            if not entries and isinstance(refusal, Unlistable):
                raise refusal
            self._entries = dict(sorted((entries or {}).items()))
        return self._entries

    def _probed(self) -> dict[str, str | None]:
        """Weights are checked as they are read, but a config is kept from its first reply."""
        names = probe(self.file, self._named)
        small = [self._files[name] for name in names if is_description(name)]
        in_parallel(RemoteFile.require_unchanged, small, REQUESTS_AT_ONCE)
        return dict.fromkeys(names)

    def _key(self, name: str) -> str:
        if {"", ".", ".."}.intersection(name.replace("\\", "/").split("/")):
            raise CheckpointError(f"{quote(name)} does not lie inside {self}")
        return self.prefix + name


_SCHEMES = {"s3a": "s3", "gcs": "gs", "azure": "az"}
_PACKAGES = {"s3": ("obstore", "botocore"), "gs": ("obstore",), "az": ("obstore",)}
_BUCKET_NAME = re.compile(r"(?a)[\w$][\w.-]*")
_LIKE_A_FILE = re.compile(r".*\.[a-z]+")


def locate(name: str, options: HubOptions) -> tuple[Folder, str | None] | None:
    if name != name.strip().strip("'\""):
        return None  # It is asked again without them.
    if name.partition(":")[0].lower() not in ("http", "https"):
        return locate_in(*open_bucket(name))
    from shardload.loader.storage.web import WebStore

    store = WebStore(name)
    return locate_in(store, store.key)


def open_bucket(address: str) -> tuple["Bucket", str]:
    """The bucket, and the key in it. As in the providers' tools, a key is not percent-encoded."""
    scheme, _, rest = address.partition("://")
    scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
    name, _, key = rest.partition("/")
    if not _BUCKET_NAME.fullmatch(name) or {".", ".."}.intersection(key.split("/")):
        raise UsageError(f"{quote(address)} is not of the form {scheme}://bucket/folder")
    if absent := [name for name in _PACKAGES[scheme] if not importlib.util.find_spec(name)]:
        raise CheckpointError(
            f"{scheme}:// needs {' and '.join(absent)}; install shardload with the extra 'storage'"
        )
    from shardload.loader.storage.bucket import Bucket

    return Bucket(f"{scheme}://{name}"), re.sub("/+", "/", key).lstrip("/")


def locate_in(store: RemoteStore, key: str) -> tuple[RemoteFolder, str | None]:
    """Servers have no folders, so only asking tells whether `key` is a file."""
    parent, slash, name = key.rpartition("/")
    around = RemoteFolder(store, parent + slash, name or None)
    inside = RemoteFolder(store, f"{key}/") if name else around
    refusal = None
    for folder in (around, inside) if _LIKE_A_FILE.fullmatch(name) else (inside, around):
        try:
            names = folder.names()
        except Denied as denied:  # The right may be for one prefix, or for one file.
            refusal = refusal or denied
            continue
        if folder is inside and (names or folder.subfolders()):
            return inside, None
        if folder is around and name in names:
            return around, name
    if refusal:
        raise refusal
    cure = "check the address"
    with suppress(Denied):
        if beside := [*around.subfolders(), *around.names()]:
            cure += f": {around} holds {quote_some(beside)}"
    raise CheckpointError(
        f"no file and no model's folder was found at {store.name_of(key)}; {cure}"
    )
