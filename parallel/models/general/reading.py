"""What the code of a module's class mentions. It can only speak against a split."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from torch import nn

_NOT_RUN = ("__init__", "extra_repr", "reset_parameters")


def mentions(module: nn.Module, pattern: str, method: str | None = None) -> bool:
    """Whether `pattern` is found in a dotted name, such as "self.config.num_heads"."""
    kind: type = type(module)
    return _mentions(kind, pattern, method)


@functools.cache
def _mentions(kind: type, pattern: str, only: str | None) -> bool:
    for owner in kind.__mro__:
        if owner.__module__.startswith("torch."):
            break
        for name, member in vars(owner).items():
            if inspect.isfunction(member) and name not in _NOT_RUN and only in (None, name):
                names = _dotted_names(inspect.unwrap(member).__code__)
                if any(re.search(pattern, dotted) for dotted in names):
                    return True
    return False


def _dotted_names(code: CodeType) -> Iterator[str]:
    dotted = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            dotted += f".{instruction.argval}"
        elif instruction.opname != "EXTENDED_ARG":
            if "." in dotted:
                yield dotted
            loaded = instruction.argval if instruction.opname.startswith("LOAD_") else ""
            # Python 3.13 loads two locals at once, and the attribute is the second one's.
            dotted = str(
                loaded[-1] if "FAST" in instruction.opname and type(loaded) is tuple else loaded
            )
            if not dotted.isidentifier():
                dotted = ""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _dotted_names(constant)
