"""The entry point that gives SGLang `--load-format shardload`."""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

from shardload.serving.plugins.hooks import LOAD_FORMAT, HostEngine, MissingHook

SGLANG = HostEngine("SGLang", "1.0.1")
logger = logging.getLogger("sglang.shardload")

_LOAD_CONFIG = "sglang.srt.configs.load_config.LoadConfig"
_PATHS = "sglang.srt.arg_groups.model_path_hook"


@functools.cache
def register() -> None:
    """It runs in every SGLang process, so the loader is imported only when it is asked for."""
    try:
        SGLANG.require(_LOAD_CONFIG, "_verify_load_format")
        SGLANG.require(_PATHS, "handle_model_source_paths", "declare_resolution", "resolving_view")
        with SGLANG.importing():
            from sglang.srt.plugins.hook_registry import HookRegistry, HookType
            from sglang.srt.server_args import add_load_format_choices

            add_hook, around, before = HookRegistry.register, HookType.AROUND, HookType.BEFORE
    except MissingHook as error:
        logger.warning("%s", error)
        return
    add_load_format_choices([LOAD_FORMAT])
    add_hook(f"{_LOAD_CONFIG}._verify_load_format", _choose_loader, around)
    add_hook(f"{_PATHS}.handle_model_source_paths", _use_metadata_caches, before)


def _choose_loader(verify: Callable[[Any], None], load_config: Any) -> None:
    """SGLang has no registry of loaders, but takes a class in place of a format's name."""
    if str(load_config.load_format).lower() == LOAD_FORMAT:
        methods = ("_get_all_weights", "_get_weights_iterator", "load_weights_and_postprocess")
        methods_used = ("_filter_mtp_weights", "load_weights_only", "postprocess_weights")
        SGLANG.require("sglang.srt.model_loader.loader.DefaultModelLoader", *methods, *methods_used)
        with SGLANG.importing():
            from shardload.serving.sglang.loader import ShardloadLoader
        load_config.load_format = ShardloadLoader
    verify(load_config)


def _use_metadata_caches(server_args: Any) -> None:
    """For an address, SGLang would change the load format to another."""
    from sglang.srt.arg_groups.model_path_hook import declare_resolution, resolving_view

    given = resolving_view(server_args)
    if given.load_format != LOAD_FORMAT:
        return
    from shardload.serving.plugins.metadata_cache import ADDRESSES, cache_metadata, is_in_store

    fields = ["model_path", "tokenizer_path"]
    if given.speculative_draft_load_format in (None, LOAD_FORMAT):
        fields.append("speculative_draft_model_path")
    remote = {field: name for field in fields if is_in_store(name := getattr(given, field))}
    if not remote:
        return
    caches = {address: cache_metadata(address) for address in set(remote.values())}
    options = json.loads(given.model_loader_extra_config or "{}")
    options[ADDRESSES] = {cached: address for address, cached in caches.items()}
    declare_resolution(
        server_args,
        LOAD_FORMAT,
        served_model_name=given.served_model_name or given.model_path,
        model_loader_extra_config=json.dumps(options),
        **{field: caches[address] for field, address in remote.items()},
    )
