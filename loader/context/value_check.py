"""Tells the value checks where in the model each tensor of a checkpoint goes."""

from torch import nn

from shardload.loader.context.provenance import Provenance
from shardload.loader.core.names import WRAPPERS
from shardload.loader.damage import Uses, ValueCheck
from shardload.loader.damage.roles import holders_by_name
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.names import match_names


def value_check(model: nn.Module, entries: StateEntries, origin: Provenance) -> ValueCheck:
    def uses() -> Uses:
        checkpoint = with_defaults(model).adapt_checkpoint(origin.prepared)
        holders = holders_by_name(model, WRAPPERS)
        return {
            name: (checkpoint[name], holders[entry.name])
            for entry, names in match_names(model, entries, checkpoint).received.items()
            for name in names.values()
        }

    return ValueCheck(uses, origin.allow_values)
