"""Keeping Python's cycle collector out of work that makes an object for every tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """With torch imported, one full collection costs as much as planning 5,000 tensors."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
