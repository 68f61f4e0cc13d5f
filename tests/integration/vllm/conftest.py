import importlib.util

if importlib.util.find_spec("vllm"):
    import vllm_on_cpu  # noqa: F401 - before any test imports torch: OpenMP's threads hang a fork.

    from engine_store import bucket  # noqa: F401
else:
    collect_ignore_glob = ["test_*.py"]  # `make test-vllm` runs them, in vLLM's environment.
