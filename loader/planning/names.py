"""Matching the names in a checkpoint to those of a model."""

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from shardload.loader.core.errors import NameFinder, quote, quote_some
from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.report import Note
from shardload.loader.planning.entries import ShardId, StateEntries, StateEntry
from shardload.loader.planning.model import with_defaults

# Older releases of transformers saved these; models now compute them from the config.
_SAVED_BUFFER = re.compile(
    r"(^|\.)(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"
    r"|position_ids|attn\.masked_bias|h\.\d+\.attn\.bias)$"
)
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})\.")
_MAX_PREFIX_PARTS = 8


@dataclass
class Matching:
    received: dict[StateEntry, dict[ShardId, str]] = field(default_factory=dict)
    """For each entry, the checkpoint's name for the whole (shard id None) or for each part."""
    unexpected: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def match_names(model: nn.Module, entries: StateEntries, names: Collection[str]) -> Matching:
    routes = entries.routes()
    matching = Matching()
    cleaned = {name: _WRAPPER.sub("", name) if "_" in name else name for name in names}
    removed, added = _choose_prefix(model, cleaned.values(), routes, matching.problems)
    finder = None
    for name, clean in cleaned.items():
        known = added + clean.removeprefix(removed)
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
        elif known in entries.transient or _SAVED_BUFFER.search(known):
            matching.notes.append(Note("skipped", name, "a buffer that the model computes"))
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


def _choose_prefix(
    model: nn.Module, names: Collection[str], known: Collection[str], problems: list[str]
) -> tuple[str, str]:
    """What to take from the front of every name, and what to put there, if none fits as it is."""
    if not names or any(name in known for name in names):
        return "", ""
    # What the first and the last name share, all share.
    pairs = zip(min(names).split(".")[:-1], max(names).split(".")[:-1], strict=False)
    shared = [a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)][:_MAX_PREFIX_PARTS]
    removals = ["".join(f"{part}." for part in shared[:n]) for n in range(len(shared) + 1)]
    # Checkpoints of a model without its head lack the name that the model has inside the head's.
    inner = with_defaults(model).base_model_prefix
    for added in ("", f"{inner}.") if inner else ("",):
        scores = {
            removed: sum(added + name.removeprefix(removed) in known for name in names)
            for removed in removals
        }
        best = [removed for removed, score in scores.items() if score == max(scores.values()) > 0]
        if len(best) == 1:
            return best[0], added
        if best:
            problems.append(f"the names fit without any of {quote_some(best)}; give one as prefix")
            break
    return "", ""
