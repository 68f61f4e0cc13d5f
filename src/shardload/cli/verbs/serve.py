"""shardload serve"""

import importlib.util
import os
import socket
from typing import Annotated

import typer

from shardload.cli import flags, output
from shardload.cli.loading import load_with_progress, open_adapters_on_all_ranks, open_on_all_ranks
from shardload.cli.ranks import start_ranks
from shardload.loader.core.errors import UsageError, quote, redacted
from shardload.serving.server.settings import (
    Limits,
    ServerSettings,
    Weights,
    host_name,
    is_loopback,
)


def command(
    source: flags.Source,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A name under which clients reach the server, such as a proxy's."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", "--served-model-name", metavar="NAME", help="The model's name, if not SOURCE."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="A folder or Hub id, if SOURCE's tokenizer is not wanted."
        ),
    ] = None,
    cache_tokens: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=2**30, help="The size of the KV cache, for all requests."
        ),
    ] = Limits.cache_tokens,
    max_context: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="The most tokens of a prompt and its answer."),
    ] = Limits.max_context,
    max_batch: Annotated[
        int, typer.Option(metavar="N", min=1, max=512, help="The most requests that run at once.")
    ] = Limits.max_batch,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="The most requests that wait besides.")
    ] = Limits.max_queue,
    max_body_bytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="The size of the largest request.")
    ] = Limits.max_body_bytes,
    drain_seconds: Annotated[
        float,
        typer.Option(
            metavar="S", min=0, help="How long SIGTERM or a reload waits for open requests."
        ),
    ] = Limits.drain_seconds,
    reload_timeout: Annotated[
        float, typer.Option(metavar="S", min=1, help="How long a reload may take.")
    ] = Limits.reload_timeout,
    generation_config: flags.GenerationConfig = None,
    *,
    loading: flags.Loading,
    opening: flags.Opening,
    as_json: flags.Json = False,
) -> None:
    """Serve a model over OpenAI's API.

    SHARDLOAD_API_KEY guards /v1. SHARDLOAD_ADMIN_KEY turns /admin/reload on, and guards it.
    """
    _require_extra()
    # torchrun would kill the ranks 30 seconds into a longer drain.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", f"{min(drain_seconds, 1e6) + 5:.0f}")
    start_ranks(loading.tp, source, not loading.adapter, **opening.options)
    listener = _bind(host, port) if output.is_first_rank() else None
    settings = ServerSettings(
        name or redacted(source),
        Weights(source, loading.adapter or (), opening.options),
        Limits(
            cache_tokens,
            max_context,
            max_batch,
            max_queue,
            max_body_bytes,
            drain_seconds,
            reload_timeout,
        ),
        tokenizer,
        api_key=os.environ.get("SHARDLOAD_API_KEY", "").strip(),
        admin_key=os.environ.get("SHARDLOAD_ADMIN_KEY", "").strip(),
        generation_config=generation_config,
        hosts={host_name(each) for each in (host, *(allow_host or ()))} - {"", "0.0.0.0", "::"},
        # On a network, the names of the machine are not known.
        any_host=not (allow_host or (listener and is_loopback(listener.getsockname()[0]))),
    )
    checkpoint = open_on_all_ranks(source, opening, loading)
    from shardload.parallel.group import ParallelGroup
    from shardload.serving.server.run import prepare_to_serve, serve

    adapters = open_adapters_on_all_ranks(loading)
    vocabulary = prepare_to_serve(
        checkpoint, adapters, settings, ParallelGroup.from_env(loading.device)
    )
    model = load_with_progress(checkpoint, loading, adapters)

    def announce() -> None:
        assert listener is not None
        address, number = listener.getsockname()[:2]
        url = f"http://[{address}]:{number}" if ":" in address else f"http://{address}:{number}"
        seconds = model.load_report.total_seconds
        output.log(f"Serving {settings.name} on {url} (loaded in {seconds:.2f} s)")
        if as_json:
            output.say_json({"model": settings.name, "url": url})

    raise typer.Exit(serve(model, vocabulary, settings, listener, announce))


def _require_extra() -> None:
    needed = ("fastapi", "uvicorn", "prometheus_client")
    if missing := [module for module in needed if importlib.util.find_spec(module) is None]:
        raise UsageError(
            f"the server needs {', '.join(missing)}; install shardload with its extra: "
            "in its clone, pip install '.[serving]'"
        )


def _bind(host: str, port: int) -> socket.socket:
    """Before the load, so that a port in use is known at once. It listens only after the load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {quote(host)}, port {port}: {error}; choose another --host or --port"
        ) from None
    return listener
