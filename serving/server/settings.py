"""What the user chooses about a server. The command line imports this, so it stays light."""

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from shardload.loader.core.errors import redacted


@dataclass(frozen=True, repr=False)
class Weights:
    """What is served, in the words of `reload`. It travels to the other ranks as JSON."""

    source: str
    adapters: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shown(self) -> dict[str, Any]:
        """For answers and the log. An address may carry a password or a signature."""
        return {
            "source": redacted(self.source),
            "revision": self.options.get("revision"),
            "adapters": [redacted(adapter) for adapter in self.adapters],
        }


@dataclass(frozen=True)
class Limits:
    cache_tokens: int = 32768
    max_context: int | None = None
    max_batch: int = 64
    max_queue: int = 256
    max_body_bytes: int = 2_000_000
    drain_seconds: float = 25.0
    """torchrun kills the ranks 30 seconds after it has passed a signal on."""
    reload_timeout: float = 1800.0


@dataclass(frozen=True)
class ServerSettings:
    name: str
    weights: Weights
    limits: Limits
    tokenizer: str | None
    """Where the tokenizer is, if not beside the weights."""
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)
    generation_config: bool | None = None
    """As for `generate`."""
    hosts: Collection[str] = ()
    """The names, besides this machine's loopback, that a request may have as its Host or Origin."""
    any_host: bool = False
    """Whether only the Origin is checked."""


def host_name(address: str) -> str:
    """Of a Host or an Origin header: without scheme and port, and empty if it is malformed."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
