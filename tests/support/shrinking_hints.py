"""Settings that an architecture needs beyond shrunk sizes, or that its released models have."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 = _INDEXER | {"indexer_budget": 4, "indexer_compress_ratio": 2}
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
_GEMMA3N = _SHARED_KV | {"intermediate_size": [80] * 4}
_GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]}
_GEMMA3N_VISION = {"hidden_size": 2048, "vocab_offset": 240, "vocab_size": 8, "image_size": 64}
_GEMMA3N_VISION |= {"model_args": {"channel_multiplier": 0.02}}
_PERCEPTION = {
    "embed_dim": 64,
    "depth": 2,
    "num_heads": 4,
    "img_size": 56,
    "ref_feat_shape": [4, 4],
}
_PERCEPTION |= {"global_pool": "", "use_post_transformer_norm": False, "init_values": 0.1}
_FAST_VIT = {"layers": [1] * 5, "embed_dims": [32] * 5, "inference_mode": True}
_GEMMA4 = _SHARED_KV | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
_GEMMA4 |= {"moe_intermediate_size": 40, "global_head_dim": 32}
_GEMMA4_VISION = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "head_dim": 16,
}
_GEMMA4_VISION |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 8}
_ROPE_BY_LAYER = {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4}}}
_DOTS3 = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_kv_lora_rank": 32}
_DOTS3 |= {"swa_q_lora_rank": 32, "swa_qk_nope_head_dim": 8, "swa_qk_rope_head_dim": 8}
_DOTS3 |= {"swa_v_head_dim": 16, "swa_head_dim": 16}
_TWO_LAYERS = {"vision_feature_layer": [0, 1]}
_DOTS3_ADAPTER = {"adapter_in_dim": 64, "adapter_out_dim": 64}
_SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
_SMALL_VQ |= {"latent_channels": 32, "num_embeddings": 16}
_IMAGE_WORDS = {"<image>": 250, "IMGIMGAZ": 251, "IMGIMGBZ": 252}
_EMU3_WORDS = {"<|extra_200|>": 249, "<image>": 250, "<|visual token 000000|>": 251}

_HINTS = {
    "apertus1p5": {"image_token_offset": 210, "audio_token_offset": 226}
    | {"vision_config": {"codebook_size": 16, "base_channels": 32, "latent_channels": 32}}
    | {"audio_config": {"codebook_dim": 64, "codebook_size": 16, "num_filters": 4}},
    "bailing_hybrid": {"num_expert_group": 2, "n_group": 2, "layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": _IMAGE_WORDS, "vq_config": _SMALL_VQ},
    "cohere": {"use_qk_norm": True},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"], **_EXPERTS}},
    "deepseek_v2": _EXPERTS,
    "cohere_compass": {"text_config": _ROPE_BY_LAYER},
    "cohere_compass_text": _ROPE_BY_LAYER,
    "dory": {"num_hidden_layers": 6, "layer_types": [SLIDING, "mlp", FULL, "mlp", FULL, "mlp"]}
    | {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots3_note": {"text_config": _DOTS3, "vision_config": _DOTS3_ADAPTER}
    | {"audio_config": {"adapter_out_dim": 64}},
    "dots3_note_text": _DOTS3,
    "dots1": _EXPERTS,
    "emu3": {"vocabulary_map": _EMU3_WORDS}
    | {"vq_config": {"base_channels": 32, "channel_multiplier": [1, 1], "attn_resolutions": []}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"mrope_section": [3, 3, 2]}}},
    "falcon_h1": {"mamba_d_head": 16},
    "fast_vlm": {"vision_config": {"model_args": _FAST_VIT, "image_size": 128}},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n": {"text_config": _GEMMA3N, "vision_config": _GEMMA3N_VISION, "image_token_id": 241}
    | {"audio_token_id": 249, "audio_config": {"vocab_offset": 248, "vocab_size": 8}},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _GEMMA4, "vision_config": _GEMMA4_VISION},
    "gemma4_text": _GEMMA4,
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]}
    | {"spatial_target_layers": [1], "qformer_config": {"encoder_hidden_size": 64}},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1, "num_hidden_layers": 2},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": {"vq_config": _SMALL_VQ},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]}
    | {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", FULL]},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64}},
    "mamba2": {"num_heads": 8},
    "mistral_large4": {"text_config": {"kv_source_layers": None}},
    "molmo2 molmo3": {"adapter_config": _TWO_LAYERS},
    "paddleocr_vl": {"text_config": {"rope_parameters": {"mrope_section": [4, 2, 2]}}},
    "perception_lm": {
        "vision_config": {"architecture": "vit_pe_core_large_patch14_336"}
        | {"model_args": _PERCEPTION, "image_size": 56}
    },
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 250},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "stablelm phi": {"qk_layernorm": True},
    "step3p7": {"text_config": {"sliding_window": 6, "num_sliding_attention_heads": 4}},
    "unlimited_ocr": {"text_config": {"num_key_value_heads": 4}},
    "vipllava": {"vision_feature_layers": [0, 1]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [LINEAR, "hybrid", "hybrid"]}
    | {"num_key_value_heads": 4, "attention_head_dim": 32, "attention_hidden_size": 128},
    "zamba2": {"num_key_value_heads": 4, "num_query_groups": 4, "hybrid_layer_ids": [1]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16},
}


def hints(model_type):
    return next((hint for names, hint in _HINTS.items() if model_type in names.split()), {})
