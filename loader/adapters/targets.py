"""Which tensors of the base an adapter is for: by PEFT's rules, and by their names in memory."""

import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from shardload.loader.adapters.edits import ExpertSlice
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.names import OUTER_WRAPPERS, is_table

MAX_PATTERN_CHARACTERS = 10_000
MAX_PATTERN_SECONDS = 1.0
MAX_EXPRESSIONS = 2_000

_Value = TypeVar("_Value")
_NAME = re.compile(r"(\^|\.\*|)((?:[\w.]|\\\.)+)\$?")


class Expression:
    """`pattern`, in the place of `{}` in `frame`. It must match from the start of a name."""

    def __init__(self, pattern: str, frame: str, origin: str) -> None:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it can stop a runaway match.

        self._pattern, self._origin = pattern, origin
        # Compiling unrolls counted repeats, which no time limit covers.
        repeats = math.prod(max(int(n[:9]), 1) for n in re.findall(r"\{\s*(\d+)", pattern))
        if len(pattern) * repeats > MAX_PATTERN_CHARACTERS:
            self._refuse_as_slow()
        try:
            self._compiled = regex.compile(frame.format(pattern))
        except (regex.error, RecursionError, ValueError):
            raise CheckpointError(
                f"the pattern {quote(pattern)} in {origin} is not a valid regular expression"
            ) from None

    def matches(self, name: str) -> bool:
        return self.group(name, 0) is not None

    def group(self, name: str, group: int | str) -> str | None:
        """What that group has matched. None if the expression does not match."""
        try:
            found = self._compiled.match(name, timeout=MAX_PATTERN_SECONDS)
        except TimeoutError:
            self._refuse_as_slow()
        return found[group] if found else None

    def _refuse_as_slow(self) -> NoReturn:
        raise CheckpointError(
            f"the pattern {quote(self._pattern)} in {self._origin} takes too long to match; "
            "simplify it"
        ) from None


def tails(path: str) -> Iterator[str]:
    """The path, and what follows each of its dots."""
    while path:
        yield path
        path = path.partition(".")[2]


class Overrides(Generic[_Value]):
    """PEFT's `rank_pattern` or `alpha_pattern`: the first pattern wins that matches a tail.

    Some adapters list every module by name. Those are looked up rather than tried one by one.
    """

    def __init__(self, values: Mapping[str, _Value], origin: str) -> None:
        self._entries = list(values.items())
        self._used: set[int] = set()
        # By length, by the positions of dots that match any character, and by text with its start.
        self._names: dict[int, dict[tuple[int, ...], dict[str, list[int]]]] = {}
        expressions = []
        for index, pattern in enumerate(values):
            if not (name := _NAME.fullmatch(pattern)):
                expressions.append((index, pattern))
                continue
            characters = re.findall(r"\\?.", name[2])
            wild = tuple(at for at, character in enumerate(characters) if character == ".")
            texts = self._names.setdefault(len(characters), {}).setdefault(wild, {})
            texts.setdefault(name[1] + name[2].replace("\\", ""), []).append(index)
        if len(expressions) > MAX_EXPRESSIONS:
            raise CheckpointError(
                f"{origin} has {len(expressions):,} patterns that are not plain names; "
                f"the limit is {MAX_EXPRESSIONS:,}"
            )
        self._expressions = {i: Expression(p, r"(.*\.)?({})$", origin) for i, p in expressions}

    def get(self, path: str, default: _Value) -> _Value:
        found = [index for index, each in self._expressions.items() if each.matches(path)]
        for length in self._names.keys() & range(1, len(path) + 1):
            before = path[:-length]
            starts = (".*", "", "^") if not before else (".*", "") if before[-1] == "." else (".*",)
            for wild, texts in self._names[length].items():
                characters = list(path[-length:])
                for at in wild:
                    characters[at] = "."
                text = "".join(characters)
                found += [index for start in starts for index in texts.get(start + text, ())]
        self._used.update(found)
        return self._entries[min(found)][1] if found else default

    def unused(self) -> list[str]:
        """The patterns that have matched no path so far."""
        return [pattern for i, (pattern, _) in enumerate(self._entries) if i not in self._used]


LANGUAGE_MODEL = "language_model"
"""A part of an image-text model. The class that takes only text has its modules one level up."""
# Parts that wrappers, task heads and releases of transformers add to or take from a name.
_FILLERS = OUTER_WRAPPERS | {"model", "base_model", "transformer", "text_model", LANGUAGE_MODEL}
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MIXTRAL_EXPERT = re.compile(r"(\bexperts\.\d+\.)(w[123])\b")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj)\.weight")


class BaseNames:
    def __init__(self, base: Checkpoint) -> None:
        self._base = base
        # Some models name their trunk after their type, as in bert.encoder and gpt_neox.layers.
        self._fillers = _FILLERS | {str((base.config or {}).get("model_type"))}

    def find(self, name: str) -> str | None:
        """The base's name for that tensor, if it has exactly one."""
        return name if name in self._base else self._by_essence.get(self.essence(name))

    def place(self, name: str) -> tuple[str, ExpertSlice | None]:
        """Like `find`, but an expert may be part of a stack. An unknown name stays as it is."""
        if found := self.find(name):
            return found, None
        if expert := _ONE_EXPERT.fullmatch(self.essence(name)):
            experts, index, projection = expert[1], int(expert[2]), expert[3]
            stack, down = (self.find(f"{experts}.{each}") for each in ("gate_up_proj", "down_proj"))
            if stack and down and self._base[stack].shape[2:] != self._base[down].shape[1:2]:
                return name, None  # Its rows are the inputs, so they are no expert's outputs.
            if own := self.find(f"{experts}.{projection}"):
                return own, ExpertSlice(index)
            if stack and projection != "down_proj" and len(self._base[stack].shape) == 3:
                width = self._base[stack].shape[1] // 2
                first = 0 if projection == "gate_proj" else width
                return stack, ExpertSlice(index, range(first, first + width))
        return name, None

    def essence(self, name: str) -> str:
        """What all spellings of a name share."""
        return as_in_memory(".".join(p for p in name.split(".") if p not in self._fillers))

    @functools.cached_property
    def _by_essence(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for name in self._base:
            essence = self.essence(name)
            found[essence] = None if essence in found else name
        return found


def stacks_of(name: str) -> list[str]:
    """The names that a stack of experts may have, if `name` is the weight of one of them."""
    if "experts." not in name or not (expert := _ONE_EXPERT.fullmatch(as_in_memory(name))):
        return []
    fused = [] if expert[3] == "down_proj" else [f"{expert[1]}.gate_up_proj"]
    return [f"{expert[1]}.{expert[3]}", *fused]


def as_in_memory(name: str) -> str:
    """transformers 5 renames some modules as it loads them."""
    name = name.replace("block_sparse_moe.", "mlp.").replace("embed_out.", "lm_head.")
    return _MIXTRAL_EXPERT.sub(lambda found: found[1] + _MIXTRAL_PROJECTIONS[found[2]], name)


_ALL_LINEAR = "all-linear"


class Selector:
    """A setting that lists the ends of modules' names, or is one expression for whole names."""

    def __init__(self, settings: Settings, key: str, origin: str) -> None:
        value = settings.get(key)
        self.is_all_linear = isinstance(value, str) and value.lower() == _ALL_LINEAR
        self.expression = None
        if value and isinstance(value, str) and not self.is_all_linear:
            self.expression = Expression(value, r"(?:{})\Z", origin)
        self.entries = dict.fromkeys(filter(None, listed_names(settings, key)))
        self._last_parts = {entry.rpartition(".")[2] for entry in self.entries}

    def may_name(self, module: str) -> bool:
        """A quick test, for a base with a tensor for each of many thousand experts."""
        is_list = not (self.expression or self.is_all_linear)
        return not is_list or module.rpartition(".")[2] in self._last_parts

    def matching(self, module: str) -> list[str]:
        """The entries that select `module`."""
        if self.is_all_linear:
            return [] if is_table(f"{module}.weight") else list(self.entries)
        if self.expression:
            return list(self.entries) if self.expression.matches(module) else []
        return [tail for tail in tails(module) if tail in self.entries]


@dataclass(frozen=True)
class Targets:
    modules: Selector
    excluded: Selector
    layers: Collection[int]
    """Empty for all."""
    layer_patterns: Sequence[Expression]
    """Those that find the layer's number in a name."""

    @classmethod
    def parse(cls, settings: Settings, origin: str) -> "Targets | None":
        """None if the config names no target, and so leaves it to the adapter's keys."""
        if not settings.get("target_modules") and not settings.get("target_parameters"):
            return None
        layers = settings.get("layers_to_transform", [])
        layers = whole_numbers(layers if isinstance(layers, list) else [layers])
        if layers is None:
            settings.reject("layers_to_transform", "it must be a layer's number, or a list of them")
            layers = []
        stacks = listed_names(settings, "layers_pattern") if settings.get("layers_pattern") else []
        frame = r"(?:^|.*?\.){}\.(?P<layer>\d+)\."
        patterns = [Expression(stack, frame, origin) for stack in stacks]
        return cls(
            Selector(settings, "target_modules", origin),
            Selector(settings, "exclude_modules", origin),
            frozenset(layers),
            patterns or [Expression("[^.]*", r".*?\.{}\.(?P<layer>\d+)\.", origin)],
        )

    def may_name(self, module: str) -> bool:
        return self.modules.may_name(module) or self.excluded.may_name(module)

    def selects(self, *spellings: str) -> bool:
        """Whether the module that has these names gets a LoRA."""
        return any(map(self._includes, spellings)) and not any(
            map(self.excluded.matching, spellings)
        )

    def _includes(self, module: str) -> bool:
        if not self.modules.matching(module):
            return False
        # PEFT looks at the layers neither for an expression nor for a module's full name.
        by_tail = not (self.modules.expression or self.modules.is_all_linear)
        if not self.layers or not by_tail or module in self.modules.entries:
            return True
        found = next(
            filter(None, (each.group(module, "layer") for each in self.layer_patterns)), ""
        )
        return bool(found) and int(found[:9]) in self.layers


def listed_names(settings: Settings, key: str) -> list[str]:
    value = settings.get(key, [])
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    settings.reject(key, "it must be a list of names")
    return []


def whole_numbers(value: object) -> list[int] | None:
    """None unless it is a list of them. Some JSON writers give 3.0 for 3."""
    if isinstance(value, list) and all(
        type(each) is int or (type(each) is float and each.is_integer()) for each in value
    ):
        return list(map(int, value))
    return None
