"""generation_config.json: what is done with each setting of transformers' `GenerationConfig`."""

from collections.abc import Mapping
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Fields
from shardload.loader.storage.sources import read_optional_json

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
"""They apply even if the caller turns the other settings off."""
MOST_TOKENS = ("max_new_tokens", "max_length")
SAMPLING_NUMBERS = (
    *("temperature", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)
SAMPLING = ("do_sample", "top_k", *SAMPLING_NUMBERS)
PENALTIES = ("repetition_penalty", "encoder_repetition_penalty")
COUNTS = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
TOKEN_IDS = (
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
FLAGS = ("renormalize_logits", "remove_invalid_values")
PAIRS = ("sequence_bias", "exponential_decay_length_penalty")

_OTHER_SEARCHES = (
    *("num_beams", "penalty_alpha", "dola_layers", "guidance_scale", "constraints"),
    *("force_words_ids", "token_healing", "watermarking_config", "assistant_ensemble_weight"),
)
_EXACT_CACHES = (
    *("dynamic", "static", "offloaded", "offloaded_static", "sliding_window", "paged"),
    *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
)

FIELDS = Fields(
    honoured=(
        *(*SPECIAL_TOKENS, *MOST_TOKENS, *SAMPLING, *PENALTIES),
        *(*COUNTS, *TOKEN_IDS, *FLAGS, *PAIRS),
    ),
    harmless=(
        # Only for beam search, which is refused.
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"),
        # How fast the same tokens come.
        *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
        *("disable_compile", "continuous_batching_config", "use_mtp", "speculation_type"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        # What transformers returns beside the tokens, and its own records.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("return_dict_in_generate", "transformers_version", "_from_model_config"),
    ),
    refused=dict.fromkeys(
        _OTHER_SEARCHES,
        "only transformers' own generate does that; use it, remove the setting, or pass "
        "--no-generation-config (generation_config=False)",
    ),
    warned={
        "stop_strings": "they are not applied to token ids; only the server stops at them",
        "max_time": "it is not applied; limit max_tokens instead",
        "num_return_sequences": "it is not applied; ask the server for `n` answers",
        "cache_implementation": "the cache keeps its full precision here",
    },
    neutral={
        **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), (1,)),
        **dict.fromkeys(("temperature", "top_p", "typical_p", *PENALTIES), (1,)),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
        "max_length": (20,),  # Older releases wrote their default into every config.
        "cache_implementation": _EXACT_CACHES,
    },
)


def read_generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """As in transformers: generation_config.json, or else the same keys in config.json.

    A special token that the first leaves out is the config's. No value is checked yet.
    """
    config = checkpoint.config or {}
    inner = (config.get(name) for name in ("decoder", "text_config"))
    in_config = that_matter(*(part for part in inner if isinstance(part, Mapping)), config)
    stated = read_optional_json(checkpoint.folder, "generation_config.json")
    if stated is None:
        return in_config
    return that_matter({key: in_config.get(key) for key in SPECIAL_TOKENS}, stated)


def that_matter(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change a result. A later layer wins, unless its value is null."""
    keys = (*FIELDS.honoured, *FIELDS.refused, *FIELDS.warned)
    return {key: layer[key] for layer in layers for key in keys if layer.get(key) is not None}
