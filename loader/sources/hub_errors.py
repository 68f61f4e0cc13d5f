"""Asking the Hub, and its failures in words that name the cure."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import errors
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.redaction import keep_secret, redacting_logs
from shardload.loader.sources.retry import HUB, RetryableError, is_busy, retry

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
