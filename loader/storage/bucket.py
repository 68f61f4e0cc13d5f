"""A bucket of any provider, through obstore, and its failures in words that name the cure."""

import asyncio
import html
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import obstore
from obstore import exceptions
from obstore.store import ObjectStore

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.host import naming_limits
from shardload.loader.core.waiting import stoppable
from shardload.loader.storage import remote_file
from shardload.loader.storage.credentials import CloudAccount, connect
from shardload.loader.storage.remote_file import (
    Denied,
    Missing,
    RangeClient,
    RangeResponse,
    Replaced,
    Unlistable,
    Version,
    empty_response,
    no_ranges,
)
from shardload.loader.storage.retry import STORE, RetryableError, is_busy, retry
from shardload.loader.storage.web import Connections

# obstore has only text for most failures.
_STATUS = re.compile(r"status code: (\d{3})")
_ELEMENT = r"<{0}>([^<]{{1,300}})</{0}>"
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_BAD_KEYS |= {"AuthenticationFailed", "InvalidAuthenticationInfo", "InvalidTokenId"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "PermanentRedirect", "InvalidRegion"}
_WRONG_REGION |= {"IllegalLocationConstraintException"}
_NO_TOKEN = re.compile(r"token request|token response|TokenRequest|Azure CLI|az command", re.I)
_BAD_NAME = re.compile(r'invalid path: (?:Path|Error parsing Path) "(.*?)"', re.S)
_FAILURES = (exceptions.BaseError, FileNotFoundError, ValueError)
_CHUNK_BYTES = 256 << 10  # obstore copies each once more, which costs least in the core's cache.
_SLOW_LISTING_SECONDS = 1.0
_KEYS_ON_THREE_PAGES = 15_000  # Azure's are the longest.

_runtime_process: int | None = None
"""The process in which obstore has started its threads."""

_Result = TypeVar("_Result")


class _PastTheEnd(Replaced):
    pass


class Bucket:
    """A `RemoteStore`. Its `url` is such as s3://name."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._has_moved, self._moving = False, threading.Lock()
        with naming_limits():
            self._use(stoppable(lambda: connect(url)))  # Finding credentials may ask a server.

    def _use(self, account: CloudAccount) -> None:
        self.store = account.store()
        self._upload_store: ObjectStore | None = None
        self._account = account

    @property
    def upload_store(self) -> ObjectStore:
        if self._upload_store is None:
            self._upload_store = self._account.store(for_uploads=True)
        return self._upload_store

    def name_of(self, key: str) -> str:
        return f"{self.url}/{key}".rstrip("/")

    def client(self, key: str) -> "_Object":
        return _Object(self, key)

    def listing(self, prefix: str) -> dict[str, str | None]:
        """obstore follows the pages, and takes `prefix` for a whole folder's name."""
        found = self.ask(prefix, lambda: asyncio.run(self._list_folder(prefix)))
        etags = {entry["path"]: entry["e_tag"] for entry in found["objects"]}
        etags |= {f"{folder}/": None for folder in found["common_prefixes"]}
        # Consoles mark a folder with an empty object of its name.
        return {
            path.removeprefix(prefix): etag
            for path, etag in etags.items()
            if path.startswith(prefix) and path != prefix
        }

    def keys_under(self, prefix: str) -> list[str]:
        """At any depth, and without `prefix`."""
        keys = self.ask(prefix, lambda: asyncio.run(self._list_keys(prefix)))
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    async def _list_folder(self, prefix: str) -> Any:
        """obstore hides the pages of this listing, and only its asynchronous form can be ended."""

        async def check_pages() -> None:
            await asyncio.sleep(_SLOW_LISTING_SECONDS)
            with suppress(*_FAILURES):  # The right may be only for listings by folder.
                await self._list_keys(prefix, _KEYS_ON_THREE_PAGES)
            await asyncio.sleep(STORE.seconds)
            raise self._endless(prefix)

        listing = obstore.list_with_delimiter_async(self.store, prefix or None)
        tasks = [asyncio.ensure_future(listing), asyncio.ensure_future(check_pages())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    async def _list_keys(self, prefix: str, enough: float = math.inf) -> list[str]:
        """A listing that repeats a key, or that brings only empty pages, will never end."""
        keys: list[str] = []
        seen: set[str] = set()
        chunks = obstore.list(self.store, prefix or None)
        try:
            while len(keys) < enough:
                chunk = await asyncio.wait_for(anext(chunks), 1.5 * remote_file.STALL_SECONDS)
                keys += [entry["path"] for entry in chunk]
                seen.update(entry["path"] for entry in chunk)
                # obstore drops a final slash, so a file and a folder's marker may share a name.
                if len(keys) > 2 * len(seen):
                    raise self._endless(prefix)
        except TimeoutError:
            raise self._endless(prefix) from None
        except StopAsyncIteration:
            pass
        return keys

    def _endless(self, prefix: str) -> CheckpointError:
        return CheckpointError(
            f"the listing of {self.name_of(prefix)} does not end{self._account.at}; "
            "check the store, and any proxy before it"
        )

    def ask(self, key: str, request: Callable[[], _Result]) -> _Result:
        """Make a request about `key`, again if need be."""

        def attempt() -> _Result:
            with self.explained(key):
                return request()

        return stoppable(lambda: retry(attempt, self.name_of(key)))

    @contextmanager
    def explained(self, key: str) -> Iterator[None]:
        """Every call that makes a request lies within this."""
        _refuse_fork(self.url)
        account, name = self._account, self.name_of(key)
        refusals = account.guard and account.guard.refusals
        try:
            with naming_limits():
                yield
        except _FAILURES as error:
            was_stopped = refusals != (account.guard and account.guard.refusals)
            raise self._explanation(error, name, account, was_stopped) from None

    def _explanation(
        self, error: Exception, name: str, account: CloudAccount, was_stopped: bool
    ) -> Exception:
        text = str(error).partition("\n\nDebug source")[0]
        status = int(found[1]) if (found := _STATUS.search(text)) else None
        code, message = _element(text, "Code"), _element(text, "Message")
        if status is None and was_stopped:
            return CheckpointError(
                f"the server of {name}{account.at} redirects to another host, which would get "
                "your credentials; set the endpoint to that host if you trust it"
            )
        if odd := _BAD_NAME.search(text):
            return Unlistable(
                f"{name} cannot be listed, because of the name of its object {quote(odd[1])}; "
                "rename or delete that object"
            )
        if _NO_TOKEN.search(text) and not is_busy(status):
            return account.without_credentials()
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return CheckpointError(
                f"the bucket {self.url} does not exist{account.at}; check its name and the endpoint"
            )
        if code in _WRONG_REGION or "redirect without LOCATION" in text:
            return self._wrong_region(account, _element(text, "Region"))
        if code in _BAD_KEYS or status == 401:
            return CheckpointError(
                f"the credentials for {self.url} were rejected ({code or status}); "
                f"check or renew them: {account.cure}"
            )
        if status == 403:
            return Denied(
                f"access to {name} is denied; the credentials need the right to list the bucket "
                "and to read its objects, and for an output also to write and delete them"
            )
        if status == 404 or isinstance(error, FileNotFoundError):
            return Missing(name)
        if status in (412, 416):
            return Replaced(name) if status == 412 else _PastTheEnd(name)
        if re.search(r"non-partial|Content-Range|CONTENT_RANGE|Requested \d+\.\.\d+, got", text):
            return no_ranges(name)
        if is_busy(status) or code == "RequestTimeout":
            return RetryableError(f"the server answered {status} {code}".strip())
        if status is None and (cause := _broken_connection(str(error))):
            return RetryableError(cause + account.at, connected="kind: Connect" not in str(error))
        answer = f"the server answered {status} {code} {message and quote(message)}".strip()
        cause = answer if status else quote(text)
        return CheckpointError(f"the request for {name} failed: {cause}")

    def _wrong_region(self, account: CloudAccount, stated: str) -> Exception:
        """Go to the region that the store names, once."""
        with self._moving:
            if self._account is account and not self._has_moved and account.bucket_url:
                region = stated or _region_at(account.bucket_url)
                if region != account.region and re.fullmatch("[a-z0-9-]{1,40}", region):
                    self._use(connect(self.url, region))
                    self._has_moved = True
        if self._account is not account:
            return RetryableError("the bucket is in another region", {"Retry-After": "0"})
        return CheckpointError(
            f"the bucket {self.url} is not in the region {quote(account.region)}; "
            "set AWS_REGION to its region"
        )


def _region_at(bucket_url: str) -> str:
    """S3 states it in a header, even of a refusal. obstore shows no headers."""
    with suppress(RetryableError, CheckpointError), Connections().get(bucket_url, {}) as response:
        return response.headers.get("x-amz-bucket-region", "")
    return ""


def _refuse_fork(url: str) -> None:
    """A request would never end there, and can crash the parent, whose event queue it shares."""
    global _runtime_process
    if _runtime_process not in (None, os.getpid()):
        raise CheckpointError(
            f"{url} cannot be used in a fork of a process that has used a bucket; "
            "fork first, or start this process with multiprocessing's method 'spawn'"
        )
    _runtime_process = os.getpid()


@dataclass(frozen=True)
class _Object(RangeClient):
    bucket: Bucket
    key: str

    def __str__(self) -> str:
        return self.bucket.name_of(self.key)

    @contextmanager
    def get(self, start: int, stop: int, version: Version | None) -> Iterator[RangeResponse]:
        options: obstore.GetOptions = {"range": (start, stop)}
        if version and version.etag:
            options["if_match"] = version.etag
        try:
            with self.bucket.explained(self.key):
                result = obstore.get(self.bucket.store, self.key, options=options)
                meta = result.meta
                found = Version.stated(meta["size"], meta["e_tag"], str(meta["last_modified"]))
                yield RangeResponse(
                    found, *result.range, map(memoryview, result.stream(_CHUNK_BYTES))
                )
        except _PastTheEnd:
            if version:
                raise
            yield empty_response()


def _element(text: str, name: str) -> str:
    found = re.search(_ELEMENT.format(name), text)
    return html.unescape(found[1]).strip() if found else ""


def _broken_connection(details: str) -> str | None:
    if re.search(r"TimedOut|timed out|kind: Timeout", details):
        return "the server fell silent"
    if "InvalidCertificate" in details:
        return "the server's certificate is not trusted"
    if "kind: Connect" in details:
        reasons = re.findall(r'message: "([^"]+)"|error: "([^"]+)"', details)
        return f"no connection could be made ({''.join(reasons[-1]) if reasons else 'no reason'})"
    if re.search(r"HttpError|HTTP error", details):
        return "the connection broke"
    return None
