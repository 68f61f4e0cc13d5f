"""Keeping transformers from downloading and running kernels while it builds a model for us."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from transformers.integrations import hub_kernels

_PATCHING = threading.RLock()


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Importing GPT-Neo or Bark fetches a kernel, and so does building RWKV beside a GPU.

    They heed neither the config nor USE_HUB_KERNELS, but use torch's code if the fetch fails.
    """
    fetchers: list[tuple[Any, str]] = [
        (sys.modules.get("kernels"), "get_kernel"),
        (hub_kernels, "get_kernel_hub"),
    ]
    with _PATCHING, contextlib.ExitStack() as restoring:
        for module, name in fetchers:
            if hasattr(module, name):
                restoring.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, _refuse)
        yield


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise FileNotFoundError(f"shardload runs no code from the Hub, such as {name}")
