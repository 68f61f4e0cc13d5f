"""Reads a pickle as plain data. Nothing is imported or called: a call becomes a record of itself.

`pickle.Unpickler` is not used even with a `find_class` of our own, since it is not safe from
data alone: a memo index makes it allocate gigabytes, and hashing a deep tuple overflows its stack.
"""

import io
import pickletools
from dataclasses import dataclass, field
from pickle import BINGET, BININT1, MEMOIZE, STOP
from typing import Any

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource

MAX_PICKLE_BYTES = 256_000_000
MAX_STEPS = 10_000_000  # A tensor takes about 50.
_FREE_STEPS, _STEPS_PER_BYTE = 1_000_000, 2
MAX_KEY_CHARACTERS = 1024
_MAX_NAME = 64

_OPCODES = {
    opcode.code.encode("latin-1"): (opcode.name, opcode.arg.reader if opcode.arg else None)
    for opcode in pickletools.opcodes
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}


class Damaged(Exception):
    """Says what is wrong with a file, to someone who knows which file it is."""


class EndedEarly(Damaged):
    pass


class PickleBudget:
    """The work that a file may cause. Shared references and compression multiply what it says."""

    def __init__(self, file: ByteSource, most: int = MAX_STEPS) -> None:
        self._file = file
        self.left = self._limit = min(most, _FREE_STEPS + _STEPS_PER_BYTE * file.size)

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise CheckpointError(
                f"{self._file} takes more than the limit of {self._limit:,} steps to read; "
                "save its state_dict alone"
            )


@dataclass(slots=True, eq=False)
class Global:
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something outside the pickle: in torch files, a storage."""

    id: Any


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An object that unpickling would have made, and all that it would have been given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None


@dataclass
class Pickle:
    value: Any
    end: int
    references: list[Persistent] = field(repr=False)


def read_pickle(data: bytes, start: int, budget: PickleBudget) -> Pickle:
    """Sets come back as lists, and keys other than names, small ints or calls as bare objects."""
    machine = _Machine(data, start)
    try:
        machine.run(budget)
        return Pickle(machine.stack.pop(), machine.position, machine.references)
    except (ValueError, LookupError, OverflowError, DeprecationWarning):
        kind = EndedEarly if machine.position >= len(data) else Damaged
        raise kind(f"its pickle is invalid at byte {machine.position:,}") from None


class _Machine:
    def __init__(self, data: bytes, start: int) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._stream = io.BytesIO(data)
        self._stream.seek(start)

    @property
    def position(self) -> int:
        return self._stream.tell()

    def run(self, budget: PickleBudget) -> None:
        """As `pickletools.genops` would, but the commonest opcodes take no call."""
        stream, memo, steps = self._stream, self._memo, 0
        read = stream.read
        try:
            for steps in range(1, budget.left + 2):  # noqa: B007
                code = read(1)
                if code == MEMOIZE:
                    memo[len(memo)] = self.stack[-1]
                elif code == BINGET:
                    self.stack.append(memo[read(1)[0]])
                elif code == BININT1:
                    self.stack.append(read(1)[0])
                elif code == STOP:
                    return
                else:
                    name, read_argument = _OPCODES[code]
                    self.step(name, read_argument(stream) if read_argument else None)
        finally:
            budget.spend(steps)

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(argument)
            return
        match opcode:  # The most frequent come first.
            case "LONG_BINPUT" | "BINPUT" | "PUT":
                self._memo[_memo_index(argument)] = stack[-1]
            case "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer.append(stack)
                self.stack = []
            case "TUPLE" | "LIST" | "FROZENSET" | "DICT" | "OBJ" | "INST":
                made = _collected(opcode, argument, self._marked())
                self.stack.append(made)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(opcode[-1]))][::-1]))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if opcode == "NEWOBJ_EX":
                    stack.pop()
                arguments = stack.pop()
                stack[-1] = _call(stack[-1], arguments)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                flat = self._marked() if opcode == "SETITEMS" else [stack.pop(-2), stack.pop()]
                _set_items(self.stack[-1], flat)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[opcode])
            case "BINPERSID":
                stack[-1] = Persistent(stack[-1])
                self.references.append(stack[-1])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = [stack.pop()] if opcode == "APPEND" else self._marked()
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += added
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(stack.pop(-2), stack.pop()))
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME":
                pass
            case _:
                raise Damaged(f"its pickle uses {opcode}, which torch.save does not write")

    def _marked(self) -> list[Any]:
        marked, self.stack = self.stack, self._outer.pop()
        return marked


def _collected(opcode: str, argument: Any, values: list[Any]) -> Any:
    match opcode:
        case "TUPLE":
            return tuple(values)
        case "DICT":
            return _set_items({}, values)
        case "OBJ":
            return _call(values[0], tuple(values[1:]))
        case "INST":
            return _call(_global(*argument.split(" ", 1)), tuple(values))
    return values


def _global(module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError
    return Global(f"{module[:_MAX_NAME]}.{name[:_MAX_NAME]}")


def _call(function: Any, arguments: Any) -> Call:
    if not isinstance(arguments, tuple):
        raise ValueError
    return Call(function.name if isinstance(function, Global) else "object", arguments)


def _set_items(target: Any, flat: list[Any]) -> dict[Any, Any]:
    if isinstance(target, Call):
        target.items = target.items or {}
        target = target.items
    if not isinstance(target, dict):
        raise ValueError
    target.update(zip(map(safe_key, flat[::2]), flat[1::2], strict=True))
    return target


def safe_key(key: Any) -> object:
    """A key that is cheap to hash and compare, and cannot be chosen to collide."""
    if isinstance(key, Call):  # It is hashed by its identity.
        return key
    if isinstance(key, str):
        return key if len(key) <= MAX_KEY_CHARACTERS else object()
    return key if type(key) is int and -(2**32) < key < 2**32 else object()


def _memo_index(index: int) -> int:
    if not 0 <= index < 2**32:
        raise ValueError
    return index
