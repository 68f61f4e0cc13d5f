"""Why a library failed to build a model: the machine, or which setting of the config."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote

_SEARCH_SECONDS = 10.0


class _UnusableConfig(CheckpointError):
    """It does not name the setting yet."""


@contextlib.contextmanager
def blaming_machine() -> Iterator[None]:
    """Building reads no file, but importing a library may, and torch's needs a directory."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__cause__:  # Lazy imports wrap it.
            cause = cause.__cause__
        if not isinstance(cause, OSError | ImportError):
            raise
        cure = "install what it needs"
        if isinstance(cause, OSError):
            cure = "if it needs a place to write, set TMPDIR to a writable directory"
        raise CheckpointError(
            f"the model's library cannot run on this machine: {_described(cause)}; {cure}"
        ) from error


@contextlib.contextmanager
def blaming_config(source: str) -> Iterator[None]:
    """Libraries meet a bad setting with whichever exception their arithmetic happens to raise."""
    try:
        with blaming_machine():
            yield
    except CheckpointError:
        raise
    except Exception as error:
        raise _UnusableConfig(
            f"the config of {source} cannot be used: its model fails with {_described(error)}"
        ) from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__} {quote(' '.join(str(error).split()))}"


@contextlib.contextmanager
def naming_the_setting(
    stated: Mapping[str, Any], build: Callable[[dict[str, Any]], object]
) -> Iterator[None]:
    """Add to a failure of `blaming_config` the settings without which `build` succeeds.

    If there is none, it adds those without which `build` fails in another way.
    """
    try:
        yield
    except _UnusableConfig as error:
        said, deadline = str(error.__cause__), time.monotonic() + _SEARCH_SECONDS
        curing: list[str] = []
        involved: list[str] = []
        # A large model takes a while to build, so the likeliest come first.
        for path, value in sorted(_leaves(stated), key=lambda leaf: not _is_suspect(said, *leaf)):
            key, shown = ".".join(map(str, path)), "null" if value is None else quote(value)
            try:
                build(_without(stated, *path))
                curing.append(f"{quote(key)} is {shown}, and the model builds without it")
            except CheckpointError as other:
                if isinstance(other, _UnusableConfig) and str(other) != str(error):
                    involved.append(f"{quote(key)} is {shown}, and the failure depends on it")
            if time.monotonic() > deadline:
                break
        found = curing or involved
        raise CheckpointError(f"{error}; correct the setting{':' * bool(found)}", found) from error


def _is_suspect(said: str, path: tuple[str, ...], value: object) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool) and value <= 0:
        return True
    return value is None or str(path[-1]) in said or str(value) in said


def _leaves(stated: Mapping[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in stated.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, *above, key)
        elif key not in ("model_type", "architectures"):  # Another model would be built.
            yield (*above, key), value


def _without(stated: Mapping[str, Any], key: str, *below: str) -> dict[str, Any]:
    if below:
        return {**stated, key: _without(stated[key], *below)}
    return {name: value for name, value in stated.items() if name != key}
