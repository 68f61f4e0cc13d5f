"""Checkpoint formats, their transformations, the plan, and its transfer to a device."""
