"""Looking into what a trainer pickled. Whatever is not as expected is `Damaged`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource, refuse_placeholder
from shardload.loader.core.values import Shape, Stored
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.formats.torch_file.containers import read_container
from shardload.loader.formats.torch_file.pickles import Budget, Call, Damaged
from shardload.loader.formats.torch_file.tensors import (
    Locate,
    Unsupported,
    is_count,
    is_shape,
    is_tensor,
    view_of,
)


@contextmanager
def blaming(file: ByteSource, name: str | None = None) -> Iterator[None]:
    """Turns what is wrong with a file, or with the tensor `name` in it, into a refusal."""
    try:
        yield
    except (Damaged, Unsupported) as fault:
        thing = file if name is None else f"{quote(name)} in {file}"
        if isinstance(fault, Unsupported):
            raise CheckpointError(f"{thing} {fault}") from None
        raise CheckpointError(
            f"{thing} is damaged: {fault}; let the save finish, or copy the file again"
        ) from None


@dataclass(frozen=True)
class Saved:
    """One rank's file of torch.save."""

    file: ByteSource
    root: Any
    locate: Locate
    budget: Budget

    @classmethod
    def read(cls, file: ByteSource) -> "Saved":
        start, budget = file.read(0, SNIFFED_BYTES), Budget(file)
        refuse_placeholder(file, start)
        with blaming(file):
            return cls(file, *read_container(file, start, budget), budget)

    def tensor(self, value: Any, name: str) -> Stored:
        self.budget.spend(10)
        with blaming(self.file, name):
            if not is_tensor(value):
                raise Damaged("it is missing, or no tensor")
            return view_of(value, self.locate)


def fields_of(value: Any, what: str) -> dict[Any, Any]:
    """The items of a dict, or the attributes of an object."""
    match value:
        case dict(found) | Call(items=dict(found)) | Call(state=dict(found) | (_, dict(found))):
            return found
        case Call("collections.OrderedDict", ()):
            return {}
    raise Damaged(f"{what} is missing or invalid")


def named(value: Any, what: str) -> dict[str, Any]:
    """A dict whose keys are all names."""
    found = fields_of(value, what)
    if not all(isinstance(key, str) for key in found):
        raise Damaged(f"{what} has a key that is no name")
    return found


def list_of(value: Any, what: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise Damaged(f"{what} is missing or invalid")
    return value


def count_of(value: Any, what: str) -> int:
    if not is_count(value):
        raise Damaged(f"{what} is missing or invalid")
    return value


def shape_of(value: Any, what: str) -> Shape:
    if isinstance(value, Call) and value.name == "torch.Size" and value.arguments:
        value = value.arguments[0]
    if not is_shape(value):
        raise Damaged(f"{what} is missing or invalid")
    return value


def is_a(value: Any, kind: str) -> bool:
    """By the last part of its class's name: torch moves classes between releases."""
    return isinstance(value, Call) and value.name.endswith(f".{kind}")
