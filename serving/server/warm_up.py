"""Running the model once before the server is ready.

The first step connects NCCL and loads kernels. No request should pay for that, or be the one to
find that the model cannot run.
"""

import torch

from shardload.loader.core.devices import failure_text
from shardload.loader.core.errors import CheckpointError
from shardload.serving.sampling import require_finite
from shardload.serving.server.engine import Rank
from shardload.serving.server.job import Part

_PROMPT_TOKENS = 8
_PROMPTS = 3


def warm_up(rank: Rank) -> None:
    """A prefill and a decode. All ranks make this call."""
    vocabulary = rank.model.text_limits.vocab_size
    try:
        # Unused rows of an embedding may hold junk, so one prompt does not condemn a model.
        for number in range(1, _PROMPTS + 1):
            logits = _prefill_and_decode(rank, token=vocabulary * number // (_PROMPTS + 1))
            if logits.max().isfinite():
                break
        require_finite(logits)
    except torch.OutOfMemoryError:
        raise CheckpointError(
            "the GPU has no memory left to run the model; lower --cache-tokens, or raise --tp"
        ) from None
    except Exception as error:
        reason = error if isinstance(error, CheckpointError) else failure_text(error)
        raise CheckpointError(f"the model has loaded, but cannot run: {reason}") from error


def _prefill_and_decode(rank: Rank, token: int) -> torch.Tensor:
    pages = [0]  # No job holds it yet.
    try:
        rank.step(Part([token] * _PROMPT_TOKENS, pages, 0))
        return rank.step(Part([token], pages, _PROMPT_TOKENS))[0].float().cpu()
    finally:
        rank.rest()
