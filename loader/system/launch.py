"""What a launcher such as torchrun says of this process. Reading it needs no torch."""

import os


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int | None:
    """None without a launcher, where training scripts may set -1."""
    stated = os.environ.get("LOCAL_RANK", "").strip()
    return int(stated) if stated.isdecimal() else None


def ranks_on_this_machine(without_torchrun: int = 1) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", without_torchrun))
