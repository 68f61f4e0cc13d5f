"""The program that holds the verbs, and turns their errors into one message."""

import atexit
import gc
import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from shardload.cli import flags, output, signals, verbs
from shardload.cli.ranks import exit_if_a_rank_is_gone, exit_with
from shardload.loader.core.errors import CheckpointError


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        # Boxes would leave the help of a flag a third of the line, and give switches a type.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for verb in pkgutil.iter_modules(verbs.__path__):
        module = importlib.import_module(f"{verbs.__name__}.{verb.name}")
        app.command(verb.name)(flags.with_groups(module.command))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        output.say(f"shardload {metadata.version('shardload')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """A tensor-parallel checkpoint loader for inference."""


def main() -> None:
    signals.leave_pid_1()
    output.configure()
    # Else the exit would search all modules for garbage. Triton would report its objects as leaks.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    try:
        build_app()(prog_name="shardload")
    except CheckpointError as error:
        exit_with(error)
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(error, torch.OutOfMemoryError):
            exit_if_a_rank_is_gone()
            raise
        exit_with(
            CheckpointError(
                "the GPU is full; free some memory, ask for fewer tokens, or raise --tp"
            )
        )
