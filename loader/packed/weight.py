"""The tensor that stands for a packed parameter, so that no layer needs to know of packing."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import torch
from torch._compile import _disable_dynamo
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardload.loader.core.errors import UsageError
from shardload.loader.packed.matrices import Matrices
from shardload.loader.planning.fillable import Packed


class PackedWeight(Packed):
    """It has the shape and dtype of the dequantized weight, and cannot be changed.

    Products, lookups, choosing an expert and transposing work on the packed form. Any other
    operation gets this one weight expanded.
    """

    matrices: Matrices
    _chosen: int | None
    _transposed: bool

    def __new__(
        cls, matrices: Matrices, chosen: int | None = None, transposed: bool = False
    ) -> PackedWeight:
        *stack, rows, columns = matrices.shape[chosen is not None :]
        shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
        self: PackedWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=matrices.dtype, device=matrices.device
        )
        self.matrices, self._chosen, self._transposed = matrices, chosen, transposed
        return self

    def expanded(self) -> torch.Tensor:
        rows = range(self.matrices.shape[-2])
        if self.dim() == 2:
            values = self.matrices.rows(self._chosen or 0, rows)
        else:
            values = torch.empty(self.matrices.shape, dtype=self.dtype, device=self.device)
            for index in range(len(values)):
                values[index] = self.matrices.rows(index, rows)
        return values.mT.contiguous() if self._transposed else values

    def data_ptr(self) -> NoReturn:
        raise UsageError(f"a packed weight has no address of its own; {_CURE}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shape, nbytes = list(self.shape), self.matrices.nbytes
        return f"<packed {self.dtype} tensor of shape {shape}, in {nbytes:,} bytes>"

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        twin = PackedWeight(copy.copy(self.matrices), self._chosen, self._transposed)
        vars(twin).update(vars(self) | vars(twin))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.expanded().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # torch.compile cannot follow the kernels. Saying so would import it, which takes seconds.
        call = _call_uncompiled if "torch._dynamo" in sys.modules else _call
        return call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for position, argument in enumerate(func._schema.arguments):
            given = args[position] if position < len(args) else (kwargs or {}).get(argument.name)
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(cls, _refuse_change, given)
        # In inference mode `to` comes here whole, though it may have nothing to do.
        if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        # Torch wants a view to be an inference tensor only if its base is one.
        inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference), torch.no_grad():
            args, kwargs = tree_map_only(cls, cls.expanded, (args, kwargs or {}))
            return func(*args, **kwargs)


def is_packed(tensor: torch.Tensor) -> TypeGuard[PackedWeight]:
    return type(tensor) is PackedWeight


def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if shortcut := _SHORTCUTS.get(func):
            result = shortcut(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)


_call_uncompiled = _disable_dynamo(_call)
_CURE = 'load the model with quantized="dequantize"'


def _refuse_change(*_: Any) -> NoReturn:
    raise UsageError(f"a packed weight cannot be changed, cast or moved; reload it, or {_CURE}")


def _product(inputs: Any, weight: Any, transposed: bool) -> Any:
    if not isinstance(weight, PackedWeight) or isinstance(inputs, PackedWeight):
        return NotImplemented
    fits = weight.dim() == 2 and inputs.shape[-1:] == weight.shape[::-1][transposed:][:1]
    if not fits or (inputs.dtype, inputs.device) != (weight.dtype, weight.device):
        return NotImplemented  # Torch has the message for that, or autocast the rule.
    return weight.matrices.linear(inputs, weight._chosen or 0, weight._transposed != transposed)


def _linear(input: Any, weight: Any, bias: torch.Tensor | None = None) -> Any:
    result = _product(input, weight, transposed=False)
    return result if bias is None or result is NotImplemented else result.add_(bias)


def _matmul(input: Any, other: Any, **others: Any) -> Any:
    return NotImplemented if others else _product(input, other, transposed=True)


def _bmm(input: Any, mat2: Any, **others: Any) -> Any:
    if others or is_packed(input) or not input.dim() == mat2.dim() == 3 or len(input) != len(mat2):
        return NotImplemented
    results = [_matmul(rows, _choose(mat2, index)) for index, rows in enumerate(input)]
    return NotImplemented if results[0] is NotImplemented else torch.stack(results)


def _new(method: Callable[..., Any], weight: Any, *args: Any, **kwargs: Any) -> Any:
    """These want only its dtype and device."""
    return method(torch.empty(0, dtype=weight.dtype, device=weight.device), *args, **kwargs)


def _addmm(input: Any, mat1: Any, mat2: Any, **others: Any) -> Any:
    result = _matmul(mat1, mat2, **others)
    return result if result is NotImplemented else result.add_(input)


def _embedding(input: Any, weight: Any, max_norm: float | None = None, **_: Any) -> Any:
    is_whole = isinstance(weight, PackedWeight) and weight._chosen is None and weight.dim() == 2
    if not is_whole or weight._transposed or max_norm is not None:
        return NotImplemented
    return weight.matrices.lookup(input)


def _choose(weight: Any, index: Any) -> Any:
    is_number = type(index) is int or (
        type(index) is torch.Tensor and index.dim() == 0 and index.dtype == torch.int64
    )
    if not is_number or weight.dim() != 3:
        return NotImplemented
    return PackedWeight(weight.matrices, range(len(weight))[int(index)], weight._transposed)


def _transpose(weight: PackedWeight, dim0: int = -2, dim1: int = -1) -> Any:
    dims = range(weight.dim())
    if {dims[dim0], dims[dim1]} != {dims[-2], dims[-1]}:
        return NotImplemented
    return PackedWeight(weight.matrices, weight._chosen, not weight._transposed)


def _reverse(weight: PackedWeight) -> Any:
    return _transpose(weight, 0, -1)


def _alias(weight: PackedWeight) -> PackedWeight:
    return PackedWeight(weight.matrices, weight._chosen, weight._transposed)


def _set_data(weight: Any, data: Any) -> None:
    """`Module.to` ends here. If it had nothing to do, it gives the weight back."""
    if data is not weight:
        _refuse_change()


def _set_item(tensor: Any, *_: Any) -> Any:
    return _refuse_change() if isinstance(tensor, PackedWeight) else NotImplemented


_Tensor: Any = torch.Tensor
_SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.bmm, _Tensor.bmm], _bmm),
    **{
        method: functools.partial(_new, method)
        for method in (_Tensor.new_empty, _Tensor.new_zeros, _Tensor.new_ones, _Tensor.new_full)
    },
    **dict.fromkeys([torch.matmul, torch.mm, _Tensor.matmul, _Tensor.__matmul__], _matmul),
    **dict.fromkeys([_Tensor.transpose, torch.transpose, _Tensor.mT.__get__], _transpose),
    **dict.fromkeys([_Tensor.t, _Tensor.T.__get__], _reverse),
    **dict.fromkeys([_Tensor.detach, _Tensor.data.__get__], _alias),
    _Tensor.__getitem__: _choose,
    _Tensor.__setitem__: _set_item,
    _Tensor.data.__set__: _set_data,
}
