"""Writing a base with its adapters merged, as the base was written, and checking the result."""

from shardload.loader.writing.merging.steps import MergeReport, merge

__all__ = ["MergeReport", "merge"]
