"""Whether each rank has a GPU to itself."""

import torch

from shardload.loader.ranks.agreement import Agreement, Ranks, SharedFailure


def require_own_gpus(ranks: Ranks, device: torch.device) -> None:
    """Refuse ranks that share a GPU, on which NCCL fails or hangs. All ranks make this call."""
    with Agreement(ranks) as agreement:
        gpus = agreement.exchange(str(torch.cuda.get_device_properties(device).uuid))
        if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
            raise SharedFailure(
                f"ranks {sharing} share a GPU, but NCCL needs one for each; "
                "name the device cuda, with no number, or use fewer ranks"
            )
