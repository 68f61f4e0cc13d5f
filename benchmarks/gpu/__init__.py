"""First loads to one GPU, beside the pinned-copy rate and the peers."""
