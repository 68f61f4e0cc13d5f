"""Which settings of the decoder's config would explain tensors that do not fit."""

from collections.abc import Iterator

from shardload.loader.core.checkpoint import Checkpoint
from shardload.parallel.models.decoder_config import DecoderConfig


def suspect_settings(config: DecoderConfig, checkpoint: Checkpoint) -> Iterator[str]:
    """A setting is named only if all tensors of a kind agree on another value."""

    def size(ending: str, dim: int = 0) -> int:
        found = (value for name, value in checkpoint.items() if f".{name}".endswith(ending))
        sizes = {value.shape[dim] if len(value.shape) == 2 else 0 for value in found}
        return sizes.pop() if len(sizes) == 1 else 0

    def suspect(key: str, used: int, implied: float, otherwise: str = "") -> Iterator[str]:
        if implied and implied != used and implied % 1 == 0:
            absent = (checkpoint.config or {}).get(key) is None
            state = (
                f"missing from the config, so it is {used}" if absent else f"{used} in the config"
            )
            yield f"{key!r} is {state}, but the tensors need {implied:.0f}{otherwise}"

    query, key = size(".q_proj.weight"), size(".k_proj.weight")
    heads, kv_heads = query / config.head_size, key / config.head_size
    if query * config.kv_heads == key * config.heads and query % config.heads == 0:
        whole = heads % 1 == 0 == kv_heads % 1
        otherwise = f", or {heads:.0f} attention heads and {kv_heads:.0f} KV heads" * whole
        yield from suspect("head_dim", config.head_size, query / config.heads, otherwise)
    else:
        yield from suspect("num_attention_heads", config.heads, heads)
        yield from suspect("num_key_value_heads", config.kv_heads, kv_heads)
    yield from suspect("vocab_size", config.vocab_size, size(".embed_tokens.weight"))
    yield from suspect("hidden_size", config.hidden_size, size(".embed_tokens.weight", 1))
    yield from suspect("intermediate_size", config.intermediate_size, size(".mlp.up_proj.weight"))
    layers = sum(name.endswith(".input_layernorm.weight") for name in checkpoint)
    if layers > len(config.layers):  # Fewer may mean that a file is missing.
        yield from suspect("num_hidden_layers", len(config.layers), layers)
