"""A model of any library without its weights: parameters on the meta device, buffers computed."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardload.parallel.models.build_errors import blaming_config

Model = TypeVar("Model", bound=nn.Module)

# The config alone decides the size of buffers, and they take memory before any shape is checked.
_MAX_POSITIONS, _MAX_BUFFER_BYTES = 2**26, 2**32


def build_on_meta(construct: Callable[[], Model], dtype: torch.dtype, source: str) -> Model:
    """Call `construct`. Parameters get no memory and no values, but buffers are computed."""
    with blaming_config(source):
        with _WeightsOnMeta():
            model = construct()
        _empty_parameters(model, dtype)
        _keep_in_float32(model, dtype)
        # Only transformers' own classes promise that their initialiser fills every buffer.
        if type(model).__module__.startswith("transformers."):
            _compute_buffers(model)
        for name, buffer in model.named_buffers():
            computed = buffer.is_floating_point() and not buffer.is_meta
            if computed and (buffer.isnan() | buffer.isposinf()).any():  # A mask may hold -inf.
                raise ValueError(f"{name} is not finite")
    return model


def _empty_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    # A constructor that was told the dtype has its reasons for each parameter in another.
    was_told = dtype != torch.get_default_dtype() and any(
        parameter.dtype == dtype for parameter in model.parameters()
    )
    fresh: dict[torch.Tensor, nn.Parameter] = {}
    for module in model.modules():
        for attribute, old in module._parameters.items():
            if old is None:
                continue
            chosen = dtype if old.is_floating_point() and not was_told else old.dtype
            if old.is_meta and old.dtype == chosen:
                old.requires_grad_(False)
            else:
                empty = torch.empty(old.shape, dtype=chosen, device="meta")
                new = fresh.setdefault(old, nn.Parameter(empty, requires_grad=False))
                setattr(module, attribute, new)


def _stored(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """All that a checkpoint fills."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                yield f"{prefix}.{attribute}".removeprefix("."), tensor


def _keep_in_float32(model: nn.Module, dtype: torch.dtype) -> None:
    """Where half precision is known to overflow, or to choose other experts."""
    globs = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        globs += getattr(model, "_keep_in_fp32_modules", None) or ()
    if not globs or dtype.itemsize >= 4:
        return
    wide = re.compile("|".join(glob.replace("*", ".*") for glob in globs))  # As in transformers.
    for name, tensor in _stored(model):
        if tensor.is_floating_point() and wide.search(name):
            tensor.data = tensor.data.float()


def _compute_buffers(model: Any) -> None:
    """Such as rotary frequencies. The model's initialiser fills them, and passes weights over."""
    buffers = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    if (size := sum(buffer.nbytes for buffer in set(buffers.values()))) > _MAX_BUFFER_BYTES:
        raise ValueError(f"{size:,} bytes of buffers; the limit is {_MAX_BUFFER_BYTES:,}")
    real = {old: torch.zeros_like(old, device="cpu") for old in buffers.values() if old.is_meta}
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, real.get(buffer, buffer))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)  # The constructor may have run it already.
    for _, tensor in _stored(model):
        vars(tensor)["_is_hf_initialized"] = True
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _SkippingInitialisers():
        model.initialize_weights()


class _SkippingInitialisers(TorchFunctionMode):
    """Initialising does nothing on the meta device, but imports seconds' worth of torch."""

    _NAMES = frozenset({"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"})

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and any(type(a) is int and a > _MAX_POSITIONS for a in args):
            raise ValueError(f"a table of {max(args):,} positions; the limit is {_MAX_POSITIONS:,}")
        name, target = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if name in self._NAMES and isinstance(target, torch.Tensor) and target.is_meta:
            return target
        return func(*args, **kwargs)


class _WeightsOnMeta(_SkippingInitialisers):
    """Weights start as `empty`, `ones` and the like, while buffers are computed from `arange`.

    A buffer that does land on the meta device is refused by the plan. Unlike a hook on parameter
    registration, this affects one thread, and never asks for the memory of a large weight.
    """

    _FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._FACTORIES:
            return func(*args, **{**(kwargs or {}), "device": "meta"})
        return super().__torch_function__(func, types, args, kwargs)
