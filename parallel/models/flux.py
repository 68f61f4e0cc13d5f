"""The models of FLUX.1: diffusers' and transformers' code, with our layers in the transformer."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings, architecture_of
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.formats.flux import require_decided
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models import BuildOptions, swap
from shardload.parallel.models.library_config import MAX_LAYERS
from shardload.parallel.splits import scaled, split_heads


def build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    config = checkpoint.config or {}
    require_decided(checkpoint)
    return _BUILDERS[architecture_of(config)](config, options, checkpoint.source)


def _table(heads: int, head_size: int, group: ParallelGroup) -> swap.Table:
    """Modulation, norms and embedders stay whole: they act on the full width, or on one head."""
    own_heads = split_heads(heads, heads, group.size, group.rank).query
    attention, width = scaled(own_heads, head_size), heads * head_size

    def attention_then_mlp(old: nn.Linear, placement: Any) -> nn.Module:
        # Its input is this rank's heads followed by this rank's share of the MLP. One contiguous
        # cut would have the right shape and the wrong values.
        mlp = group.share(old.in_features - width)
        return swap.row(attention, range(width + mlp.start, width + mlp.stop))(old, placement)

    return {
        "*.attn": swap.attributes(heads=len(own_heads), inner_dim=len(attention)),
        "*.attn.to_[qkv]": swap.column(attention),
        "*.attn.add_[qkv]_proj": swap.column(attention),
        "*.attn.to_out.0": swap.row(attention),
        "*.attn.to_add_out": swap.row(attention),
        "*.net.0.proj": swap.column(),
        "*.net.2": swap.row(),
        "single_transformer_blocks.*.proj_mlp": swap.column(),
        "single_transformer_blocks.*.proj_out": attention_then_mlp,
    }


def _transformer(stated: Mapping[str, Any], options: BuildOptions, source: str) -> nn.Module:
    model = _on_meta("FluxTransformer2DModel", stated, options, source)
    config, settings = model.config, Settings(model.config)
    axes = config.axes_dims_rope
    if not (
        isinstance(axes, list | tuple)
        and len(axes) == 3
        and all(type(size) is int and size > 0 and size % 2 == 0 for size in axes)
        and sum(axes) == config.attention_head_dim
    ):
        settings.reject("axes_dims_rope", "it must be three even sizes that sum to the head size")
    settings.check(f"the config of {source}")
    table = _table(config.num_attention_heads, config.attention_head_dim, options.group)
    optional = () if config.num_layers and config.num_single_layers else table
    sharded: nn.Module = swap.swap_layers(model, table, options.group, optional=optional)
    if options.group.size > 1:
        check = functools.partial(_require_same_latents, options.group)
        sharded.register_forward_pre_hook(check, with_kwargs=True)
    return sharded


def _require_same_latents(
    group: ParallelGroup, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Each process draws noise from its own generator. Rounding may differ between devices."""
    own = (args[0] if args else kwargs["hidden_states"]).detach().float()
    first = group.broadcast(own.clone(memory_format=torch.contiguous_format))
    if group.all_reduce(((own - first).norm() > 0.02 * first.norm()).float().reshape(1)):
        raise UsageError(
            "the ranks have different latents; give each the same inputs, and a generator "
            "with the same seed"
        )


def _vae(stated: Mapping[str, Any], options: BuildOptions, source: str) -> nn.Module:
    model: nn.Module = _on_meta("AutoencoderKL", stated, options, source)
    return model


def _clip(stated: Mapping[str, Any], options: BuildOptions, source: str) -> nn.Module:
    from transformers import CLIPTextConfig, CLIPTextModel

    config = swap.transformers_config(CLIPTextConfig, stated, source)
    return swap.build_on_meta(lambda: CLIPTextModel(config), options.dtype, source)


_BUILDERS: dict[str, Callable[[Mapping[str, Any], BuildOptions, str], nn.Module]] = {
    "FluxTransformer2DModel": _transformer,
    "AutoencoderKL": _vae,
    "clip_text_model": _clip,
}


def _on_meta(name: str, stated: Mapping[str, Any], options: BuildOptions, source: str) -> Any:
    model_class = diffusers_class(name)
    config = diffusers_config(model_class, stated, source)
    settings, known = Settings(config), inspect.signature(model_class.__init__).parameters
    for key, value in config.items():
        if value and key not in known and not key.startswith("_"):
            settings.reject(key, f"diffusers' {name} would ignore it; upgrade diffusers")
    settings.check(f"the config of {source}")
    return swap.build_on_meta(lambda: model_class.from_config(config), options.dtype, source)


def diffusers_class(name: str) -> Any:
    """`name` comes from a table of ours, never from a checkpoint."""
    try:
        diffusers = importlib.import_module("diffusers")
    except ImportError:
        raise CheckpointError(
            f"{name} needs diffusers; in a clone of shardload, run pip install '.[diffusers]'"
        ) from None
    return getattr(diffusers, name)


def diffusers_config(owner: type[Any], stated: Mapping[str, Any], source: str) -> dict[str, Any]:
    """`stated`, with each setting checked against its default's type: diffusers checks none."""
    settings = Settings(stated)
    config = {k: v for k, v in stated.items() if k not in ("dtype", "torch_dtype")}
    for key, parameter in inspect.signature(owner.__init__).parameters.items():
        kind = type(parameter.default)
        if key not in stated or key == "sample_size":  # That one may be a pair.
            continue
        if stated[key] is None:
            if kind in (int, float):  # diffusers would fail only once it draws.
                settings.reject(key, f"give a number in place of null, such as {parameter.default}")
        elif kind is bool:
            config[key] = settings.flag(key)
        elif kind is float or key == "shift_factor":
            config[key] = settings.number(key, positive=False)
        elif kind is int:
            counts_layers = "layers" in key
            config[key] = settings.size(key, minimum=0 if counts_layers else 1)
            if counts_layers and config[key] > MAX_LAYERS:
                settings.reject(key, f"at most {MAX_LAYERS} layers are built")
    settings.check(f"the config of {source}")
    return config
