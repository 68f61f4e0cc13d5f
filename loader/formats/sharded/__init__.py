"""Checkpoints that trainers save in pieces, one or more for each rank."""
