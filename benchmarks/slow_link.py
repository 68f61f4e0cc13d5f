"""A loopback proxy that is as slow as an object store: a late first byte, and a capped rate."""

import fcntl
import multiprocessing
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import Synchronized

_STEP_BYTES = 1 << 20


@contextmanager
def slow_link(
    endpoint: str, latency: float, rate: float
) -> Iterator[tuple[str, Callable[[], int]]]:
    """Its endpoint, and a count of the bytes that it has sent to clients."""
    context = multiprocessing.get_context("fork")
    sent, port = context.Value("q"), int(endpoint.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_serve, args=(listener, port, latency, rate, sent))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", lambda: sent.value
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, *settings: object) -> None:
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], *settings)).start()


def _relay(
    client: socket.socket, port: int, latency: float, rate: float, sent: Synchronized
) -> None:
    """For requests without a body. Answers pass through a pipe, which spares copying them."""
    drain, fill = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(fill, fcntl.F_SETPIPE_SZ, _STEP_BYTES)
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        ready = select.poll()  # `select` takes no descriptor past 1,023.
        for side in client, server:
            ready.register(side, select.POLLIN)
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        due = 0.0
        while True:
            if client.fileno() in dict(ready.poll()):
                if not (request := client.recv(1 << 16)):
                    break
                due = time.monotonic() + latency
                server.sendall(request)
                continue
            time.sleep(max(0, due - time.monotonic()))
            if not (count := os.splice(server.fileno(), fill, _STEP_BYTES)):
                break
            due += count / rate
            with sent.get_lock():
                sent.value += count
            while count:
                count -= os.splice(drain, client.fileno(), count)
    os.close(drain)
    os.close(fill)
