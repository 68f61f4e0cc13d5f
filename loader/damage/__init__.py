"""The value checks of a load."""

from shardload.loader.damage.check import Uses, ValueCheck

__all__ = ["Uses", "ValueCheck"]
