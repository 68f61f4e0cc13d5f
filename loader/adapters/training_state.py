"""The whole state of a PEFT model, as a trainer saves it: the base with the LoRA still in it."""

import dataclasses

from shardload.loader.adapters.dialects import open_adapter
from shardload.loader.adapters.lora import ADAPTER_NAME, in_the_base
from shardload.loader.adapters.prepare import adapted, in_floats
from shardload.loader.adapters.source import HELD_LORA, Adapter, shell_word
from shardload.loader.core.checkpoint import Checkpoint, derived, rename
from shardload.loader.core.errors import CheckpointError, quote_some
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import LORA_CONFIGS
from shardload.loader.storage.tensors import is_in_memory


def with_lora_merged(state: Checkpoint) -> Checkpoint:
    lora = {name: value for name, value in state.items() if ADAPTER_NAME.search(name)}
    adapter = open_adapter(Adapter(derived(state, lora)), {})
    if adapter.config is None:
        cause = f"{state.source} has a LoRA in it, whose alpha is not in its weights"
        if is_in_memory(state):
            raise CheckpointError(f"{cause}; give the state of PEFT's merge_and_unload()")
        raise CheckpointError(
            f"{cause}. Put one of {quote_some(LORA_CONFIGS)} beside them, or run "
            f"`shardload merge BASE --adapter {shell_word(state.source)} --lora-alpha ALPHA` "
            "(Adapter(..., alpha=) in Python)"
        )
    base = rename(state, lambda name: None if name in lora else in_the_base(name))
    merged = adapted(in_floats(derived(state, base.tensors)), [adapter])
    merged = derived(merged, merged.tensors, [Note("renamed", "*", HELD_LORA)])
    return dataclasses.replace(merged, adapter_files=())
