"""A `FluxPipeline`. Its models load as one module, with one plan, and are put together after."""

import functools
from typing import Any

import torch
import transformers
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.formats.companions import load_tokenizer
from shardload.loader.formats.components import Pipeline, files_in
from shardload.loader.formats.families import FLUX_INDEX
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models import BuildOptions, build_model
from shardload.parallel.models.build_errors import blaming_config
from shardload.parallel.models.flux import diffusers_class, diffusers_config
from shardload.parallel.models.split_methods import is_split, refuse_whole_model_methods

_TOKENIZERS = {"tokenizer": "CLIPTokenizer", "tokenizer_2": "T5TokenizerFast"}
# Given a folder without one of these, transformers makes up a tokenizer of a few special tokens.
_VOCABULARIES = {"tokenizer.json", "vocab.json", "spiece.model"}
_CLIP_PREFIX = "text_model."


def build(checkpoint: Checkpoint, options: BuildOptions) -> "FluxComponents":
    if not isinstance(checkpoint, Pipeline):
        raise CheckpointError(
            f"{checkpoint.source} has the config of a FluxPipeline, but not its components; "
            "give the folder that holds model_index.json"
        )
    return FluxComponents(checkpoint, options)


class FluxComponents(nn.Module):
    """The models of a pipeline, as children with the names of their folders."""

    def __init__(self, pipeline: Pipeline, options: BuildOptions) -> None:
        super().__init__()
        self._group = options.group
        _require_known_classes(pipeline)
        self._tokenizer_folders = {
            name: _tokenizer_folder(pipeline, name)
            for name in _TOKENIZERS
            if name in pipeline.classes
        }
        self._scheduler = _scheduler(pipeline) if "scheduler" in pipeline.classes else None
        for name, component in pipeline.components().items():
            model = build_model(component, options)
            if type(model).__name__ != FLUX_INDEX[name][1]:
                raise CheckpointError(
                    f"the config of {component.source} describes a {type(model).__name__}, "
                    f"but the {name} of a FluxPipeline is a {FLUX_INDEX[name][1]}"
                )
            self.add_module(name, model)

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Releases of transformers differ in whether CLIP's names have a prefix. Files follow."""
        clip, start = self._modules.get("text_encoder"), "text_encoder."
        wanted = start + (_CLIP_PREFIX if clip and "text_model" in clip._modules else "")
        names = {
            name: wanted + name.removeprefix(start).removeprefix(_CLIP_PREFIX)
            for name in checkpoint
            if name.startswith(start)
        }
        return checkpoint.rename(lambda name: names.get(name, name))

    def assemble(self) -> Any:
        parts: dict[str, Any] = {name: None for name in FLUX_INDEX if not name.startswith("_")}
        parts.update(self.named_children(), scheduler=self._scheduler)
        for name, folder in self._tokenizer_folders.items():
            parts[name] = _load_tokenizer(_TOKENIZERS[name], folder)
        tokenizer, clip = parts["tokenizer"], parts["text_encoder"]
        if tokenizer is not None and clip is not None:
            # The pipeline pads prompts to this length, which only tokenizer_config.json states.
            positions = clip.config.max_position_embeddings
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        if parts["transformer"] is not None and self._group.size > 1:
            hook = functools.partial(_share_latents, self._group)
            parts["transformer"].register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        pipeline = diffusers_class("FluxPipeline")(**parts)
        pipeline.loaded_module = self
        if is_split(self):
            refuse_whole_model_methods(pipeline, self._group)
        return pipeline


def _share_latents(
    group: ParallelGroup, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Overwrite the latents with rank 0's, since each rank draws noise from its own generator.

    The pipeline passes the very tensor that it goes on to update. Sharing it at every step also
    covers schedulers that add noise, and other pipelines that are made from these components.
    """
    if "img_ids" in kwargs and kwargs["img_ids"][..., 0].any():
        return  # Kontext passes a copy, joined with a second image. The transformer compares it.
    latents: torch.Tensor = (args[0] if args else kwargs["hidden_states"]).detach()
    shared = group.broadcast(latents.contiguous())
    if shared is not latents and not shared.equal(latents):
        latents.copy_(shared)


def _require_known_classes(pipeline: Pipeline) -> None:
    problems = []
    for name, stated in pipeline.classes.items():
        if name not in FLUX_INDEX:
            problems.append(f"{quote(name)} is not supported; leave it out with ignore")
        elif stated.removesuffix("Fast") != (known := FLUX_INDEX[name][1]).removesuffix("Fast"):
            problems.append(f"{quote(name)} is a {quote(stated)}; supported is {known}")
    refuse_if(problems, f"the model_index.json of {pipeline.source} cannot be used")


def _scheduler(pipeline: Pipeline) -> Any:
    owner, source = diffusers_class(FLUX_INDEX["scheduler"][1]), f"{pipeline.source}/scheduler"
    if (stated := pipeline.configs.get("scheduler")) is None:
        raise CheckpointError(f"{source} has no scheduler_config.json; download or copy it again")
    config = diffusers_config(owner, stated, source)
    with blaming_config(source):
        return owner.from_config(config)


def _tokenizer_folder(pipeline: Pipeline, name: str) -> Folder:
    folder = pipeline.folder.subfolder(name)
    if not _VOCABULARIES.intersection(files_in(folder)):
        raise CheckpointError(
            f"{folder} has no vocabulary; download or copy it again, or leave it out with "
            f"ignore={name!r} and give the pipeline embeddings"
        )
    return folder


def _load_tokenizer(class_name: str, folder: Folder) -> Any:
    names = [name for name in folder.names() if name.endswith((".json", ".txt", ".model"))]
    return load_tokenizer(folder, names, getattr(transformers, class_name).from_pretrained)
