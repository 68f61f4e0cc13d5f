"""From an address such as s3://bucket/run to a folder, and the file in it if it names one."""

import importlib.util
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.sources.options import HubOptions
from shardload.loader.sources.remote.folder import RemoteFolder, RemoteStore
from shardload.loader.sources.remote.range_client import Denied

if TYPE_CHECKING:
    from shardload.loader.sources.remote.bucket import Bucket

_SCHEMES = {"s3a": "s3", "gcs": "gs", "azure": "az"}
_PACKAGES = {"s3": ("obstore", "botocore"), "gs": ("obstore",), "az": ("obstore",)}
_BUCKET_NAME = re.compile(r"(?a)[\w$][\w.-]*")
_LIKE_A_FILE = re.compile(r".*\.[a-z]+")


def locate(name: str, options: HubOptions) -> tuple[Folder, str | None] | None:
    if name != name.strip().strip("'\""):
        return None  # It is asked again without them.
    if name.partition(":")[0].lower() not in ("http", "https"):
        return locate_in(*open_bucket(name))
    from shardload.loader.sources.remote.web import WebStore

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
    from shardload.loader.sources.remote.bucket import Bucket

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
