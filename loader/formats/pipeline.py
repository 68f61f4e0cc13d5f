"""Folders of several components."""

from collections.abc import Mapping
from typing import Any

from shardload.loader.checkpoint import Checkpoint
from shardload.loader.formats.folder import Folder


def open_pipeline(
    folder: Folder, named: str | None, source: str, options: Mapping[str, Any]
) -> Checkpoint | None:
    """None if `folder` is an ordinary checkpoint."""
    return None
