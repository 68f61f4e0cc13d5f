"""Reading a torch file, and finding the weights among everything else that a trainer saves."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote, quote_some
from shardload.loader.core.files import ByteSource
from shardload.loader.core.names import DATA_PARALLEL
from shardload.loader.core.report import Note
from shardload.loader.formats.shard import Shard
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC
from shardload.loader.formats.torch_file.pickles import (
    MAX_KEY_CHARACTERS,
    Call,
    Damaged,
    PickleBudget,
    safe_key,
)
from shardload.loader.formats.torch_file.tensors import (
    LEGACY_MAGIC,
    Unsupported,
    is_tensor,
    read_container,
    view_of,
)

WHOLE_FILE = "."
"""The key that takes every tensor of the file."""

_USUAL_KEYS = ("state_dict", "model", "module", "model_state_dict")
_TRAINER_STATE = re.compile(
    r"(\w+_)?(optim(izer)?|(lr_)?scheduler|scaler|rng)s?(_\w+)?"
    r"|callbacks|loops|(\w+_)?hyper_parameters|hparams|args|config|cfg"
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MAX_DEPTH = 64
_NAMELESS = "<entry "

Path = tuple[str, ...]


def find_weights(
    root: Any,
    key: str | None,
    file: ByteSource,
    budget: PickleBudget,
    is_leaf: Callable[[Any], bool] = is_tensor,
) -> tuple[dict[str, Call], list[Note]]:
    """The tensors under `key`, or under the one entry that can be meant, by dotted names."""
    tensors, others = _Walk(budget, (key or "").partition(".")[0], is_leaf).split(root)
    if not tensors:
        raise CheckpointError(f"{file} holds no named tensors; give the file with the state_dict")
    place = _choose(tensors, (), file) if key is None else _look_up(tensors, key, file)
    weights: dict[str, Call] = {}
    for path, call in _under(tensors, place).items():
        if any(part.startswith(_NAMELESS) for part in path):
            raise CheckpointError(
                f"{quote('.'.join(path))} in {file} has no usable name; "
                f"keys must be strings of at most {MAX_KEY_CHARACTERS} characters"
            )
        if weights.setdefault(".".join(path), call) is not call:
            raise Damaged(f"two of its tensors are called {quote('.'.join(path))}")

    reasons = {path: f"not under {'.'.join(place)}, which holds the weights" for path in tensors}
    skipped: dict[str, str] = {}
    for path, reason in (reasons | others).items():
        # Outside the weights, one note serves a whole entry.
        forks = (at + 1 for at, (a, b) in enumerate(zip(path, place, strict=False)) if a != b)
        if (fork := next(forks, None)) or path in others:
            skipped.setdefault(".".join(path[:fork]), reason)
    return weights, [Note("skipped", name, reason) for name, reason in skipped.items()]


def _under(tensors: dict[Path, Call], place: Path) -> dict[Path, Call]:
    depth = len(place)
    inside = (path for path in tensors if len(path) > depth and path[:depth] == place)
    return {path[depth:]: tensors[path] for path in inside}


def _choose(tensors: dict[Path, Call], place: Path, file: ByteSource) -> Path:
    """`tensors` are those under `place`, by their paths from there."""
    entries: dict[str, dict[Path, Call]] = {}
    for path, call in tensors.items():
        if len(path) > 1 and not path[0].endswith("_extra_state"):
            entries.setdefault(path[0], {})[path[1:]] = call
    if not entries:
        return place
    # A loss or a step counter may lie beside the weights. A dotted name is a weight itself.
    loose = [path[0] for path in tensors if len(path) == 1]
    usual = [name for name in entries if name in _USUAL_KEYS]
    if usual:
        first = entries[usual[0]]
        names = _bare_names(first)
        rivals = [  # Such as an average of the same weights.
            name
            for name, entry in entries.items()
            if entry != first and (name in usual or not names.isdisjoint(_bare_names(entry)))
        ]
        if not rivals and not any("." in name for name in loose):
            return _choose(first, (*place, usual[0]), file)
    elif len(entries) == 1 and not any(map(_is_weight_name, loose)):
        [(name, entry)] = entries.items()
        return _choose(entry, (*place, name), file)
    choices = [".".join((*place, name)) for name in entries]
    raise CheckpointError(
        f"{file} has tensors under {quote_some(choices, 20)}{' and beside them' * bool(loose)}; "
        f"choose one with --key (key= in Python), or take all with the key "
        f"{quote('.'.join(place) or WHOLE_FILE)}"
    )


def _bare_names(tensors: Iterable[Path]) -> set[str]:
    return {".".join(path).removeprefix(f"{DATA_PARALLEL}.") for path in tensors}


def _is_weight_name(name: str) -> bool:
    return not re.search("loss|step|epoch|iter|acc|best|score|metric|rng", name) or "." in name


def _look_up(tensors: Collection[Path], key: str, file: ByteSource) -> Path:
    if key in ("", WHOLE_FILE):
        return ()
    parents = dict.fromkeys(path[:-1] for path in tensors)
    places = {parent[:n]: None for parent in parents for n in range(1, len(parent) + 1)}
    by_key = {".".join(place): place for place in sorted(places, key=len)}
    if key not in by_key:
        choices = f"the keys are {quote_some(by_key, 20)}" if by_key else "it needs no key"
        raise CheckpointError(f"{file} has no weights under the key {quote(key)}; {choices}")
    return by_key[key]


class _Walk:
    def __init__(self, budget: PickleBudget, asked: str, is_leaf: Callable[[Any], bool]) -> None:
        """The entry that is `asked` for holds weights, even if it is named like trainer state."""
        self._budget, self._asked, self._is_leaf = budget, (asked,), is_leaf
        self._tensors: dict[Path, Call] = {}
        self._others: dict[Path, str] = {}
        self._ancestors: set[int] = set()

    def split(self, root: Any) -> tuple[dict[Path, Call], dict[Path, str]]:
        """Every tensor by its path, and the entries that hold none, with what to say of them."""
        self._visit(root, ())
        return self._tensors, self._others

    def _visit(self, container: Any, path: Path) -> None:
        if id(container) in self._ancestors:
            return
        _require_shallow(len(path))
        self._ancestors.add(id(container))
        found, others = len(self._tensors), {}
        # Later steps spend time and memory on each part of a path, for each of its ancestors.
        cost = (len(path) + 1) * (1 + sum(map(len, path)) // 32)
        for position, (key, value) in enumerate(self._entries(container)):
            inner = (*path, _as_name(key, position))
            self._budget.spend(1 + len(inner[-1]) // 16)
            before = len(self._tensors)
            if self._is_leaf(value):
                self._budget.spend(10 + cost)
                if self._tensors.setdefault(inner, value) is not value:
                    raise Damaged(f"two of its tensors are called {quote('.'.join(inner))}")
            elif _is_optimizer(value) or (_is_named_as_state(inner) and inner != self._asked):
                others[inner] = "trainer state, which is never read"
            else:
                if isinstance(value, dict | list | tuple | Call):
                    self._budget.spend(cost)
                    self._visit(value, inner)
                if len(self._tensors) == before and not isinstance(container, list | tuple):
                    others[inner] = "not a tensor"
        if len(self._tensors) > found:
            self._budget.spend(cost * len(others))
            self._others |= others
        self._ancestors.remove(id(container))

    def _entries(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, list | tuple):
            return enumerate(value)
        return self._state_dict(value, "", 0) if _is_module(value) else _items(value)

    def _state_dict(self, module: Call, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        """The tensors of a module that was pickled whole."""
        _require_shallow(depth)
        transient = _set_members(module.state.get("_non_persistent_buffers_set"))
        self._budget.spend(len(transient))
        left_out = set(map(safe_key, transient))
        for table in _MODULE_TABLES:
            for position, (key, member) in enumerate(_items(module.state[table])):
                name = prefix + _as_name(key, position)
                self._budget.spend(1 + depth + len(name) // 16)
                if _is_module(member):
                    yield from self._state_dict(member, f"{name}.", depth + 1)
                elif member is not None and key not in left_out:
                    yield name, member


def _is_module(value: Any) -> bool:
    state = value.state if isinstance(value, Call) else None
    return isinstance(state, dict) and all(table in state for table in _MODULE_TABLES)


def _as_name(key: Any, position: int) -> str:
    return str(key) if isinstance(key, str | int) else f"{_NAMELESS}{position}>"


def _require_shallow(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise Damaged(f"it nests deeper than the limit of {_MAX_DEPTH} levels")


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    match value:
        case dict():
            yield from value.items()
        case Call(items=dict(items)):  # OrderedDict, or any other subclass of dict.
            yield from items.items()
        case Call("collections.OrderedDict", (list(pairs),)):  # As Python 2 wrote it.
            for pair in pairs:
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise Damaged("an OrderedDict is invalid")
                yield safe_key(pair[0]), pair[1]


def _set_members(value: Any) -> list[Any]:
    match value:
        case list(members) | Call(_, (list(members),)):
            return members
    return []


def _is_optimizer(value: Any) -> bool:
    items = value.items if isinstance(value, Call) else value
    return isinstance(items, dict) and "param_groups" in items


def _is_named_as_state(path: Path) -> bool:
    return len(path) == 1 and len(path[0]) < 64 and bool(_TRAINER_STATE.fullmatch(path[0]))


_LEGACY_MAGICS = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def is_torch_file(start: bytes) -> bool:
    return start.startswith(ZIP_MAGIC) or any(magic in start[:32] for magic in _LEGACY_MAGICS)


def read_shard(file: ByteSource, start: bytes, key: str | None) -> Shard | None:
    if not is_torch_file(start):
        return None
    budget = PickleBudget(file)
    cure = "download or copy it again"
    try:
        root, locate = read_container(file, start, budget)
        calls, notes = find_weights(root, key, file, budget)
    except Damaged as fault:
        raise CheckpointError(f"{file} is damaged: {fault}; {cure}") from None
    tensors, unreadable = {}, {}
    for name, call in calls.items():
        try:
            tensors[name] = view_of(call, locate)
        except Unsupported as problem:
            unreadable[name] = str(problem)
        except Damaged as fault:
            raise CheckpointError(f"{quote(name)} in {file} is damaged: {fault}; {cure}") from None
    return Shard(file, tensors, notes=notes, unreadable=unreadable)
