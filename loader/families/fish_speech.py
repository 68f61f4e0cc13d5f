"""fish-speech's `fish_qwen3_omni`, whose LoRAs have the names that its loader gives the weights."""

import dataclasses

from shardload.loader.adapters import lora
from shardload.loader.adapters.edits import Translation
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint

_TEXT, _AUDIO = "text_model.model.", "audio_decoder."


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation | None:
    """None for an adapter that has the names of the base's files."""
    if any(_TEXT in key or _AUDIO in key for key in adapter.tensors):
        return None
    result = lora.translate(base.rename(_name_in_memory), adapter)
    stored = {_name_in_memory(name): name for name in base}
    result.edits = [
        dataclasses.replace(edit, target=stored.get(edit.target, edit.target))
        for edit in result.edits
    ]
    return result


def _name_in_memory(name: str) -> str:
    if not name.startswith(_AUDIO):
        return name.removeprefix(_TEXT)
    inner = name.removeprefix(_AUDIO)
    return inner if inner.startswith("codebook_embeddings.") else f"fast_{inner}"
