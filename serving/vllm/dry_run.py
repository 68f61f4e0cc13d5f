"""Trying new weights on a running model, without changing it.

vLLM reloads layer by layer, so a fault that shows at the end would find most of the model replaced.
"""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

# Loaders read small parameters back, such as scales, so those keep their values.
_LARGE_BYTES = 1 << 20
_KEPT_BYTES = 1 << 30
_RECORDS = (dict, list, set)
_QUANTIZING = "online_process_loader"  # vLLM's wrapper, which would process the live layer.


class Placeholders:
    """Parameters as the model had them before vLLM repacked them, in host memory."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []
        self._by_live_parameter: dict[int, torch.Tensor] = {}

    @contextmanager
    def placed_in(self, model: nn.Module) -> Iterator[None]:
        states = [(layer, dict(vars(layer))) for layer in model.modules()]
        try:
            for layer, state in states:
                # Loaders also keep records on their layers.
                vars(layer).update({k: v.copy() for k, v in state.items() if type(v) in _RECORDS})
                self._replace_tensors(layer)
            yield
        finally:
            for layer, state in states:
                vars(layer).clear()
                vars(layer).update(state)

    def forgetting(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The weights, while the memory that they fill is given back."""
        kept = 0
        for name, tensor in weights:
            if kept > _KEPT_BYTES:
                for memory in self._maps:
                    memory.madvise(mmap.MADV_DONTNEED)
                kept = 0
            kept += tensor.nbytes
            yield name, tensor

    def _replace_tensors(self, layer: nn.Module) -> None:
        built_parameters, built_buffers = get_layerwise_info(layer).restore_metadata
        live = layer._parameters
        # vLLM has no record of tensors that it never repacks.
        forms = {n: p for n, p in live.items() if p is None or n in SKIP_TENSORS}
        forms = forms | built_parameters if built_parameters else live
        parameters = {
            name: None if form is None else self._parameter(form, live.get(name), layer)
            for name, form in forms.items()
        }
        buffers = dict(layer._buffers)
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in layer._non_persistent_buffers_set:
                buffers[name] = self._like(buffer, layer).copy_(buffer)
        buffers |= {
            n: self._like(form, layer) for n, form in built_buffers.items() if n not in buffers
        }
        for name in (*parameters, *buffers):
            vars(layer).pop(name, None)
        vars(layer).update(_parameters=parameters, _buffers=buffers)

    def _parameter(self, form: torch.Tensor, live: Any, layer: nn.Module) -> torch.Tensor:
        """Layers that share a parameter share its placeholder."""
        if live is None:
            return self._like(form, layer)
        if id(live) not in self._by_live_parameter:
            self._by_live_parameter[id(live)] = self._like(form, layer)
        return self._by_live_parameter[id(live)]

    def _like(self, form: Any, layer: nn.Module) -> torch.Tensor:
        tensor: Any = torch.empty_strided(form.shape, form.stride(), dtype=form.dtype, device="cpu")
        if (nbytes := tensor.untyped_storage().nbytes()) < _LARGE_BYTES:
            tensor.zero_()
        else:
            self._maps.append(memory := mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
            storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
            tensor.set_(storage, 0, form.shape, form.stride())
        tensor.__class__, tensor.__dict__ = form.__class__, dict(vars(form))
        restore_layer_refs(tensor, layer)
        while getattr(getattr(tensor, "weight_loader", None), "__name__", "") == _QUANTIZING:
            tensor.weight_loader = tensor.weight_loader.__wrapped__
        placeholder: torch.Tensor = tensor
        return placeholder
