"""The server's log, on standard error."""

import sys
import time
from contextlib import suppress

from shardload.loader.core.errors import printable, quote
from shardload.loader.core.report import LoadReport
from shardload.serving.server.settings import Weights


def log(text: str) -> None:
    """One line, without secrets. A closed log must not fail a request."""
    with suppress(OSError):
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        print(f"{stamp} {printable(text)}", file=sys.stderr, flush=True)


def log_load(verb: str, weights: Weights, fingerprint: str, report: LoadReport) -> None:
    log(
        f"{verb} {describe(weights)} in {report.total_seconds:.2f} s; "
        f"rank 0 of {report.ranks} read {report.bytes_read:,} bytes; "
        f"the fingerprint is {fingerprint}"
    )


def describe(weights: Weights) -> str:
    shown = weights.shown
    revision = f" at {quote(shown['revision'])}" if shown["revision"] else ""
    adapters = ", ".join(map(quote, shown["adapters"])) or "no adapter"
    return f"{quote(shown['source'])}{revision} with {adapters}"
