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


def may_restart() -> bool:
    """Whether torchrun may run the ranks more than once, with one store."""
    names = ("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in names)


def is_forked_rank() -> bool:
    """Whether the launcher of `--tp` is watching, which says which rank was killed."""
    return os.environ.get("TORCHELASTIC_RUN_ID") == str(os.getppid())


def unjoined_slurm_tasks() -> int:
    """How many copies of this process srun has started, if several, and not as ranks."""
    stated = os.environ.get("SLURM_STEP_NUM_TASKS", "").strip()
    tasks = int(stated) if stated.isdecimal() else 0
    return tasks if tasks > 1 and "WORLD_SIZE" not in os.environ else 0
