"""The check of a GPU machine. It starts with the standard library alone."""
