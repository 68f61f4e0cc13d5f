"""How the recorder sees a loader's calls to torch. What it does not see still has its effect.

A function mode deals with the few calls that loaders make all the time. For any other it turns on
a dispatch mode, which costs several times as much, but sees exactly what is read and written.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardload.loader.capture.deferred import ESCAPES, Operation, tensors_in
from shardload.loader.capture.operations import Operations

_TENSOR: Any = torch.Tensor


def _functions(names: str) -> frozenset[Any]:
    """As a function mode gets them: methods, and the getters of properties."""
    found = (getattr(_TENSOR, name) for name in names.split())
    return frozenset(member if callable(member) else member.__get__ for member in found)


_WITHOUT_VALUES = _functions(
    "shape ndim dtype device layout nbytes itemsize is_cpu is_cuda is_meta requires_grad "
    "size dim numel stride storage_offset element_size is_contiguous is_floating_point __len__ "
    "data detach narrow select view unsqueeze squeeze unbind chunk split t transpose permute"
)
_ESCAPES = _functions(" ".join(ESCAPES))
_INDEX, _COPY, _SET_DATA = _TENSOR.__getitem__, _TENSOR.copy_, _TENSOR.data.__set__
_PLAIN_INDICES = (int, slice)


class CallMode(TorchFunctionMode):
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _WITHOUT_VALUES or (func is _INDEX and type(args[1]) in _PLAIN_INDICES):
            return func(*args, **kwargs) if kwargs else func(*args)
        if func is _COPY and len(args) > 1:
            with torch._C.DisableTorchFunction():
                if self._operations.copy(args[0], args[1]):
                    return args[0]
        kwargs = kwargs or {}
        if func in _ESCAPES or func == _SET_DATA:
            how = f"calls {func.__name__}" if func in _ESCAPES else "keeps its tensor"
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in(*args):
                    self._operations.need_all(tensor, f"a loader {how}")
            return func(*args, **kwargs)
        with _OperationMode(self._operations):
            return func(*args, **kwargs)


class _OperationMode(TorchDispatchMode):
    def __init__(self, operations: Operations) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operations = operations

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes seconds.

    def __enter__(self) -> "_OperationMode":
        torch._C._push_on_torch_dispatch_stack(self)  # The base class also sets global flags.
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self,
        func: Operation,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with self:  # Inference mode passes on whole what is made of other operations.
            result = func.decompose(*args, **kwargs)
        return self._operations.run(func, args, kwargs) if result is NotImplemented else result
