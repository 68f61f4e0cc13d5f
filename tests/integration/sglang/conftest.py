import os

# `make test-sglang` sets it. SGLang needs another release of transformers than the other tests.
if os.environ.get("SHARDLOAD_TEST_SGLANG"):
    import sglang_on_cpu  # noqa: F401 - before any test imports torch or transformers.

    from engine_store import bucket  # noqa: F401
else:
    collect_ignore_glob = ["test_*.py"]
