"""The families, and the marks that tell their checkpoints. A new one is a module and an entry.

Every checkpoint passes through this file, so the families' code stays out of it.
"""

from collections.abc import Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.deferred import deferred
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.formats.family import BarePipeline, Family
from shardload.loader.formats.pipeline import Pipeline, files_in

COSYVOICE_TYPE = "cosyvoice2"
COSYVOICE_TEXT_MODEL = "CosyVoice-BlankEN"
"""The subfolder with the config and the tokenizer. Its weights are not the speech model's."""
_COSYVOICE_MARKS = ("speech_embedding.weight", "llm.model.model.embed_tokens.weight")

_FISH_OMNI_MARK = "audio_decoder.codebook_embeddings.weight"

MFLUX_LEVEL = "quantization_level"
"""The key in the metadata of an export."""

FLUX_UNDECIDED = "_undecided"
"""The key under which an inferred config lists the settings that the shapes do not show."""
FLUX_INDEX: JsonObject = {
    "_class_name": "FluxPipeline",
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "T5EncoderModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "tokenizer_2": ["transformers", "T5TokenizerFast"],
    "transformer": ["diffusers", "FluxTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}
_FLUX_MARKS = {
    "time_text_embed.text_embedder.linear_1.weight": "transformer",
    "text_model.embeddings.token_embedding.weight": "text_encoder",
    "embeddings.token_embedding.weight": "text_encoder",
    "encoder.block.0.layer.1.DenseReluDense.wi_0.weight": "text_encoder_2",
    "decoder.up_blocks.0.resnets.0.conv1.weight": "vae",
}


def flux_component(tensors: Mapping[str, object]) -> str | None:
    """Which component of a FLUX.1 pipeline has these names, if any."""
    return next((component for name, component in _FLUX_MARKS.items() if name in tensors), None)


def _is_flux(checkpoint: Checkpoint) -> bool:
    return (
        isinstance(checkpoint, Pipeline)
        or flux_component(checkpoint) is not None
        or FLUX_UNDECIDED in (checkpoint.config or {})
    )


def _is_bare_flux(folder: Folder) -> bool:
    """mflux's exports have no model_index.json, and its downloads may have no JSON at all."""
    if "config.json" in folder.names():
        return False
    return any(name.endswith(".safetensors") for name in files_in(folder.subfolder("transformer")))


def _is_cosyvoice(checkpoint: Checkpoint) -> bool:
    has_marks = all(name in checkpoint for name in _COSYVOICE_MARKS)
    return has_marks or _model_type(checkpoint) == COSYVOICE_TYPE


def _model_type(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config or {}).get("model_type"))


FAMILIES = [
    Family(
        claims=lambda checkpoint: MFLUX_LEVEL in checkpoint.metadata,
        on_open=deferred("shardload.loader.families.flux.mflux:from_mflux"),
    ),
    Family(
        claims=_is_flux,
        complete_config=deferred("shardload.loader.families.flux.configs:with_inferred_config"),
        translate_adapter=deferred("shardload.loader.families.flux.loras:translate"),
        check_writable=deferred("shardload.loader.families.flux.configs:require_decided"),
        bare_pipeline=BarePipeline(
            claims=_is_bare_flux,
            index=FLUX_INDEX,
            infer_config=deferred("shardload.loader.families.flux.configs:weightless_config"),
        ),
    ),
    Family(
        claims=_is_cosyvoice,
        on_open=deferred("shardload.loader.families.cosyvoice:with_speech_config"),
        weight_files=("llm.pt",),
        subfolders=(COSYVOICE_TEXT_MODEL,),
    ),
    Family(
        claims=lambda found: _FISH_OMNI_MARK in found or _model_type(found) == "fish_qwen3_omni",
        translate_adapter=deferred("shardload.loader.families.fish_speech:translate"),
    ),
    # T5's `tie_word_embeddings` also says whether to scale the decoder's output.
    Family(claims=lambda checkpoint: "t5" in _model_type(checkpoint), stored_head_unties=True),
]
