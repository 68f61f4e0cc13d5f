"""Merging adapters into a checkpoint, lazily."""
