"""The entry point that gives vLLM `--load-format shardload`."""

import functools
from typing import Any


@functools.cache  # vLLM may call it more than once in a process.
def register() -> None:
    """It runs in every vLLM process, so the loader is imported only when it is asked for."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class Shardload(BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            from shardload.serving.vllm.loader import ShardloadLoader

            return ShardloadLoader(load_config)

    register_model_loader("shardload")(Shardload)
