"""Whether a checkpoint is whole."""
