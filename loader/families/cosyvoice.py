"""CosyVoice2's folder, whose llm.pt has its config in a subfolder, beside another model."""

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.families.registry import COSYVOICE_TEXT_MODEL, COSYVOICE_TYPE
from shardload.loader.formats.family import optional_subfolder
from shardload.loader.sources.folder import read_optional_json


def with_speech_config(checkpoint: Checkpoint) -> Checkpoint:
    """A speech LLM gets the config of its Qwen2 decoder. One that was converted has it already."""
    config = checkpoint.config or {}
    if config.get("model_type") == COSYVOICE_TYPE:
        return checkpoint
    if text_model := optional_subfolder(checkpoint.folder, COSYVOICE_TEXT_MODEL):
        config = read_optional_json(text_model, "config.json") or config
    return checkpoint.with_config({**config, "model_type": COSYVOICE_TYPE})
