"""Deciding every copy, from headers alone."""
