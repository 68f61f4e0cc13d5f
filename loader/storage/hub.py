"""A repository on the Hugging Face Hub, as a folder whose files are downloaded on demand."""

import dataclasses
import functools
import os
import re
import urllib.parse
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import huggingface_hub
import urllib3
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    get_token_to_send,
)

from shardload.loader.core.errors import (
    CheckpointError,
    UsageError,
    keep_secret,
    quote,
    quote_some,
    redacting_logs,
)
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel, interruptibly
from shardload.loader.storage.local import LocalFile, LocalFolder
from shardload.loader.storage.paths import HubOptions, path_to_write
from shardload.loader.storage.remote_file import Denied, RemoteFile
from shardload.loader.storage.remote_folder import locate_in
from shardload.loader.storage.retry import HUB, RetryableError, is_busy, retry
from shardload.loader.storage.sources import fall_back, is_description
from shardload.loader.storage.web import Connections, WebClient, basic_login

_Result = TypeVar("_Result")


def ask_hub(request: Callable[[], _Result]) -> _Result:
    def attempt() -> _Result:
        try:
            return request()
        except Exception as error:  # The HTTP library, and so its errors, varies by release.
            status, headers = _answer_in(error)
            if is_busy(status):
                raise RetryableError(f"it answered {status}", headers) from error
            raise

    with redacting_logs("huggingface_hub", "httpx", "httpx2"):
        return retry(attempt, "the Hub", HUB)


def _answer_in(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """The status and the headers of the HTTP answer that `error` is about, if it is about one."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None), getattr(response, "headers", {})


def usable_token(given: str | bool | None) -> str | bool | None:
    """Without the newline of the file that it came from, as huggingface_hub reads HF_TOKEN."""
    if isinstance(given, str):
        given = given.strip() or None
    sent = get_token_to_send(given)
    keep_secret(sent)
    if sent and not re.fullmatch(r"[!-~]+", sent):
        raise UsageError(
            "the Hub token has a space or another character that none has; copy it anew"
        )
    return given


def cause_of(error: BaseException) -> str:
    """Why a request failed, as a clause."""
    status, headers = _answer_in(error)
    if status is None:
        return f"the request to the Hub failed with {quote(str(error))}"
    if status in (401, 403):
        return f"the Hub answered {status}, as it does to a missing or expired token"
    pause = headers.get("Retry-After")
    return f"the Hub answered {status}" + (f" with Retry-After {quote(pause)}" if pause else "")


@contextmanager
def explained(repository: str, revision: str | None) -> Iterator[None]:
    name = quote(repository)
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        raise gated(repository) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no revision {quote(revision)}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{name} is neither a local path nor a model on the Hub; check the spelling, "
            "or set HF_TOKEN if it is private"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        if _answer_in(error.__cause__)[0]:  # The library says this of any download that fails.
            raise _failure(name, error.__cause__ or error) from None
        raise CheckpointError(
            f"{name} is not a local path or in the Hub cache, and the Hub is offline or out of "
            "reach; load it once with a connection"
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, varies by release.
        raise _failure(name, error) from None


def gated(repository: str) -> CheckpointError:
    return CheckpointError(
        f"{quote(repository)} is gated: accept its terms on the Hub, then set HF_TOKEN"
    )


def _failure(name: str, error: BaseException) -> CheckpointError:
    status = _answer_in(error)[0]
    cause = cause_of(error) if status else quote(str(error))
    cure = "; check HF_TOKEN" if status in (401, 403) else "; try again later" if status else ""
    return CheckpointError(
        f"{name} is not a local path, and fetching it from the Hub failed: {cause}{cure}"
    )


class HubStore:
    """A `RemoteStore` for one commit."""

    def __init__(
        self, repository: str, commit: str, files: Collection[str], token: str | bool | None
    ) -> None:
        self.repository, self.commit, self._files = repository, commit, files
        self.headers, self.connections = build_hf_headers(token=token), Connections()

    def name_of(self, key: str) -> str:
        return f"hf://{self.repository}/{key}".rstrip("/")

    def client(self, key: str) -> "_HubClient":
        return _HubClient(self, key, self.name_of(key))

    def listing(self, prefix: str) -> dict[str, str | None]:
        inside = (name.removeprefix(prefix) for name in self._files if name.startswith(prefix))
        return dict.fromkeys("".join(name.partition("/")[:2]) for name in inside)


class HeaderOnlyFile(RemoteFile):
    """For `headers_only`. It is named as its download would be."""

    def __init__(self, store: HubStore, key: str) -> None:
        super().__init__(_HubClient(store, key, f"{store.repository}/{key}"), HUB)

    def opened(self) -> NoReturn:
        raise CheckpointError(
            f"only the header of {self} was fetched; open it without headers_only"
        )


class _HubClient(WebClient):
    def __init__(self, store: HubStore, key: str, name: str) -> None:
        url = huggingface_hub.hf_hub_url(store.repository, key, revision=store.commit)
        headers = store.headers | basic_login(url, "authorization")  # A mirror may have a login.
        super().__init__(name, url, headers, store.connections)
        self._repository = store.repository

    @property
    def identity(self) -> str:
        """Without the commit: the Hub's ETags are digests, so a reload can skip what stayed."""
        return str(self)

    def _observe(self, url: str, response: urllib3.BaseHTTPResponse) -> None:
        status, headers = response.status, response.headers
        if urlsplit(url).netloc != urlsplit(self._url).netloc:
            return
        if headers.get("X-Error-Code") == "GatedRepo":
            raise gated(self._repository)
        if status in (401, 403):
            raise Denied(f"the Hub answered {status} for {quote(str(self))}; check HF_TOKEN")
        stated = headers.get("X-Linked-Etag") or (status < 300 and headers.get("ETag"))
        if stated and not self.digest:
            self.digest = stated.removeprefix("W/").strip('"')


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

    def subfolders(self) -> set[str]:
        inside = (n.removeprefix(self.prefix) for n in self.listing if n.startswith(self.prefix))
        return {name.partition("/")[0] for name in inside if "/" in name}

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
        token = folder.options.get("token")
        return locate_in(HubStore(repository, folder.snapshot.name, folder.listing, token), path)
    for part in filter(None, path.split("/")):  # Without the Hub, the cache is used.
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
            warning = f"{cause_of(error)}, and the cached commit {commit} may not be the newest"
            return fall_back(cached.path, repository, warning, "give that commit as the revision")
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
