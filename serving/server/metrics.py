"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from shardload.loader.core.report import LoadReport


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"shardload_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"shardload_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Generation requests, by outcome.", "outcome")
        self.errors = counter("http_errors", "Error answers on any route.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.reloads = counter("reloads", "Reloads, by outcome.", "outcome")
        self.open_requests = gauge("open_requests", "Requests that are running or waiting.")
        self.free_cache_tokens = gauge("free_cache_tokens", "Free tokens in the KV cache.")
        self._load_seconds = gauge("load_seconds", "Rank 0's last load or reload.", "phase")
        self._load_bytes = gauge("load_bytes", "What rank 0 read in its last load or reload.")

    def record_load(self, report: LoadReport) -> None:
        self._load_seconds.clear()
        for phase, seconds in report.seconds.items():
            self._load_seconds.labels(phase).set(seconds)
        self._load_bytes.set(report.bytes_read)
