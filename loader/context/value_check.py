"""Tells the value checks where in the model each tensor of a checkpoint goes."""

from torch import nn

from shardload.loader.context.provenance import Provenance
from shardload.loader.damage import Uses, ValueCheck
from shardload.loader.damage.roles import is_essential
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.names import match_names


def value_check(model: nn.Module, entries: StateEntries, origin: Provenance) -> ValueCheck:
    def uses() -> Uses:
        checkpoint = with_defaults(model).adapt_checkpoint(origin.prepared)
        # From the entries, since a foreign loader may have changed the model by now.
        holders = {
            entry: {e.name: is_essential(e.module, e.attribute, e.tensor) for e in tied}
            for tied in entries.ties()
            for entry in tied
        }
        return {
            name: (checkpoint[name], holders[entry])
            for entry, names in match_names(model, entries, checkpoint).received.items()
            for name in names.values()
        }

    return ValueCheck(uses, origin.allow_values)
