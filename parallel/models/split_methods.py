"""Methods of transformers and diffusers that assume a whole model, on one that is split."""

import functools
from typing import Any, NoReturn

import torch
from torch import nn

from shardload.loader.core.errors import UsageError
from shardload.loader.core.tensors import Packed
from shardload.parallel.group import ParallelGroup

_CURES = {
    **dict.fromkeys(
        ("save_pretrained", "push_to_hub"),
        "load it on one rank, or use `shardload convert` or `shardload merge`",
    ),
    **dict.fromkeys(
        ("resize_token_embeddings", "resize_position_embeddings"),
        "resize the checkpoint before the load, as with its resize_vocab",
    ),
    **dict.fromkeys(
        ("load_adapter", "add_adapter", "load_lora_adapter", "load_lora_weights"),
        "give the adapters to from_pretrained or reload",
    ),
    **dict.fromkeys(("generate_batch", "init_continuous_batching"), "use `shardload serve`"),
    **dict.fromkeys(("fuse_qkv_projections", "load_ip_adapter"), "load it on one rank"),
}


def guard_methods(model: nn.Module, group: ParallelGroup) -> None:
    """For the model, and for the models inside it, such as its encoder."""
    for module in model.modules() if group.size > 1 else ():
        kind: type = type(module)
        if hasattr(kind, "save_pretrained") and is_split(module):
            refuse_whole_model_methods(module, group)
            if hasattr(kind, "generate") and not isinstance(module, _SharedSampling):
                vars(module)["parallel_group"] = group
                module.__class__ = _with_shared_sampling(kind)


def refuse_saving_packed(model: nn.Module) -> None:
    for module in model.modules():
        can_save = hasattr(type(module), "save_pretrained")
        if can_save and any(isinstance(weight, Packed) for weight in module.parameters()):
            for name in ("save_pretrained", "push_to_hub"):
                vars(module).setdefault(name, functools.partial(_refuse_packed, name))


def _refuse_packed(name: str, /, *_: object, **__: object) -> NoReturn:
    raise UsageError(
        f"{name} cannot write packed weights; use `shardload convert`, or load the model with "
        'quantized="dequantize"'
    )


def is_split(model: nn.Module) -> bool:
    groups = (vars(module).get("parallel_group") for module in model.modules())
    return any(group is not None and group.size > 1 for group in groups)


def refuse_whole_model_methods(owner: object, group: ParallelGroup) -> None:
    for name in _CURES:
        if hasattr(type(owner), name):
            vars(owner)[name] = functools.partial(_refuse, name, group.size)


def _refuse(name: str, ranks: int, /, *_: object, **__: object) -> NoReturn:
    raise UsageError(
        f"{name} needs the whole model, but this one is split over {ranks} ranks; {_CURES[name]}"
    )


class _SharedSampling:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with rank 0's random numbers on all ranks."""
        group, device = self.parallel_group, self.device
        stated = next(
            (each for each in (*args, *kwargs.values()) if hasattr(each, "max_time")), None
        )
        default = getattr(stated, "max_time", None) or self.generation_config.max_time
        if kwargs.get("max_time", default) is not None:
            raise UsageError(
                "max_time would stop each rank at another token; pass max_time=None, "
                "and limit max_new_tokens"
            )
        prompt: Any = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        is_text = isinstance(prompt, torch.Tensor) and not prompt.is_floating_point()
        tokens = prompt.tolist() if is_text else None
        group.require_same({"the prompt, as token ids,": tokens}, device)
        is_cpu = device.type == "cpu"
        generator = (
            torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]
        )
        own = generator.get_state()
        generator.set_state(group.broadcast(own.to(device, copy=True)).cpu())
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            if group.rank:
                generator.set_state(own)

    def __reduce__(self) -> tuple[Any, ...]:
        """The class cannot be found by its name."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _with_shared_sampling(kind: type) -> type[Any]:
    # transformers looks much up by the name and the module of a model's class.
    return type(kind.__name__, (_SharedSampling, kind), {"__module__": kind.__module__})


def _blank(kind: type) -> Any:
    return object.__new__(_with_shared_sampling(kind))
