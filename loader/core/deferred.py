"""How a registry names code without importing it."""

import pkgutil
from collections.abc import Callable
from typing import Any


def deferred(target: str) -> Callable[..., Any]:
    """The function `package.module:name`. Its module is imported by the first call."""
    return lambda *arguments: pkgutil.resolve_name(target)(*arguments)
