"""Where bytes lie: this machine's files, and the Hub. registry.py says how to add a place."""

from shardload.loader.sources.options import HubOptions, hub_options
from shardload.loader.sources.registry import locate

__all__ = ["HubOptions", "hub_options", "locate"]
