"""`torch.cuda` for the CPU. Within `FakeCuda`, every move goes through the real ring.

A side stream is a thread that runs its work late. One may be stalled: it then runs only what
somebody is waiting for, which is the worst that CUDA allows. Each wait is known by the line that
asks for it, so a test can take out any one. The default stream is the calling thread itself.
"""

import ctypes
import functools
import queue
import random
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardload.loader.transfer import moving
from shardload.loader.transfer.cuda import launcher, ring, runtime

CPU = torch.device("cpu")
STREAMS = ("caller", "copies", "kernels")
TIMEOUT_SECONDS = 120
RELEASED = 0xEE
_PYTHON = torch._C.DispatchKey.Python


class Event:
    def __init__(self, cuda, enable_timing=False, blocking=False):
        self._cuda, self._timed, self._passed = cuda, enable_timing, threading.Event()

    def record(self, stream):
        self._stream, self._position = stream, stream.put(self._fire)

    def synchronize(self):
        if self._cuda.keeps_wait():
            self.block()

    def block(self):
        self._stream.demand(self._position)
        assert self._passed.wait(TIMEOUT_SECONDS), "deadlock"

    def elapsed_time(self, end_event):
        assert all(event._timed and event._passed.is_set() for event in (self, end_event))
        return (end_event._time - self._time) * 1000

    def _fire(self):
        self._time = time.perf_counter()
        self._passed.set()


class DefaultStream:
    device = CPU

    def __init__(self, cuda):
        self._cuda = cuda

    def wait_event(self, event):
        if self._cuda.keeps_wait():
            self.put(event.block)

    def put(self, item):
        item()

    submit = put

    def demand(self, position):
        pass


class LateStream(DefaultStream):
    def __init__(self, cuda, name, seed):
        self._cuda, self.name, self.unfinished = cuda, name, []
        self.blocks = 0
        """How often `torch.cuda.stream` has chosen it."""
        self._random = random.Random(f"{seed} {name}")
        self._queue, self._change = queue.SimpleQueue(), threading.Condition()
        self._queued = self._demanded = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, work):
        def run():
            with torch.inference_mode():
                work()
            self.unfinished.remove(work)

        self.unfinished.append(work)
        self.put(run)

    def sees(self, tensors):
        """Copies of the tensors, made after all that is queued here."""
        seen = []
        self.submit(lambda: seen.extend(tensor.clone() for tensor in tensors))
        (event := Event(self._cuda)).record(self)
        event.block()
        return seen

    def put(self, item):
        with self._change:
            self._queued += 1
            self._queue.put((self._queued, item))
            return self._queued

    def demand(self, position):
        with self._change:
            self._demanded = max(self._demanded, position)
            self._change.notify()

    def close(self):
        self.demand(self.put(None))
        self._thread.join()

    def _serve(self):
        while (entry := self._queue.get())[1]:
            position, item = entry
            if self.name == self._cuda.stalled:
                with self._change:
                    while self._demanded < position:
                        self._change.wait()
            elif self._random.random() < 0.3:
                time.sleep(self._random.random() * 0.002)
            try:
                item()
            except Exception as error:
                self._cuda.errors.append(error)


class _Queueing(TorchDispatchMode):
    """Hands copies to a stream. Views are made at once, in sight of the caller's modes."""

    def __init__(self, cuda, stream):
        super().__init__()
        self._cuda, self._stream = cuda, stream
        is_hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
        self._as_before = torch._C._DisableTorchDispatch if is_hidden else nullcontext

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Importing it takes seconds.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten.copy_.default:
            assert operation.is_view, f"{operation} on a side stream"
            with self._as_before():
                return operation(*args, **kwargs or {})
        target, source, *non_blocking = args
        if self._cuda.is_pinned(source):
            assert any(non_blocking), "the calling thread waits for a copy"
            self._cuda.bytes_from_pinned += source.nbytes
        self._stream.submit(lambda: self._cuda.copy(target, source))
        return target


class FakeCuda:
    """With `late_caller`, the current stream is a late one too. It gets work by `submit`."""

    def __init__(
        self, size=32 << 10, triton=None, *, seed=0, stalled=None, without=None, late_caller=False
    ):
        self.stalled, self.waits, self.errors, self.adopted = stalled, set(), [], set()
        self.pinned, self.most_pinned, self.bytes_from_pinned = {}, 0, 0
        self.refuses_to_pin = False
        self.before_work = lambda stream: None
        self._size, self._triton, self._without = size, triton or without_triton(), without
        self._thread, self._busy = threading.local(), threading.RLock()
        self.streams = {name: LateStream(self, name, seed) for name in STREAMS}
        self._default = self.streams["caller"] if late_caller else DefaultStream(self)

    def __enter__(self):
        faked = "stream current_stream set_device cudart"
        gpu = SimpleNamespace(link=lambda: "threads", near_cpus=set)
        patches = [
            mock.patch.multiple(
                torch.cuda,
                **{name: getattr(self, name) for name in faked.split()},
                Event=_as_class(functools.partial(Event, self)),
                Stream=_as_class(self._new_stream),
                device=lambda device: nullcontext(),
                mem_get_info=lambda device: (1 << 30, 1 << 30),
                memory_reserved=lambda device: 0,
                memory_allocated=lambda device: 0,
            ),
            mock.patch.object(moving, "RING_DEVICE", "cpu"),
            mock.patch.object(runtime, "find_gpu", lambda device: gpu),
            mock.patch.object(ring, "ring_bytes", lambda: self._size),
            mock.patch.object(ring, "launcher_for", lambda device: self._triton),
            mock.patch.object(launcher, "_launch", functools.partial(self._run, launcher._launch)),
        ]
        if self._without:  # The staging may then be freed during a copy, which must not crash.
            patches.append(
                mock.patch.object(
                    torch.UntypedStorage,
                    "resize_",
                    self._between_copies(torch.UntypedStorage.resize_),
                )
            )
        self._patches = ExitStack()
        for patch in patches:
            self._patches.enter_context(patch)
        return self

    def __exit__(self, *_):
        with self._patches:
            for stream in self.streams.values():
                stream.close()
        assert not self.errors and not self.pinned

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.items())

    def copy(self, target, source):
        with self._busy:
            assert all(t.untyped_storage().nbytes() for t in (target, source)), "used after its end"
            target.copy_(source)

    def keeps_wait(self):
        frame = sys._getframe(2)
        while frame.f_code.co_filename == runtime.__file__:
            frame = frame.f_back
        wait = f"{frame.f_code.co_name}, line {frame.f_lineno}"
        self.waits.add(wait)
        return wait != self._without

    def _new_stream(self, device):
        """From a pool, as in torch. A ring asks for that of the copies first."""
        self._thread.made = getattr(self._thread, "made", 0) + 1
        return self.streams["copies" if self._thread.made % 2 else "kernels"]

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        with ExitStack() as stack:
            stack.callback(setattr, self._thread, "stream", before)
            if isinstance(stream, LateStream):
                stream.blocks += 1
                stream.put(lambda: self.before_work(stream.name))
                stack.enter_context(_Queueing(self, stream))
                for key in (_PYTHON, torch._C.DispatchKey.PythonTLSSnapshot):  # If modes are off.
                    stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            yield

    def set_device(self, device):
        self.adopted.add(threading.current_thread())

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)

    def _pin(self, address, size, flags):
        assert threading.current_thread() in self.adopted, "it would make a context on GPU 0"
        if self.refuses_to_pin:
            return 801
        self.pinned[address] = size
        self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))
        return 0

    def _unpin(self, address):
        ctypes.memset(address, RELEASED, self.pinned.pop(address))
        return 0

    def _between_copies(self, function):
        def locked(*arguments):
            with self._busy:
                return function(*arguments)

        return locked

    def _run(self, launch, function, kernel, programs, *arguments):
        """Triton launches on the current stream."""

        def work():
            with self._busy:  # Its interpreter keeps its state in globals.
                launch(function, kernel, programs, *arguments)

        self.current_stream().submit(work) if programs else work()


def _as_class(make):
    """Modules that are imported meanwhile may use it in annotations."""
    return type("Fake", (), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


def without_triton():
    triton = launcher.Launcher(CPU)
    triton.failure = "there is no GPU"
    return triton
