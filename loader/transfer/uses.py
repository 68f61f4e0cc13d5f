"""Tells the value checks where in the model each tensor of a checkpoint goes."""

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.damage import Uses
from shardload.loader.damage.roles import is_essential
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.names import match_names


def uses_in_plan(model: nn.Module, entries: StateEntries, checkpoint: Checkpoint) -> Uses:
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
