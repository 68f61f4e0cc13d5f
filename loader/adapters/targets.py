"""Which modules a PEFT config adapts, by PEFT's own rules."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shardload.loader.adapters.expressions import Expression, tails
from shardload.loader.core.names import is_table
from shardload.loader.core.settings import Settings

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
