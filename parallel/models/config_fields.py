"""What is done with each key of a config.json that transformers 5.17 to 5.27 act on."""

import re
from collections.abc import Mapping

from shardload.loader.core.config import Fields, Settings

ANOTHER_CONFIG = "transformers would read another config; copy that over config.json"

_OF_ANY_MODEL = Fields(
    honoured={"model_type", "dtype", "torch_dtype", "transformers_weights", "per_layer_config"},
    refused={
        "configuration_files": ANOTHER_CONFIG,
        "is_causal": "the model is always causal",
        "kv_sharing_modes": "every layer has its own KV cache",
        "num_kv_shared_layers": "every layer has its own KV cache",
    },
    neutral={"is_causal": [True]},
)

_HONOURED = """architectures auto_map vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim hidden_act max_position_embeddings rms_norm_eps
    tie_word_embeddings attention_bias mlp_bias eos_token_id rope_parameters rope_scaling rope_theta
    partial_rotary_factor original_max_position_embeddings layer_types use_sliding_window
    sliding_window max_window_layers attention_chunk_size dual_chunk_attention_config num_experts
    num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob decoder_sparse_step
    mlp_only_layers"""
# They concern training, other heads, what a call returns, or which kernel computes it.
_HARMLESS = """transformers_version name_or_path _name_or_path initializer_range attention_dropout
    router_aux_loss_coef router_jitter_noise gradient_checkpointing pretraining_tp pad_token_id
    bos_token_id id2label label2id num_labels problem_type is_encoder_decoder use_cache return_dict
    output_hidden_states output_attentions output_router_logits chunk_size_feed_forward
    attn_implementation _attn_implementation experts_implementation fusion_config _commit_hash
    number_of_conv_states"""
# Settings of related architectures and of forks.
_UNSUPPORTED = """quantization_config attn_logit_softcapping final_logit_softcapping clip_qkv
    rope_interleaved alibi use_mrope use_bidirectional_attention"""
MULTIPLIERS = """embedding_multiplier residual_multiplier attention_multiplier logits_scaling
    logit_scale scale_emb scale_depth""".split()  # noqa: SIM905
_HEAD = re.compile(
    r"(For(CausalLM|ConditionalGeneration|\w+Classification|QuestionAnswering)|(LMHead)?Model)$",
    re.IGNORECASE,
)
_LLAMAS = {"llama", "mistral", "ministral"}  # They differ in their window, which a config states.
# Only CodeGen2 ships code of this type. It may group the fused QKV in 8, and transformers' in 4.
_ALTERED_IN_COPIES = {"codegen"}

DECODER_FIELDS = Fields(
    honoured={*_OF_ANY_MODEL.honoured, *_HONOURED.split(), *MULTIPLIERS},
    harmless=_HARMLESS.split(),
    refused={
        **_OF_ANY_MODEL.refused,
        **dict.fromkeys(_UNSUPPORTED.split(), "the decoder does not support this setting"),
    },
    neutral=_OF_ANY_MODEL.neutral,
)


def review_config(config: Settings, fields: Fields = _OF_ANY_MODEL) -> None:
    """For a causal model whose layers all follow one config."""
    config.review(fields)
    for overrides in config.section("per_layer_config").values():
        if not isinstance(overrides, Mapping) or any(
            value != config.values.get(key, []) and key not in fields.harmless
            for key, value in overrides.items()
        ):
            config.reject("per_layer_config", "all layers must have the same settings")


def review_model_code(config: Settings, classes: object, kind: str, *own_classes: str) -> bool:
    """Refuse a model that was made with other code than its `model_type`, `kind`, would run.

    `classes` is its `architectures`. Returns whether they confirm `kind`.
    """
    own = set(map(_architecture, (kind, *own_classes)))
    named = set(map(_architecture, classes)) if isinstance(classes, list) else set()
    named -= {"auto", "automodel"}  # An Auto class stands for any architecture.
    if named and not named & own and not named | {kind} <= _LLAMAS:
        cure = f"correct model_type, or remove this key if the model is a plain {kind}"
        config.reject("architectures", f"that is not the model_type {kind!r}; {cure}")
    code = config.get("auto_map")
    if isinstance(code, Mapping) and (theirs := code.get("AutoModelForCausalLM")):
        never = "a checkpoint's own code is never used"
        # Authors ship their code until transformers has it.
        if _architecture(theirs) in own and kind not in _ALTERED_IN_COPIES:
            config.warn("auto_map", f"{never}, so transformers' definition of {kind} holds")
        else:
            cure = f"build the model yourself and call load_model, or remove this key from a {kind}"
            config.reject("auto_map", f"{never}, and it names another model; {cure}")
    return bool(named & own)


def _architecture(name: object) -> str:
    """What is left of a class's name, or of a `model_type`, without its head and its spelling."""
    bare = str(name)[-200:].rpartition(".")[2].removeprefix("FSDP")  # FSDP2 renames the class.
    return re.sub(r"[\W_]", "", _HEAD.sub("", bare)).lower()
