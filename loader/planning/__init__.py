"""Deciding, from headers alone, where every tensor of a checkpoint goes."""
