"""The tensor that stands for a packed parameter, so that no layer needs to know of packing."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import torch
from torch._compile import _disable_dynamo
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardload.loader.core.errors import UsageError
from shardload.loader.core.files import Key
from shardload.loader.core.tensors import Packed
from shardload.loader.core.values import Shape
from shardload.loader.quant.packed_parts import RUN_ELEMENTS, Block, PackedPart


@dataclass(eq=False, slots=True)
class HeldPart:
    part: PackedPart
    block: Block


class Matrices:
    """One matrix, or a stack. All views of a parameter share it, so they follow a reload."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self._parts: dict[int, list[HeldPart]] = {}

    def hold(self, parts: Iterable[HeldPart]) -> None:
        by_matrix: dict[int, list[HeldPart]] = {}
        for held in parts:
            by_matrix.setdefault(held.part.place.matrix, []).append(held)
        self._parts = by_matrix

    def parts(self) -> list[HeldPart]:
        return [held for parts in self._parts.values() for held in parts]

    def by_key(self) -> dict[Key, HeldPart]:
        return {held.part.key(): held for held in self.parts()}

    @property
    def nbytes(self) -> int:
        return sum(held.block.nbytes for held in self.parts())

    def linear(self, inputs: torch.Tensor, matrix: int, transposed: bool) -> torch.Tensor:
        """`inputs @ W.T`, where W is one matrix or its transpose."""
        flat = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1]).contiguous()
        wide, width = torch.promote_types(flat.dtype, torch.float32), self.shape[transposed - 2]
        outputs = flat.new_zeros(len(flat), width, dtype=wide)
        for held in self._parts.get(matrix, ()) if len(flat) else ():
            place, size = held.part.place, held.part.size
            sides = (place.row, size[0]), (place.column, size[1])
            written, read = sides[::-1] if transposed else sides
            held.block.add_product(
                _columns(flat, *read), _columns(outputs, *written), place.transposed != transposed
            )
        return outputs.to(flat.dtype).view(*inputs.shape[:-1], width)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows `ids` of the only matrix."""
        wanted, order = ids.unique(return_inverse=True)
        listed = wanted.tolist()
        if listed and not 0 <= listed[0] <= listed[-1] < self.shape[0]:
            raise IndexError("a token id is outside the vocabulary")
        rows = torch.empty(len(listed), self.shape[1], dtype=self.dtype, device=self.device)
        reach, begin = max(1, RUN_ELEMENTS[self.device.type] // self.shape[1]), 0
        for end in range(1, len(listed) + 1):  # Rows that lie close are expanded together.
            first, last = listed[begin], listed[end - 1]
            if end == len(listed) or listed[end] - first >= reach:
                rows[begin:end] = self.rows(0, range(first, last + 1))[wanted[begin:end] - first]
                begin = end
        return rows[order]

    def rows(self, matrix: int, rows: range) -> torch.Tensor:
        values = torch.zeros(len(rows), self.shape[-1], dtype=self.dtype, device=self.device)
        for held in self._parts.get(matrix, ()):
            place, block = held.part.place, held.block
            height = held.part.size[0]
            first, stop = max(rows.start, place.row), min(rows.stop, place.row + height)
            if first >= stop:
                continue
            if place.transposed:
                whole = block.rows(0, block.size[0], self.dtype).T
                found = whole.narrow(0, first - place.row, stop - first)
            else:
                found = block.rows(first - place.row, stop - first, self.dtype)
            here = values.narrow(0, first - rows.start, stop - first)
            here.narrow(1, place.column, found.shape[1]).add_(found)
        return values


def _columns(matrix: torch.Tensor, first: int, count: int) -> torch.Tensor:
    return matrix if count == matrix.shape[1] else matrix.narrow(1, first, count)


class PackedWeight(Packed):
    """It has the shape and dtype of the dequantized weight, and cannot be changed.

    Products, lookups, choosing an expert and transposing work on the packed form. Any other
    operation gets this one weight expanded, and a view of that cannot be changed either.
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
        _refuse_address()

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
        return _dispatch(func, args, kwargs or {})


class ExpandedView(torch.Tensor):
    """A view of a packed weight. Its values are a copy, so a write to them would be lost."""

    _expanded: torch.Tensor

    def __new__(cls, values: torch.Tensor) -> ExpandedView:
        self: ExpandedView = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=values.device
        )
        self._expanded = values
        return self

    def expanded(self) -> torch.Tensor:
        return self._expanded

    def data_ptr(self) -> NoReturn:
        _refuse_address()

    def tolist(self) -> Any:
        return self._expanded.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._expanded.numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._expanded)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._expanded.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._expanded.__reduce_ex__(protocol)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    ours = (PackedWeight, ExpandedView)
    for position, argument in enumerate(func._schema.arguments):
        given = args[position] if position < len(args) else kwargs.get(argument.name)
        if argument.alias_info and argument.alias_info.is_write:
            tree_map_only(ours, _refuse_change, given)
    # In inference mode `to` comes here whole, though it may have nothing to do.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    # Torch wants a view to be an inference tensor only if its base is one.
    is_view = func.is_view and isinstance(args[0], ours)
    inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(inference), torch.no_grad():
        args, kwargs = tree_map_only(ours, lambda each: each.expanded(), (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, ExpandedView, result) if is_view else result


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


def _refuse_address() -> NoReturn:
    raise UsageError(f"a packed weight has no address of its own; {_CURE}")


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
