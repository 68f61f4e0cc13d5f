"""The families, and the marks that tell their checkpoints. A new one is a module and an entry.

Every checkpoint passes through this file, so the families' code stays out of it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Folder
from shardload.loader.core.interpreter import deferred
from shardload.loader.formats.components import Pipeline, files_in
from shardload.loader.storage.sources import read_optional_json


@dataclass(frozen=True)
class BarePipeline:
    """A pipeline that may come without its model_index.json."""

    claims: Callable[[Folder], bool]
    index: JsonObject
    """What that file would say."""
    infer_config: Callable[[str, Mapping[str, JsonObject | None]], JsonObject | None]
    """For a component that has neither weights nor a config, from the configs of the others."""


@dataclass(frozen=True)
class Family:
    """One project that stores its models in its own way.

    The functions of its entry are `deferred`, so only those that a checkpoint needs are imported.
    """

    claims: Callable[[Checkpoint], bool]
    """Every checkpoint is asked, so this looks up a few names and imports nothing."""
    on_open: Callable[[Checkpoint], Checkpoint] | None = None
    """Turns the files of one model into the checkpoint that the user gets."""
    to_usual_form: Callable[[Checkpoint], Checkpoint] | None = None
    """For a load or `convert`: the same model with transformers' names and config."""
    own_name: str = ""
    """Part of a name in the project's own modules, which take the files as they are."""
    complete_config: Callable[[Checkpoint], Checkpoint] | None = None
    """For a component of a pipeline whose config names no class."""
    translate_adapter: Callable[[Checkpoint, Any], Any] | None = None
    """The dialect of adapters for its models, as `Dialect.translate` in adapters/dialects.py."""
    check_writable: Callable[[Checkpoint], None] | None = None
    """Raises if a folder written from this model would be wrong."""
    weight_files: tuple[str, ...] = ()
    """What it calls a model's own file, in a folder that has others."""
    subfolders: tuple[str, ...] = ()
    """Those with a config or a tokenizer that must be written along with the model."""
    stored_head_unties: bool = False
    """Whether a head of its own unties it from the embedding, with the config left as it is."""
    bare_pipeline: BarePipeline | None = None


def all_families() -> Sequence[Family]:
    families: Sequence[Family] = FAMILIES
    return families


def families_of(checkpoint: Checkpoint) -> list[Family]:
    return [family for family in all_families() if family.claims(checkpoint)]


def bare_pipelines() -> list[BarePipeline]:
    return [family.bare_pipeline for family in all_families() if family.bare_pipeline]


def opened_by_families(checkpoint: Checkpoint) -> Checkpoint:
    """Each family sees what those before it have made."""
    for family in all_families():
        if family.on_open and family.claims(checkpoint):
            checkpoint = family.on_open(checkpoint)
    return checkpoint


def in_usual_form(checkpoint: Checkpoint, model_names: Collection[str] = ()) -> Checkpoint:
    """For the model that has `model_names`, or for one that is yet to be built."""
    for family in families_of(checkpoint):
        if family.to_usual_form and not any(family.own_name in name for name in model_names):
            checkpoint = family.to_usual_form(checkpoint)
    return checkpoint


def optional_subfolder(folder: Folder, name: str) -> Folder | None:
    """None if it is missing or empty."""
    subfolder = folder.subfolder(name)
    try:
        return subfolder if subfolder.names() else None
    except CheckpointError:
        return None


def with_speech_config(checkpoint: Checkpoint) -> Checkpoint:
    """A speech LLM gets the config of its Qwen2 decoder. One that was converted has it already."""
    config = checkpoint.config or {}
    if config.get("model_type") == COSYVOICE_TYPE:
        return checkpoint
    if text_model := optional_subfolder(checkpoint.folder, COSYVOICE_TEXT_MODEL):
        config = read_optional_json(text_model, "config.json") or config
    return checkpoint.with_config({**config, "model_type": COSYVOICE_TYPE})


COSYVOICE_TYPE = "cosyvoice2"
COSYVOICE_TEXT_MODEL = "CosyVoice-BlankEN"
"""The subfolder with the config and the tokenizer. Its weights are not the speech model's."""
_COSYVOICE_MARKS = ("speech_embedding.weight", "llm.model.model.embed_tokens.weight")

_FISH_OMNI_MARK = "audio_decoder.codebook_embeddings.weight"

MISTRAL_PARAMS = "params.json"
"""The config of Meta's and Mistral's own files."""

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


def _is_mistrals(checkpoint: Checkpoint) -> bool:
    has_mark = "layers.0.attention_norm.weight" in checkpoint
    return has_mark and MISTRAL_PARAMS in checkpoint.folder.names()


_LIVE_FACTOR = re.compile(r"(.*)\.lora_(A\.[^.]+\.weight|embedding_A\.[^.]+)")


def holds_lora(tensors: Mapping[str, object]) -> bool:
    """Whether it is the whole state of a PEFT model. PEFT's own files drop the adapter's name."""
    if "base_model.model." not in next(iter(tensors), ""):
        return False
    modules = [found[1] for found in map(_LIVE_FACTOR.fullmatch, tensors) if found]
    frozen = {name.partition(".base_layer.")[0] for name in tensors if ".lora_" not in name}
    return bool(modules) and all(each.partition(".base_layer")[0] in frozen for each in modules)


def _model_type(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config or {}).get("model_type"))


PERHAPS_PARTS = (
    "these files do not say how many ranks saved them, so this one may be missing, and the tensors "
    "may be only parts; a load compares their shapes with the model's"
)
"""The reason of a note. Notes outlast every edit, so whatever is made of such tensors has it."""


def _refuse_parts(checkpoint: Checkpoint) -> None:
    missing = next(note.name for note in checkpoint.notes if note.reason == PERHAPS_PARTS)
    raise CheckpointError(
        f"{checkpoint.source} is not written, since nothing shows that its tensors are whole: "
        f"{missing} may be missing. Run `shardload convert` with the model's config as --config. "
        "If that does not help and all ranks' files are there, join them with torch's "
        "consolidate_safetensors_files"
    )


FAMILIES = [
    Family(
        claims=lambda checkpoint: any(note.reason == PERHAPS_PARTS for note in checkpoint.notes),
        check_writable=_refuse_parts,
    ),
    Family(
        claims=lambda checkpoint: MFLUX_LEVEL in checkpoint.metadata,
        on_open=deferred("shardload.loader.formats.flux:from_mflux"),
    ),
    Family(
        claims=_is_flux,
        complete_config=deferred("shardload.loader.formats.flux:with_inferred_config"),
        translate_adapter=deferred("shardload.loader.adapters.flux_lora:translate"),
        check_writable=deferred("shardload.loader.formats.flux:require_decided"),
        bare_pipeline=BarePipeline(
            claims=_is_bare_flux,
            index=FLUX_INDEX,
            infer_config=deferred("shardload.loader.formats.flux:weightless_config"),
        ),
    ),
    Family(
        claims=_is_cosyvoice,
        on_open=with_speech_config,
        weight_files=("llm.pt",),
        subfolders=(COSYVOICE_TEXT_MODEL,),
    ),
    Family(
        claims=lambda found: _FISH_OMNI_MARK in found or _model_type(found) == "fish_qwen3_omni",
        translate_adapter=deferred("shardload.loader.adapters.lora:translate_fish_speech"),
    ),
    Family(
        claims=_is_mistrals,
        to_usual_form=deferred("shardload.loader.formats.mistral:as_transformers"),
        own_name=".attention.wo.",
    ),
    Family(
        claims=holds_lora,
        to_usual_form=deferred("shardload.loader.adapters.training_state:with_lora_merged"),
        own_name=".lora_",
    ),
    # T5's `tie_word_embeddings` also says whether to scale the decoder's output.
    Family(claims=lambda checkpoint: "t5" in _model_type(checkpoint), stored_head_unties=True),
]
