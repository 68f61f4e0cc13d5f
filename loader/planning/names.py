"""Matching the names in a checkpoint to those of a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import nn

from shardload.loader.core.errors import NameFinder, quote
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.planning.entries import ShardId, StateEntries, StateEntry
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.prefixes import respelled
from shardload.loader.quantized import is_blank_bias


@dataclass
class Matching:
    received: dict[StateEntry, dict[ShardId, str]] = field(default_factory=dict)
    """For each entry, the checkpoint's name for the whole (shard id None) or for each part."""
    unexpected: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def match_names(
    model: nn.Module, entries: StateEntries, names: Mapping[str, LazyTensor]
) -> Matching:
    routes = entries.routes()
    matching = Matching()
    trunk, finder = with_defaults(model).base_model_prefix, None
    for name, known in respelled(names, routes, trunk, matching.problems).items():
        if known in routes:
            entry, shard_id = routes[known]
            parts = matching.received.setdefault(entry, {})
            if shard_id in parts:
                matching.problems.append(
                    f"{quote(name)} and {quote(parts[shard_id])} are both {quote(known)}; drop one"
                )
            parts[shard_id] = name
            if known != name:
                matching.notes.append(Note("renamed", name, f"the model calls it {known}"))
        elif entries.computes(known):
            matching.notes.append(Note("skipped", name, "a buffer that the model computes"))
        elif is_blank_bias(names, name):
            matching.notes.append(Note("skipped", name, "zeros, for a layer that has no bias"))
        else:
            finder = finder or NameFinder(routes)
            nearest = finder.nearest(known)
            hint = f"; the nearest name there is {quote(nearest)}" if nearest else ""
            matching.unexpected.append(name)
            matching.problems.append(f"{quote(name)} has no place in the model{hint}")
    return matching


def absent_names(entry: StateEntry, received: Collection[ShardId]) -> list[str]:
    """The tensors that `entry` still needs, given the shard ids that it has."""
    if None in received:
        return []
    if not entry.parts:
        return [entry.name]
    return [name for name, shard_id in entry.parts.items() if shard_id not in received]
