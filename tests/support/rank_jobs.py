"""Real ranks with no launcher, for one test, which may kill them."""

import multiprocessing
import os

import torch
import torch.distributed as dist

import shardload
from rank_pool import TIMEOUT_SECONDS, forking_context
from shardload.loader.ranks import agreement, heartbeat


def be_rank(variables, pipe, function, arguments):
    os.environ.update(variables)
    torch.set_num_threads(1)
    heartbeat.BEAT_SECONDS, agreement._FAREWELL_SECONDS = 0.05, 0  # Rank 0 does not host the store.
    try:
        result = function(int(variables["RANK"]), *arguments)
    except shardload.CheckpointError as error:
        result = str(error)
    pipe.send(result.tolist() if isinstance(result, torch.Tensor) else result)


def jobs():
    """Starts ranks that meet in one store, and returns the results of all but rank 1."""
    store, processes = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []

    def run(size, function, *arguments, restarts=(), **variables):
        variables |= {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": "lo"}
        pipes = []
        for rank in range(size):
            own = {name: str(value) for name, value in (variables | {"RANK": rank}).items()}
            if restarts:
                own["TORCHELASTIC_RESTART_COUNT"] = str(restarts[rank])
            ours, theirs = multiprocessing.Pipe()
            request = (own, theirs, function, arguments)
            processes.append(forking_context().Process(target=be_rank, args=request, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        waited = pipes[:1] + pipes[2:]
        assert all(pipe.poll(TIMEOUT_SECONDS) for pipe in waited)
        results = [pipe.recv() for pipe in waited]
        return results

    run.processes = processes
    yield run
    for process in processes:
        process.kill()
        process.join()
