"""Tiny random models of transformers, one for each kind of cache."""

import torch
import transformers

_SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_ATTENTION = {
    **_SIZES,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_GPT = {**_SIZES, "num_attention_heads": 4, "tie_word_embeddings": False}
_EXPERTS = {"num_experts_per_tok": 2, **_ATTENTION}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

CONFIGS = {
    "gpt2": {**_GPT, "bos_token_id": 1, "eos_token_id": 2},
    "openai-gpt": _GPT,  # It has no cache.
    "gemma3_text": {**_ATTENTION, **_WINDOW, "tie_word_embeddings": False},
    "gpt_oss": {**_EXPERTS, **_WINDOW, "num_local_experts": 4},
    "mamba": {**_SIZES, "state_size": 4, "tie_word_embeddings": False},
    "qwen3_next": {
        **_EXPERTS,
        **_LINEAR,
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "gemma3": {
        "text_config": {**_ATTENTION, **_WINDOW},
        "vision_config": {**_VISION, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
    },
    "qwen3_5": {
        "text_config": {
            **_ATTENTION,
            **_LINEAR,
            "rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "t5": {
        "vocab_size": 256,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "initializer_factor": 3.0,
    },
}


def stepped_model(kind, seed=0):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in CONFIGS[kind]:
        auto = transformers.AutoModelForImageTextToText
    elif config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(seed)
    return auto.from_config(config).eval()


def reference_tokens(model, prompt, count, **settings):
    """What transformers generates."""
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
