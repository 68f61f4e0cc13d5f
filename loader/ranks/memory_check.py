"""Whether staging fits. The kernel would grant the memory, and then kill a rank for using it."""

import socket

from shardload.loader.ranks.agreement import Agreement, SharedFailure
from shardload.loader.system.host_memory import available_bytes


def require_host_memory(needed: int, agreement: Agreement) -> None:
    """All ranks make this call. Those on one machine stage at once, so their needs add up."""
    ranks = agreement.exchange([socket.gethostname(), needed, available_bytes()])
    for rank, (machine, _, available) in enumerate(ranks):
        total = sum(count for other, count, _ in ranks if other == machine)
        if total > available:
            where = f" on the machine of rank {rank}" if len(ranks) > 1 else ""
            raise SharedFailure(
                f"staging the reload needs {total / 1e6:,.0f} MB of host memory{where}, and "
                f"{available / 1e6:,.0f} MB are available; free some, or load the model anew"
            )
