"""Keeping Python's own costs out of a load: imports, and the garbage collector."""

import gc
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def deferred(target: str) -> Callable[..., Any]:
    """The function `package.module:name`. Its module is imported by the first call."""
    return lambda *arguments: pkgutil.resolve_name(target)(*arguments)


@contextmanager
def gc_paused() -> Iterator[None]:
    """With torch imported, one full collection costs as much as planning 5,000 tensors."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def kept_for_good() -> Iterator[None]:
    """For a command's imports: no collection walks what the block made, not even at the exit."""
    with gc_paused():
        yield
        gc.freeze()


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """For others' code, whose cycles may hold tensors: only new objects are searched."""
    is_ours = not gc.get_freeze_count()  # Thawing would undo the program's own freeze.
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
