"""The command line. Each module of `verbs` is one verb, and imports torch only when it runs."""

from shardload.cli.app import main

__all__ = ["main"]
