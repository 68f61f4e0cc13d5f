"""The keywords that say how to reach a source."""

import os
from collections.abc import Mapping
from typing import Any, TypedDict, cast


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
