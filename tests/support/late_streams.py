"""The pipeline's `Runtime`, made of threads that run their work late. The device is the CPU.

A stream may be stalled: it then runs only what somebody is waiting for, which is the worst that
CUDA allows. Each wait is known by the line that asks for it, so a test can take out any one.
"""

import queue
import random
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import torch

from shardload.loader.engine.reading import Reading
from shardload.loader.transfer.cuda.launcher import Launcher
from shardload.loader.transfer.cuda.ring import Ring
from shardload.loader.transfer.cuda.ring_transfer import RingTransfer

STREAMS = ("caller", "copies", "kernels")
TIMEOUT_SECONDS = 120
RELEASED = 0xEE


class LateEvent:
    def __init__(self, stream, timed):
        self.stream, self.position, self.timed = stream, stream.queued + 1, timed
        self.passed, self.time = threading.Event(), None

    def synchronize(self):
        if self.stream.runtime.keeps_wait():
            self.block()

    def block(self):
        self.stream.demand(self.position)
        assert self.passed.wait(TIMEOUT_SECONDS), "deadlock"

    def elapsed_time(self, end_event):
        assert all(event.timed and event.passed.is_set() for event in (self, end_event))
        return (end_event.time - self.time) * 1000

    def fire(self):
        self.time = time.perf_counter()
        self.passed.set()


class LateStream:
    def __init__(self, runtime, name, seed):
        self.runtime, self.name, self.queued, self.submitted = runtime, name, 0, 0
        self.unfinished = []
        self._random = random.Random(f"{seed} {name}")
        self._queue, self._demanded, self._change = queue.SimpleQueue(), 0, threading.Condition()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, work):
        def run():
            self.runtime.before_work(self.name)
            with torch.inference_mode():
                work()
            self.unfinished.remove(work)

        self.submitted += 1
        self.unfinished.append(work)
        self._put(run)

    def record(self, timed=False):
        event = LateEvent(self, timed)
        self._put(event.fire)
        return event

    def wait(self, event):
        if self.runtime.keeps_wait():
            self._put(event.block)

    def demand(self, position):
        with self._change:
            self._demanded = max(self._demanded, position)
            self._change.notify()

    def close(self):
        self._put(None)
        self.demand(self.queued)
        self._thread.join()

    def _put(self, item):
        self.queued += 1
        self._queue.put((self.queued, item))

    def _serve(self):
        while (entry := self._queue.get())[1]:
            position, item = entry
            if self.name == self.runtime.stalled:
                with self._change:
                    while self._demanded < position:
                        self._change.wait()
            elif self._random.random() < 0.3:
                time.sleep(self._random.random() * 0.002)
            try:
                item()
            except Exception as error:
                self.runtime.errors.append(error)


class LateRuntime:
    device, link = torch.device("cpu"), "threads"

    def __init__(self, seed=0, stalled=None, without=None):
        self.stalled, self._without = stalled, without
        self.waits, self.errors, self.adopted = set(), [], set()
        self.pinned_bytes = self.most_pinned = 0
        self.before_work = lambda stream: None
        self._lock = threading.Lock()
        self.streams = {name: LateStream(self, name, seed) for name in STREAMS}
        self._unused = [self.streams["copies"], self.streams["kernels"]]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in self.streams.values():
            stream.close()
        assert not self.errors

    def new_stream(self):
        return self._unused.pop(0)

    def current_stream(self):
        return self.streams["caller"]

    def free_bytes(self):
        return 1 << 30

    def near_cpus(self, threads):
        return set()

    def move_thread_near(self):
        pass

    def adopt_thread(self):
        self.adopted.add(threading.current_thread())

    @contextmanager
    def pinned(self, memory):
        assert threading.current_thread() in self.adopted
        self._count_pinned(memory.nbytes)
        try:
            yield True
        finally:
            self._count_pinned(-memory.nbytes)
            memory.fill_(RELEASED)

    def ring(self, size, launcher=None):
        return Ring(self, launcher or without_triton(), size)

    @contextmanager
    def transfer(self, size, launcher=None, advance=lambda _: None):
        reading = Reading()
        with self.ring(size, launcher) as ring, RingTransfer(ring, reading, advance) as transfer:
            yield transfer
        reading.judge()

    def as_the_caller_sees(self, tensors):
        seen, caller = [], self.current_stream()
        caller.submit(lambda: seen.extend(tensor.clone() for tensor in tensors))
        caller.record().block()
        return seen

    def keeps_wait(self):
        frame = sys._getframe(2)
        wait = f"{frame.f_code.co_name}, line {frame.f_lineno}"
        self.waits.add(wait)
        return wait != self._without

    def _count_pinned(self, change):
        with self._lock:
            self.pinned_bytes += change
            self.most_pinned = max(self.most_pinned, self.pinned_bytes)


class CallingThread:
    """As the caller's stream: torch's operations on a CPU run at once, on this thread."""

    def __init__(self, stream):
        self.record = stream.record

    def submit(self, work):
        work()

    def wait(self, event):
        event.block()


def without_triton():
    launcher = Launcher(torch.device("cpu"))
    launcher.failure = "there is no GPU"
    return launcher


@contextmanager
def through_the_ring(size=32 << 10, launcher=None):
    """Every move in the block goes through the pipeline."""

    @contextmanager
    def prepare_ring(*_):
        with LateRuntime() as runtime, runtime.ring(size, launcher) as ring:
            runtime.current_stream = lambda: CallingThread(runtime.streams["caller"])
            yield ring

    with (
        mock.patch("shardload.loader.transfer.moving.prepare_ring", prepare_ring),
        mock.patch("shardload.loader.transfer.selftest.prepare_ring", prepare_ring),
    ):
        yield
