"""Benchmarks. docs/reference/benchmarks.md has the method, the figures, and how to add a case."""
