"""Real ranks that all tests share, because starting them costs more than most tests."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from shardload import ParallelGroup

WORLD = 4
TIMEOUT_SECONDS = 300


def forking_context():
    """Its processes start with torch imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shardload.parallel.pretrained", "transformers.modeling_utils"])
    return context


class RankPool:
    def __init__(self, world=WORLD):
        self._world = world
        self._context = forking_context()
        self._workers = []

    def run(self, size, function, *args, **kwargs):
        """The results of a module-level `function(group, ...)` on `size` ranks, in rank order."""
        outcomes = self.attempt(size, function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                self.close()  # The others may be left in the middle of a collective.
                raise outcome
        return outcomes

    def attempt(self, size, function, *args, **kwargs):
        """Like `run`, but a rank's exception is its result."""
        if not self._workers:
            self._start()
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((size, function, args, kwargs)))
            return [_receive(pipe) for pipe in pipes]
        except BaseException:
            self.close()
            raise

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self._world):
            ours, theirs = self._context.Pipe()
            arguments = (rank, self._world, self._store.port, theirs)
            process = self._context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _receive(pipe):
    if not pipe.poll(TIMEOUT_SECONDS):
        raise TimeoutError("a rank did not answer")
    return pickle.loads(pipe.recv_bytes())


def _serve(rank, world, port, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS / 2)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    groups = {n: dist.new_group(list(range(n)), timeout=timeout) for n in range(1, world + 1)}
    while True:
        request = pipe.recv_bytes()
        try:
            size, function, args, kwargs = pickle.loads(request)
            group = ParallelGroup.from_process_group(groups[size])
            answer = pickle.dumps(function(group, *args, **kwargs))
        except Exception as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            answer = pickle.dumps(error)
        pipe.send_bytes(answer)
