"""A repository on the Hugging Face Hub, as a folder whose files are downloaded on demand."""

import dataclasses
import functools
import os
import re
import urllib.parse
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel, interruptibly
from shardload.loader.sources.fallback import fall_back
from shardload.loader.sources.folder import is_description
from shardload.loader.sources.hub_errors import ask_hub, cause_of, explained, usable_token
from shardload.loader.sources.local import LocalFile, LocalFolder
from shardload.loader.sources.options import HubOptions
from shardload.loader.sources.paths import path_to_write
from shardload.loader.sources.remote.addresses import locate_in
from shardload.loader.sources.remote.file import RemoteFile

_SITE = "https://huggingface.co/"
_LISTED_FILES = 40
_LISTING_SECONDS = 30
_DOWNLOADS_AT_ONCE = 8
_STREAMED = re.compile(r"(?a)hf://(?:models/)?([\w.-]+(?:/[\w.-]+)?)(?:@([^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class HubFolder:
    """Pinned to one commit, so that a push during the download cannot mix two versions."""

    repository: str
    snapshot: Path
    """`models--*/snapshots/<commit>` in the cache."""
    listing: frozenset[str]
    options: HubOptions = field(repr=False)  # May hold a token.
    prefix: str = ""
    _remote: dict[str, RemoteFile] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.repository}/{self.prefix}".rstrip("/")

    @property
    def path(self) -> Path:
        return self.snapshot / self.prefix

    @property
    def _commit(self) -> str:
        return self.snapshot.name

    @property
    def _cache(self) -> Path:
        return self.snapshot.parents[2]

    def names(self) -> list[str]:
        inside = (n.removeprefix(self.prefix) for n in self.listing if n.startswith(self.prefix))
        return sorted(name for name in inside if "/" not in name)

    def subfolder(self, name: str) -> "HubFolder":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}/")

    def file(self, name: str) -> ByteSource:
        return self._remote.get(self.prefix + name) or LocalFile.at(self.path / name)

    def fetch(self, names: Sequence[str]) -> None:
        wanted = sorted(self.listing.intersection(self.prefix + name for name in names))
        absent = [name for name in wanted if not (self.snapshot / name).exists()]
        with explained(self.repository, self.options.get("revision")):
            if self.options.get("headers_only"):
                self._download([name for name in absent if is_description(name)])
                self._fetch_headers([name for name in absent if not is_description(name)])
            else:
                self._download(absent)
                if not all(map(is_description, wanted)):
                    self._record_revision()

    def _fetch_headers(self, names: Sequence[str]) -> None:
        from shardload.loader.sources.remote.hub_stream import HeaderOnlyFile, HubStore

        store = HubStore(self.repository, self._commit, self.listing, self.options.get("token"))
        files = [self._remote.setdefault(name, HeaderOnlyFile(store, name)) for name in names]
        in_parallel(RemoteFile.pin, files, REQUESTS_AT_ONCE)

    def _download(self, names: Sequence[str]) -> None:
        if not names:
            return

        def download(name: str) -> None:
            request = functools.partial(
                huggingface_hub.hf_hub_download,
                self.repository,
                name,
                revision=self._commit,
                cache_dir=self._cache,
                token=self.options.get("token"),
            )
            ask_hub(request)

        # The library's lock on each file keeps the cache sound. With that alone, every rank would
        # ask the Hub about every file, and several would draw bars over each other.
        locks = self._cache / ".locks" / self.snapshot.parents[1].name
        locks.mkdir(parents=True, exist_ok=True)

        def download_all() -> None:
            with WeakFileLock(locks / "shardload.lock"):
                in_parallel(download, names, _DOWNLOADS_AT_ONCE)

        interruptibly(download_all)

    def _record_revision(self) -> None:
        """Have the cache lead the revision's name to this commit, as an offline load needs.

        Not before the weights are there: until then the name should lead to the last whole copy.
        huggingface_hub can record only what the name means now, which a push may have changed.
        """
        revision, storage = self.options.get("revision") or "main", self.snapshot.parents[1]
        ref = storage / "refs" / revision
        with suppress(OSError):  # A read-only cache still serves this load.
            if revision != self._commit and not (ref.is_file() and ref.read_text() == self._commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft = storage / f".{uuid.uuid4().hex}"
                draft.write_text(self._commit)
                draft.replace(ref)


def locate(name: str, options: HubOptions) -> tuple[Folder, str | None] | None:
    """`name` is a repository or a file in one, as an id or as its address on the web."""
    if name.startswith("hf://"):
        return _locate_to_stream(name, options)
    parts = name.removeprefix(_SITE).removesuffix("?download=true").removesuffix("/").split("/")
    repository, path = "/".join(parts[:2]), parts[2:]
    if name.startswith(_SITE) and len(path) > 2 and path[0] in ("blob", "resolve"):
        revision, *path = map(urllib.parse.unquote, path[1:])
        options = options | {"revision": options.get("revision") or revision}
    elif path and os.path.isdir(repository):
        return None  # A local path with a mistake near its end.
    folder = interruptibly(lambda: _open_repository(repository, options))
    if not path:
        return folder, None
    if isinstance(folder, HubFolder) and "/".join(path) not in folder.listing:
        alike = sorted(n for n in folder.listing if Path(n).suffix == Path(path[-1]).suffix)
        raise CheckpointError(
            f"{quote(repository)} on the Hub has no file {quote('/'.join(path))}; "
            + (f"it has {quote_some(alike, _LISTED_FILES)}" if alike else "check the spelling")
        )
    for inner in path[:-1]:
        folder = folder.subfolder(inner)
    return folder, path[-1]


def _locate_to_stream(address: str, options: HubOptions) -> tuple[Folder, str | None]:
    """hf://owner/name@revision/path, where the last two parts may be left out."""
    found = _STREAMED.fullmatch(address.strip())
    if not found or ".." in address.split("/"):
        raise UsageError(f"{quote(address)} is not of the form hf://owner/name@revision/path")
    repository, revision, path = found[1], urllib.parse.unquote(found[2] or ""), found[3] or ""
    if revision and options.get("revision") not in (None, revision):
        raise UsageError(f"{quote(address)} has a revision already; give one only")
    options = options | {"revision": revision or options.get("revision")}
    folder = interruptibly(lambda: _open_repository(repository, options))
    if isinstance(folder, HubFolder):
        from shardload.loader.sources.remote.hub_stream import HubStore

        token = folder.options.get("token")
        return locate_in(HubStore(repository, folder.snapshot.name, folder.listing, token), path)
    for part in filter(None, path.split("/")):  # Without the Hub, the cache stands in.
        if part in folder.names():
            return folder, part
        folder = folder.subfolder(part)
    return folder, None


def _open_repository(repository: str, options: HubOptions) -> Folder:
    """The repository at the revision asked for; without the Hub, what the cache has of it."""
    revision = options.get("revision")
    cache = path_to_write(options.get("cache_dir") or constants.HF_HUB_CACHE, "the cache").resolve()
    with explained(repository, revision):
        if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
            return _cached(repository, revision, cache)
        options = options | {"token": usable_token(options.get("token"))}
        try:
            api = huggingface_hub.HfApi(token=options["token"])
            info = ask_hub(
                lambda: api.model_info(repository, revision=revision, timeout=_LISTING_SECONDS)
            )
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # The HTTP library, and so its errors, varies by release.
            try:
                cached = _cached(repository, revision, cache)
            except errors.LocalEntryNotFoundError:
                raise error from None
            if (commit := cached.path.name) == revision:
                return cached  # A commit never changes.
            doubt = f"{cause_of(error)}, and the cached commit {commit} may not be the newest"
            return fall_back(cached.path, repository, doubt, "give that commit as the revision")
        if not REGEX_COMMIT_HASH.fullmatch(commit := info.sha or ""):
            raise ValueError("the server named no commit")
    listing = frozenset(file.rfilename for file in info.siblings or ())
    storage = cache / repo_folder_name(repo_id=repository, repo_type="model")
    return HubFolder(repository, storage / "snapshots" / commit, listing, options)


def _cached(repository: str, revision: str | None, cache: Path) -> LocalFolder:
    # No pattern: which files must be there is decided later, as for any folder.
    snapshot = huggingface_hub.snapshot_download(
        repository, revision=revision, cache_dir=cache, allow_patterns=[], local_files_only=True
    )
    return LocalFolder(Path(snapshot))
