"""Keys of their own for the ranks that torchrun has started again, in a store that it has kept.

TORCHELASTIC_RESTART_COUNT cannot name them: each machine counts only its own failures.
"""

import uuid

from torch._C._distributed_c10d import PrefixStore, Store  # Where their annotations are.

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.waiting import wait_until


def of_this_attempt(store: Store, rank: int, size: int) -> Store:
    """A part of `store` that no earlier process has used. All ranks make this call."""
    meeting, word = PrefixStore("shardload/attempt", store), uuid.uuid4().hex
    if rank:
        meeting.set(f"asks/{rank}", word)
        prefix = meeting.get(f"answer/{word}").decode()
        meeting.set(f"{prefix}/{rank}", "")
        return PrefixStore(prefix, store)
    absent = set(range(1, size))

    def answer_all() -> bool:
        # A question may be that of a dead process. Then the living one asks later.
        for other in sorted(absent):
            if meeting.check([f"{word}/{other}"]):
                absent.remove(other)
            elif meeting.check([f"asks/{other}"]):
                meeting.set(f"answer/{meeting.get(f'asks/{other}').decode()}", word)
        return not absent

    timeout = store.timeout  # type: ignore[attr-defined]
    if not wait_until(answer_all, timeout.total_seconds()):
        raise CheckpointError(f"ranks {sorted(absent)} did not arrive within {timeout}")
    return PrefixStore(word, store)
