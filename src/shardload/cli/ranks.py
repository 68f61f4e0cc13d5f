"""Starting the ranks of a verb, and ending them with one message."""

import importlib
import os
import runpy
import signal
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any, NoReturn

import typer

from shardload.cli import output
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.host import is_forked_rank, local_rank, usable_cores
from shardload.loader.core.interpreter import kept_for_good
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.storage.paths import is_address

_MESSAGE_WAIT = timedelta(seconds=10)
_SHARED_MODULES = (
    "shardload.cli.forking",
    "shardload.parallel.pretrained",
    "shardload.parallel.models.decoder",
    "shardload.serving.generation",
)


def start_ranks(tp: int | None, source: str, read_ahead: bool, **options: Any) -> None:
    """Return in a process that is one of `tp` ranks. In any other, run them and exit.

    The other arguments are those that the ranks will give to `open_on_all_ranks`.
    """
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        if tp is not None and str(tp) != os.environ["WORLD_SIZE"]:
            raise UsageError(
                f"--tp is {tp}, but torchrun started {os.environ['WORLD_SIZE']} ranks; drop --tp"
            )
    elif tp is not None and tp > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # OpenMP reads it once, when torch is imported.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // tp)))
        with _reading_local_files(source, options) if read_ahead else nullcontext():
            _import_for_all_ranks()
        from shardload.cli.forking import run_forked

        # Each rank runs the command line from its start, as under torchrun.
        raise typer.Exit(run_forked(lambda: runpy.run_module("shardload"), tp))


def _reading_local_files(source: str, options: dict[str, Any]) -> AbstractContextManager[object]:
    """Servers are left to the ranks: a client's connections and threads do not survive a fork."""
    from shardload.loader.storage.prefetch import Prefetch

    if not is_address(source):
        # The ranks open the source too, and report what is wrong with it.
        with suppress(CheckpointError), warnings.catch_warnings(action="ignore"):
            options = options | {"local_files_only": True, "config": None}  # It may be an address.
            return Prefetch().add_checkpoint(open_checkpoint(source, **options))
    return nullcontext()


def _import_for_all_ranks() -> None:
    """Nothing here may start CUDA, as even `torch.cuda.is_available` does: a fork cannot use it."""
    with kept_for_good():  # Else each rank's collector would walk, and so copy, these objects.
        for module in _SHARED_MODULES:
            importlib.import_module(module)


def exit_if_a_rank_is_gone() -> None:
    """For the error of a collective, whose traceback would only hide that."""
    if lost := _lost_ranks():
        from shardload.loader.ranks.heartbeat import ended

        exit_with(CheckpointError("\n".join(map(ended, lost))))


def _lost_ranks() -> list[int]:
    world = sys.modules.get("shardload.parallel.world")
    return list(world.lost_ranks()) if world else []


def exit_with(error: CheckpointError) -> NoReturn:
    if is_forked_rank() and _lost_ranks():
        _outlive_first_rank()  # That rank has said why, or else the launcher will.
    _report_once(error)
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_initialized():
        from shardload.parallel.world import abort_world

        abort_world()  # The exit hook would first wait for the collectives that this rank queued.
    sys.exit(1)


def _report_once(error: CheckpointError) -> None:
    """Print one message for the whole job, though every rank has an error."""
    message = f"error: {error}"
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        # Before the ranks meet, only arguments have been read, and those are the same for all.
        if not local_rank():
            output.log(message)
        else:
            _outlive_first_rank()
        return
    if not dist.is_torchelastic_launched():  # Each rank may have a log of its own.
        output.log(message)
        return
    store = dist.group.WORLD.get_group_store()
    with suppress(dist.DistError):
        if store.add("shardload/errors", 1) > 1:
            # torchrun ends all ranks when one exits, perhaps before the message is out.
            store.wait(["shardload/reported"], _MESSAGE_WAIT)
            return
    output.log(message)
    with suppress(dist.DistError):
        store.set("shardload/reported", "")


def _outlive_first_rank() -> None:
    """torchrun's SIGTERM ends this wait, once the rank that prints the message has exited."""
    signal.sigtimedwait([], _MESSAGE_WAIT.total_seconds())
