"""The entry point that gives vLLM `--load-format shardload`."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from shardload.serving.plugins.hooks import LOAD_FORMAT, HostEngine, MissingHook

VLLM = HostEngine("vLLM", "0.36.0")
logger = logging.getLogger("vllm.shardload")  # Only loggers below "vllm" reach vLLM's handlers.


@functools.cache  # vLLM may call it more than once in a process.
def register() -> None:
    """It runs in every vLLM process, so the loader is imported only when it is asked for."""
    try:
        with VLLM.importing():
            from vllm.engine.arg_utils import EngineArgs
            from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

            create_config = EngineArgs.create_engine_config
    except MissingHook as error:
        logger.warning("%s", error)
        return

    class Shardload(BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            return _loader_class()(load_config)

    register_model_loader(LOAD_FORMAT)(Shardload)
    EngineArgs.create_engine_config = _with_metadata_caches(create_config)


def _loader_class() -> Any:
    methods = ("load_weights", "get_all_weights", "track_weights_loading", "reload_model")
    default = "vllm.model_executor.model_loader.default_loader.DefaultModelLoader"
    VLLM.require(default, *methods, "_prepare_weights", "Source")
    with VLLM.importing():
        from shardload.serving.vllm.loader import ShardloadLoader
    return ShardloadLoader


def _with_metadata_caches(create_config: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM itself takes an address only with the load formats that it knows."""

    @functools.wraps(create_config)
    def method(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if str(arguments.load_format).lower() == LOAD_FORMAT:
            _use_metadata_caches(arguments)
        return create_config(arguments, *args, **kwargs)

    return method


def _use_metadata_caches(arguments: Any) -> None:
    from shardload.serving.plugins.metadata_cache import ADDRESSES, cache_metadata, is_in_store

    draft = (arguments.speculative_config or {}).get("model", "")
    names = {arguments.model, arguments.tokenizer, draft}
    if not (caches := {name: cache_metadata(name) for name in names if is_in_store(name)}):
        return
    # A fork of this process could no longer use a bucket.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model = caches.get(arguments.model, arguments.model)
    arguments.tokenizer = caches.get(arguments.tokenizer, arguments.tokenizer)
    if draft in caches:
        arguments.speculative_config = arguments.speculative_config | {"model": caches[draft]}
    addresses = {cached: address for address, cached in caches.items()}
    arguments.model_loader_extra_config = {
        **arguments.model_loader_extra_config,
        ADDRESSES: addresses,
    }
