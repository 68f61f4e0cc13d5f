"""Settings of the decoder's families that only transformers' own model code implements."""

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote_some
from shardload.loader.core.report import Note
from shardload.parallel.models.decoder_config import FAMILIES, read_decoder_config

# The decoder's other refusals stand: transformers would ignore those settings, or fail on them.
_IMPLEMENTED_THERE = ("hidden_act", "is_causal")


def fallback_warning(checkpoint: Checkpoint) -> Note | None:
    """A warning that says why, if transformers' code has to run in the decoder's place."""
    stated = checkpoint.config or {}
    if stated.get("model_type") not in tuple(FAMILIES):
        return None

    def is_taken(*without: str) -> bool:
        rest = {key: value for key, value in stated.items() if key not in without}
        try:
            read_decoder_config(checkpoint.with_config(rest))
        except CheckpointError:
            return False
        return True

    if is_taken() or not is_taken(*_IMPLEMENTED_THERE):
        return None
    keys = [key for key in _IMPLEMENTED_THERE if not is_taken(*{*_IMPLEMENTED_THERE} - {key})]
    reason = (
        f"shardload's decoder does not implement its {quote_some(keys)}, so transformers' model "
        "code runs: call the model with a batch of token ids, and take .logits of the result"
    )
    return Note("warning", f"the config of {checkpoint.source}", reason)
