"""The work that needs no model: verify, convert and merge."""
