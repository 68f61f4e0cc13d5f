"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardload.loader.core.errors import quote
from shardload.serving.server.answers import Answer
from shardload.serving.server.log import log
from shardload.serving.server.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    ReloadRequest,
)
from shardload.serving.server.service import Service
from shardload.serving.server.settings import host_name, is_loopback


def build_app(service: Service, silent_ranks: Callable[[], list[int]]) -> FastAPI:
    settings, metrics = service.settings, service.metrics

    async def require_own_host(http: Request) -> None:
        """Any web page can have a browser post here, or point its own name at this address."""
        # A health probe names the address that it connects to, which no page can point elsewhere.
        reached = ("Host", http.scope["server"][0])
        for header in ("Origin",) if settings.any_host else ("Host", "Origin"):
            for value in http.headers.getlist(header):
                name = host_name(value)
                if not (is_loopback(name) or name in settings.hosts or (header, name) == reached):
                    message = (
                        f"the {header} {quote(value)} is not this server's; "
                        "to accept it, start the server with --allow-host NAME"
                    )
                    raise ApiError(403, "host_not_allowed", message)

    app = FastAPI(openapi_url=None, dependencies=[Depends(require_own_host)])
    watchers: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "shardload",
        "max_model_len": service.context,
    }

    def require_model(name: str | None) -> None:
        if name not in (None, settings.name):
            message = f"there is no model {quote(name)}; this server has {quote(settings.name)}"
            raise ApiError(404, "model_not_found", message, "model")

    def on_leaving(http: Request, cancel: Callable[[], None]) -> None:
        watchers.add(watcher := asyncio.create_task(_cancel_on_leaving(http, cancel)))
        watcher.add_done_callback(watchers.discard)

    async def generate(http: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        _require_key(http, settings.api_key)
        request = kind.parse(await _read_body(http, settings.limits.max_body_bytes))
        require_model(request.model)
        running = await service.start(request)
        on_leaving(http, running.cancel)
        answer = Answer(running, request, settings.name)
        if not request.stream:
            return _json(await answer.whole())
        events = answer.events(request.stream_options.include_usage)
        return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        return await generate(http, CompletionRequest)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await generate(http, ChatRequest)

    @app.get("/v1/models")
    async def list_models(http: Request) -> Response:
        _require_key(http, settings.api_key)
        return _json({"object": "list", "data": [{**card, **service.served}]})

    @app.get("/v1/models/{name:path}")
    async def describe_model(http: Request, name: str) -> Response:
        _require_key(http, settings.api_key)
        require_model(name)
        return _json({**card, **service.served})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.failure or (silent := silent_ranks()):
            raise ApiError(503, "unavailable", service.failure or f"ranks {silent} do not answer")
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def require_admin(http: Request) -> None:
        if not settings.admin_key:
            message = "reloading is off; start the server with SHARDLOAD_ADMIN_KEY set"
            raise ApiError(404, "not_found", message)
        _require_key(http, settings.admin_key)

    def reload_status(code: int = 200) -> Response:
        last = service.last_reload
        return _json(
            {**(last.status if last else {"state": "none"}), "serving": service.served}, code
        )

    @app.post("/admin/reload")
    async def reload(http: Request) -> Response:
        require_admin(http)
        request = ReloadRequest.parse(await _read_body(http, settings.limits.max_body_bytes))
        started = service.start_reload(request)
        if not request.wait:
            return reload_status(202)
        on_leaving(http, lambda: started.cancel("its client has left"))
        await started.over.wait()
        if started.error:
            raise started.error
        return _json({**service.served, **started.result})

    @app.get("/admin/reload")
    async def show_reload(http: Request) -> Response:
        require_admin(http)
        return reload_status()

    @app.delete("/admin/reload")
    async def cancel_reload(http: Request) -> Response:
        require_admin(http)
        if last := service.last_reload:
            last.cancel("DELETE was sent")
            await last.over.wait()
        return reload_status()

    async def answer_error(http: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {http.method} {quote(http.scope['path'])}"
            headers, error = error.headers, ApiError(error.status_code, "no_such_route", message)
        elif not isinstance(error, ApiError):
            error = ApiError(500, "internal_error", "the server failed; its log has the cause")
        if error.status == 401:
            headers = {"WWW-Authenticate": "Bearer"}
        # Not the message, which may quote a prompt.
        log(f"{http.method} {quote(http.scope['path'])} got {error.status} {error.code}")
        metrics.errors.labels(error.status).inc()
        return _json(error.body, error.status, headers)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_error)
    return app


def _json(value: object, status: int = 200, headers: Any = None) -> Response:
    # Escaped to ASCII: a path may hold bytes that are not UTF-8.
    return Response(json.dumps(value), status, headers, "application/json")


def _require_key(http: Request, key: str | None) -> None:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    sent = given.strip().encode("latin-1")
    if key and not (
        scheme.lower() == "bearer"
        and hmac.compare_digest(sent, key.encode(errors="surrogateescape"))
    ):
        message = "the key is missing or wrong; send the header 'Authorization: Bearer KEY'"
        raise ApiError(401, "invalid_api_key", message)


async def _read_body(http: Request, limit: int) -> bytes:
    too_large = ApiError(413, "request_too_large", f"a request may have {limit:,} bytes at most")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "invalid_json", "the request was cut off") from None
    return bytes(body)


async def _cancel_on_leaving(http: Request, cancel: Callable[[], None]) -> None:
    """The server also reports a disconnect once the answer is complete, so this always ends."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    cancel()
