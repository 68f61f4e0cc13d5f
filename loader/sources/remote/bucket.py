"""A bucket of any provider, through obstore, and its failures in words that name the cure."""

import functools
import html
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import obstore
from obstore import exceptions
from obstore.store import ObjectStore

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.waiting import stoppable
from shardload.loader.sources.remote.providers import connect
from shardload.loader.sources.remote.range_client import (
    CHUNK_BYTES,
    Denied,
    Missing,
    RangeClient,
    RangeResponse,
    Replaced,
    Version,
    empty_response,
    no_ranges,
)
from shardload.loader.sources.remote.redirect_guard import was_stopped
from shardload.loader.sources.retry import RetryableError, is_busy, retry

# obstore has only text for most failures.
_STATUS = re.compile(r"status code: (\d{3})")
_ELEMENT = r"<{0}>([^<]{{1,300}})</{0}>"
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_BAD_KEYS |= {"AuthenticationFailed", "InvalidAuthenticationInfo", "InvalidTokenId"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "PermanentRedirect", "InvalidRegion"}
_WRONG_REGION |= {"IllegalLocationConstraintException"}
_NO_TOKEN = re.compile(r"token request|token response|TokenRequest|Azure CLI|az command", re.I)

_Result = TypeVar("_Result")


class _PastTheEnd(Replaced):
    pass


class Bucket:
    """A `RemoteStore`. Its `url` is such as s3://name."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._account = stoppable(lambda: connect(url))  # Finding credentials may ask a server.
        self.store = self._account.store()

    @functools.cached_property
    def upload_store(self) -> ObjectStore:
        return self._account.store(for_uploads=True)

    def name_of(self, key: str) -> str:
        return f"{self.url}/{key}".rstrip("/")

    def client(self, key: str) -> "_Object":
        return _Object(self, key)

    def listing(self, prefix: str) -> list[str]:
        """obstore follows the pages, and takes `prefix` for a whole folder's name."""
        found = self.ask(prefix, lambda: obstore.list_with_delimiter(self.store, prefix or None))
        paths = [entry["path"] for entry in found["objects"]]
        paths += [f"{folder}/" for folder in found["common_prefixes"]]
        # Consoles mark a folder with an empty object of its name.
        return [
            path.removeprefix(prefix)
            for path in paths
            if path.startswith(prefix) and path != prefix
        ]

    def ask(self, key: str, request: Callable[[], _Result]) -> _Result:
        """Make a request about `key`, again if need be."""

        def attempt() -> _Result:
            with self.explained(key):
                return request()

        return stoppable(lambda: retry(attempt, self.name_of(key)))

    @contextmanager
    def explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            raise self._explanation(error, self.name_of(key)) from None

    def _explanation(self, error: Exception, name: str) -> Exception:
        account, text = self._account, str(error).partition("\n\nDebug source")[0]
        status = int(found[1]) if (found := _STATUS.search(text)) else None
        code, message = _element(text, "Code"), _element(text, "Message")
        if status is None and was_stopped(str(error)):
            return CheckpointError(
                f"the server of {name}{account.at} redirects to another host, which would get "
                "your credentials; set the endpoint to that host if you trust it"
            )
        if _NO_TOKEN.search(text) and not is_busy(status):
            return account.without_credentials()
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return CheckpointError(
                f"the bucket {self.url} does not exist{account.at}; check its name and the endpoint"
            )
        if code in _WRONG_REGION or "redirect without LOCATION" in text:
            region = _element(text, "Region")
            return CheckpointError(
                f"the bucket {self.url} is not in the region {quote(account.region)}; "
                f"set AWS_REGION to {quote(region) if region else 'its region'}"
            )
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
                found = Version(result.meta["size"], result.meta["e_tag"])
                yield RangeResponse(
                    found, *result.range, map(memoryview, result.stream(CHUNK_BYTES))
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
