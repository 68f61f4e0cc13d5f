"""Fetching the ranges of remote files ahead of the engine, once for all ranks of a host."""
