"""How the driver sees what a loader does.

A function mode sees every call to torch on its thread, also those that run no operation, such as
`data_ptr`. It deals with the few that loaders make all the time. For any other it turns on a
dispatch mode, which costs several times as much, but sees exactly what is read and written.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardload.loader.foreign.deferred import ESCAPES, VIEWS, Deferred, tensors_in
from shardload.loader.foreign.effects import Operation

_TENSOR: Any = torch.Tensor


def _functions(names: str) -> frozenset[Any]:
    """As a function mode gets them: methods, and the getters of properties."""
    found = (getattr(_TENSOR, name) for name in names.split())
    return frozenset(member if callable(member) else member.__get__ for member in found)


_QUESTIONS = _functions(
    "shape ndim dtype device layout nbytes itemsize is_cpu is_cuda is_meta requires_grad "
    "size dim numel stride storage_offset element_size is_contiguous is_floating_point __len__"
)
_VIEWS = _functions(" ".join(["data", *VIEWS]))
_ESCAPES = _functions(" ".join([*ESCAPES, "__cuda_array_interface__"])) | {_TENSOR.data.__set__}
_INDEX, _COPY = _TENSOR.__getitem__, _TENSOR.copy_
_PLAIN_INDICES = (int, slice)


class Handler(Protocol):
    def expose(self, tensor: torch.Tensor) -> None: ...

    def copy(self, target: torch.Tensor, source: Deferred, is_watched: bool) -> bool: ...

    def run(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], is_watched: bool
    ) -> Any: ...


class CallWatcher(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _QUESTIONS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        is_view = func in _VIEWS or (func is _INDEX and type(args[1]) in _PLAIN_INDICES)
        if is_view and type(args[0]) is not Deferred:
            return func(*args, **kwargs)
        is_copy = func is _COPY and len(args) > 1 and type(args[1]) is Deferred
        if is_copy and self._handler.copy(args[0], args[1], is_watched=True):
            return args[0]
        if func in _ESCAPES:
            for tensor in tensors_in(*args):
                self._handler.expose(tensor)
            return func(*args, **kwargs)
        with OperationWatcher(self._handler, is_watched=True):
            return func(*args, **kwargs)


class OperationWatcher(TorchDispatchMode):
    """`is_watched` says whether the thread's later calls will be seen too."""

    def __init__(self, handler: Handler, is_watched: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._is_watched = handler, is_watched

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes seconds.

    def __enter__(self) -> "OperationWatcher":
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
        if result is NotImplemented:
            return self._handler.run(func, args, kwargs, self._is_watched)
        return result
