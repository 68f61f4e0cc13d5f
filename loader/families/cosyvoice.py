"""CosyVoice2's folder, whose llm.pt has its config in a subfolder, beside another model."""

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Folder
from shardload.loader.sources.folder import read_optional_json

MODEL_TYPE = "cosyvoice2"
TEXT_MODEL_FOLDER = "CosyVoice-BlankEN"

_SIGNATURE = ("speech_embedding.weight", "llm.model.model.embed_tokens.weight")


def with_speech_config(checkpoint: Checkpoint) -> Checkpoint:
    """A speech LLM gets the config of its Qwen2 decoder. Others stay as they are."""
    config = checkpoint.config or {}
    if not all(name in checkpoint for name in _SIGNATURE) or config.get("model_type") == MODEL_TYPE:
        return checkpoint
    if text_model := text_model_folder(checkpoint.folder):
        config = read_optional_json(text_model, "config.json") or config
    return checkpoint.with_config({**config, "model_type": MODEL_TYPE})


def text_model_folder(folder: Folder) -> Folder | None:
    """It has the config and the tokenizer. Its weights are not those of the speech model."""
    subfolder = folder.subfolder(TEXT_MODEL_FOLDER)
    try:
        return subfolder if subfolder.names() else None
    except CheckpointError:
        return None
