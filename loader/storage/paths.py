"""How users name a source: paths as people type them, addresses, and the keywords for the Hub."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from shardload.loader.core.errors import UsageError, quote


class HubOptions(TypedDict, total=False):
    """The first four are huggingface_hub's. They have no effect on a local source."""

    revision: str | None
    cache_dir: str | os.PathLike[str] | None
    token: str | bool | None
    local_files_only: bool
    headers_only: bool
    """Fetch the headers of weights that are not cached by range, and do not download them."""


def hub_options(options: Mapping[str, Any]) -> HubOptions:
    """Those of `options` that concern the Hub."""
    return cast(HubOptions, {k: v for k, v in options.items() if k in HubOptions.__annotations__})


# A URL, of which `Path` leaves one slash, or scp's user@host:folder.
_ADDRESS = re.compile(r"""[\s'"]*(?!file://)([a-z][a-z\d+.-]+:/|[\w.-]+@[\w.-]+:[/~])""", re.I)
BUCKET_SCHEME = r"(?i:s3a?|gs|gcs|az|azure)://"


def is_address(typed: str) -> bool:
    return bool(_ADDRESS.match(typed))


def is_in_bucket(typed: object) -> bool:
    return isinstance(typed, str) and bool(re.match(BUCKET_SCHEME, typed.strip()))


def spellings(typed: str) -> list[Path]:
    """The path as typed, then as shells, file managers and other systems would have meant it."""
    path = _without_scheme(typed)
    forms = [os.path.expanduser(path), os.path.expanduser(path.replace("\\", "/"))]
    forms += [unicodedata.normalize(form, forms[-1]) for form in ("NFC", "NFD")]
    return [Path(form) for form in ([typed, *forms] if path == typed else forms)]


def path_to_write(typed: str | os.PathLike[str], role: str) -> Path:
    """A place on this machine that need not exist yet. Messages call it `role`."""
    text = os.fspath(typed)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{role} is {quote(text) if text.strip() else 'empty'}; give a path")
    if is_address(text):
        raise UsageError(
            f"{role} is the address {quote(text)}; give a path on this machine, and copy from there"
        )
    return Path(os.path.expanduser(_without_scheme(text)))


def _without_scheme(typed: str) -> str:
    if not typed.lower().startswith("file://"):
        return typed
    return urllib.parse.unquote(typed[len("file://") :].removeprefix("localhost"))
