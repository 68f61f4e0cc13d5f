"""What the engine's findings mean for a model."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.files import ByteSource
from shardload.loader.core.patterns import matches
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.damage.roles import Holders
from shardload.loader.damage.zeros import Layout, damaged_runs
from shardload.loader.engine.findings import Extreme, Findings

ABSURD = 1e9
"""Trained weights stay below a few thousand. One flipped bit gives an ordinary one 1e30 or more."""

Uses = Mapping[str, tuple[LazyTensor, Holders]]
"""For each name in a checkpoint, its tensor and what the model holds that in."""


@dataclass
class ValueCheck:
    """Refuses damage in essential tensors. Elsewhere it warns: released models have junk there."""

    uses: Callable[[], Uses]
    """Asked only if something was found."""
    allowed: Collection[str]
    warnings: dict[str, str] = field(default_factory=dict)

    def __call__(self, findings: Findings) -> None:
        uses = functools.cache(self.uses)
        problems = []
        for names, predicate in (*_bad_values(findings), *_bad_zeros(findings, uses)):
            held = {name: uses()[name][1] if name in uses() else {} for name in names}
            named = [n for n in names if not any(matches(h, self.allowed) for h in (n, *held[n]))]
            if essential := [name for name in named if any(held[name].values())]:
                problems.append(f"{quote(essential[0])} {predicate}")
            elif named:
                self.warnings.setdefault(named[0], f"it {predicate}")
        refuse_damage(problems)


def refuse_damage(problems: Iterable[str]) -> None:
    refuse_if(
        sorted(problems),
        "the weights are damaged; download or save them again. If such values are meant, "
        "name the tensors in allow_values (--allow-values)",
    )


def _bad_values(findings: Findings) -> Iterable[tuple[list[str], str]]:
    by_place: dict[tuple[str, ByteSource | None], list[Extreme]] = defaultdict(list)
    for extreme in findings.extremes:
        # A result that is merely too large for its dtype has a better message of its own.
        is_absurd = extreme.largest > ABSURD and (extreme.file or not extreme.overflowed)
        if extreme.has_nan or extreme.has_infinity or is_absurd:
            by_place[extreme.name, extreme.file].append(extreme)
    stored = {name for name, file in by_place if file is not None}
    for (name, file), extremes in by_place.items():
        if any(extreme.has_nan for extreme in extremes):
            value = "NaN"
        elif any(extreme.has_infinity for extreme in extremes):
            value = "infinity"
        else:
            value = f"a value of magnitude {max(extreme.largest for extreme in extremes):.3g}"
        if file is not None:
            yield [name], f"gets {value} from {file}"
        elif name not in stored:  # Otherwise this only follows from that.
            yield [name], f"gets {value} from the arithmetic of its scales or adapters"


def _bad_zeros(findings: Findings, uses: Callable[[], Uses]) -> Iterable[tuple[list[str], str]]:
    @functools.cache
    def layouts() -> Mapping[ByteSource, Layout]:
        by_file: dict[ByteSource, list[tuple[str, Stored]]] = defaultdict(list)
        for name, (value, _) in uses().items():
            for part in value.stored_parts():
                if part.numel() and part.element.bits % 8 == 0:
                    by_file[part.file].append((name, part))
        return by_file

    def layout_of(file: ByteSource) -> Layout:
        return layouts()[file]

    for file, suspects in findings.zeros.items():
        for run, names in damaged_runs(file, suspects, functools.partial(layout_of, file)):
            place = f"the {len(run):,} zero bytes of {file} from offset {run.start:,} on"
            yield names, f"lies in {place}, as after a copy that did not finish"
