"""From an address such as s3://bucket/run to a folder, and the file in it if it names one."""

import importlib.util
import re
from typing import TYPE_CHECKING

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.sources.options import HubOptions
from shardload.loader.sources.remote.folder import RemoteFolder, Site

if TYPE_CHECKING:
    from shardload.loader.sources.remote.bucket import Bucket

_SCHEMES = {"s3a": "s3", "gcs": "gs", "azure": "az"}
_BUCKET_NAME = re.compile(r"(?a)[\w$][\w.-]*")


def locate(name: str, options: HubOptions) -> tuple[Folder, str | None]:
    return locate_in(*open_bucket(name))


def open_bucket(address: str) -> tuple["Bucket", str]:
    """The bucket, and the key in it. As in the providers' tools, a key is not percent-encoded."""
    scheme, _, rest = address.partition("://")
    scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
    name, _, key = rest.partition("/")
    if not _BUCKET_NAME.fullmatch(name) or {".", ".."}.intersection(key.split("/")):
        raise UsageError(f"{quote(address)} is not of the form {scheme}://bucket/folder")
    needed = ("obstore", "botocore") if scheme == "s3" else ("obstore",)
    if absent := [package for package in needed if not importlib.util.find_spec(package)]:
        raise CheckpointError(
            f"{scheme}:// needs {' and '.join(absent)}: pip install 'shardload[storage]'"
        )
    from shardload.loader.sources.remote.bucket import Bucket

    return Bucket(f"{scheme}://{name}"), re.sub("/+", "/", key).lstrip("/")


def locate_in(site: Site, key: str) -> tuple[RemoteFolder, str | None]:
    """Servers have no folders, so only a listing tells whether `key` is a file."""
    parent, slash, name = key.rpartition("/")
    around = RemoteFolder(site, parent + slash)
    inside = RemoteFolder(site, f"{key}/") if name else around
    if "." in name and name in around.names():
        return around, name
    if inside.names() or not key:
        return inside, None
    if name in around.names():
        return around, name
    raise CheckpointError(
        f"{site.name_of(key)} is neither a file nor a folder with files in it; check the address"
    )
