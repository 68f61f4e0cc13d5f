"""How the recorder sees what a loader does, and notices code that torch's modes cannot see.

A function mode sees every call to torch on its thread, also those that run no operation, such as
`data_ptr`. It deals with the few that loaders make all the time. For any other it turns on a
dispatch mode, which costs several times as much, but sees exactly what is read and written.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardload.loader.capture.deferred import (
    ESCAPES,
    VIEWS,
    Backing,
    Deferred,
    Operation,
    make_ordinary,
    tensors_in,
)

ON_A_THREAD = "a loader runs on another thread"

# These reach a tensor's memory only through methods that are watched.
_HARMLESS_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "shardload"}
_EXPORTS = ("_to_dlpack", "_to_dlpack_versioned")
_THREAD_STARTS = ("start_new_thread", "start_joinable_thread")
_SIGNALS = {(SimpleQueue, "put"), (SimpleQueue, "put_nowait"), (type(threading.Lock()), "release")}
_NOTIFY = threading.Condition.notify.__code__  # Queues, events and semaphores are built on it.
_NEW_PARAMETER = nn.Parameter.__new__.__code__
_NO_DIGITS = str.maketrans("", "", "0123456789")

_SCRIPT_CALLS: dict[Any, Any] = {
    kind: kind.__dict__["__call__"] for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod)
}
_script_listeners: dict[int, Callable[[], None]] = {}
_script_lock = threading.Lock()


def _call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if listener := _script_listeners.get(threading.get_ident()):
        listener()
    return _SCRIPT_CALLS[type(script)](script, *args, **kwargs)


@contextmanager
def _before_scripts(listener: Callable[[], None]) -> Iterator[None]:
    """Neither a function mode nor the profile hook is told of a call to TorchScript."""
    with _script_lock:
        _script_listeners[threading.get_ident()] = listener
        for kind in _SCRIPT_CALLS:
            kind.__call__ = _call_script
    try:
        yield
    finally:
        with _script_lock:
            del _script_listeners[threading.get_ident()]
            for kind, call in () if _script_listeners else _SCRIPT_CALLS.items():
                kind.__call__ = call


class EscapeHandler(Protocol):
    def is_at_work(self) -> bool: ...

    def held(self, *, newest_only: bool) -> list[Backing]: ...

    def settle(self) -> None: ...

    def stop_deferring(self, reason: str) -> None: ...


class EscapeDetector:
    """Notices when a loader is about to run code that torch's modes do not see.

    Another thread or a native extension would find pending copies missing, and deferred tensors
    without memory. Python's profile hook tells of such a call before it is made.

    The hook slows all Python down. With `samples`, it is on only for the first tensor of each
    kind, such as one expert's `up_proj`, until it finds something.
    """

    def __init__(self, handler: EscapeHandler, samples: bool) -> None:
        self._handler, self._samples = handler, samples
        self._has_found = False
        self._first_of_kind: dict[str, str] = {}
        self._is_on: dict[int, bool] = {}
        """For each thread on which it is posted."""

    @contextmanager
    def posted(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._is_on:
            yield
        elif sys.getprofile() is not None:  # A thread has only one such hook.
            self._handler.stop_deferring("a loader runs under a profiler")
            yield
        else:
            self._is_on[thread] = not self._samples
            sys.setprofile(None if self._samples else self._see)
            try:
                with _before_scripts(self._before_an_extension):
                    yield
            finally:
                sys.setprofile(None)
                del self._is_on[thread]

    def turn_to(self, name: str) -> None:
        """Loaders are now at work on this tensor."""
        if self._samples and not self._has_found:
            wanted = self._first_of_kind.setdefault(name.translate(_NO_DIGITS), name) == name
            if self._is_on.get(thread := threading.get_ident(), wanted) != wanted:
                self._is_on[thread] = wanted
                sys.setprofile(self._see if wanted else None)

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name, module = function.__name__, function.__module__
            if name in _EXPORTS or (module and module.partition(".")[0] not in _HARMLESS_PACKAGES):
                self._before_an_extension()
            elif name in _THREAD_STARTS or (type(function.__self__), name) in _SIGNALS:
                self._before_a_thread()
            elif name == "_make_subclass" and frame.f_code is not _NEW_PARAMETER:
                views = [view() for backing in self._held() for view in backing.tensors]
                self._before_a_subclass(views)
        elif event == "call":
            if (code := frame.f_code) is _NOTIFY:
                self._before_a_thread()
            elif code is _NEW_PARAMETER:
                self._before_a_subclass([frame.f_locals["data"]])

    def _held(self) -> list[Backing]:
        """The hook is not told the arguments. An engine may hold the whole checkpoint."""
        return self._handler.held(newest_only=self._samples)

    def _before_an_extension(self) -> None:
        if not self._handler.is_at_work():
            self._has_found = True
            self._handler.settle()
            for backing in self._held():
                backing.fed.computed_on = True
                backing.load("a loader calls an extension")

    def _before_a_thread(self) -> None:
        if not self._handler.is_at_work():
            self._has_found = True
            self._handler.stop_deferring(ON_A_THREAD)
            for backing in self._held():
                backing.load(ON_A_THREAD)

    def _before_a_subclass(self, candidates: list[Any]) -> None:
        """torch gives another class only to a tensor that has none of its own."""
        for tensor in candidates:
            if type(tensor) is Deferred:
                self._has_found = True
                make_ordinary(tensor, "a loader makes a parameter of its tensor")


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


class CallHandler(Protocol):
    def expose(self, tensor: torch.Tensor) -> None: ...

    def copy(self, target: torch.Tensor, source: Deferred, is_watched: bool) -> bool: ...

    def run(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], is_watched: bool
    ) -> Any: ...


class CallWatcher(TorchFunctionMode):
    def __init__(self, handler: CallHandler) -> None:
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

    def __init__(self, handler: CallHandler, is_watched: bool) -> None:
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
