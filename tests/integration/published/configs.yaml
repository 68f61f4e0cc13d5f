# The releases' configs, without their long lists of unquantized modules, which shardload does not read.
# `small` has the changes that make a small copy.

fp8: &fp8 {quant_method: fp8, activation_scheme: dynamic, fmt: e4m3, weight_block_size: [128, 128]}
channels: &channels
  quant_method: compressed-tensors
  format: float-quantized
  quantization_status: compressed
  config_groups:
    group_0:
      targets: [Linear]
      input_activations: {dynamic: true, num_bits: 8, strategy: token, symmetric: true, type: float}
      output_activations: null
      weights: {actorder: null, block_structure: null, dynamic: false, group_size: null, num_bits: 8,
        observer: minmax, observer_kwargs: {}, strategy: channel, symmetric: true, type: float}
small: &small {vocab_size: 96, hidden_size: 160, intermediate_size: 192, num_hidden_layers: 2,
  num_attention_heads: 4, num_key_value_heads: 2, head_dim: 32, pad_token_id: null, bos_token_id: 1, eos_token_id: 2}
small_latent: &small_latent {vocab_size: 96, hidden_size: 160, intermediate_size: 192, num_hidden_layers: 2,
  num_attention_heads: 4, num_key_value_heads: 4, first_k_dense_replace: 1, moe_intermediate_size: 96,
  n_routed_experts: 4, num_experts_per_tok: 2, n_group: 1, topk_group: 1, kv_lora_rank: 32, q_lora_rank: 64,
  pad_token_id: null, bos_token_id: 1, eos_token_id: 2}

deepseek_v3: &v3
  <<: &latent {torch_dtype: bfloat16, attention_bias: false, hidden_act: silu, hidden_size: 7168,
    intermediate_size: 18432, moe_intermediate_size: 2048, moe_layer_freq: 1, ep_size: 1, kv_lora_rank: 512,
    q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, n_shared_experts: 1,
    norm_topk_prob: true, num_experts_per_tok: 8, num_hidden_layers: 61, scoring_func: sigmoid,
    topk_method: noaux_tc, tie_word_embeddings: false, rms_norm_eps: 1.0e-6}
  architectures: [DeepseekV3ForCausalLM]
  auto_map: &v3_code {AutoConfig: configuration_deepseek.DeepseekV3Config,
    AutoModel: modeling_deepseek.DeepseekV3Model, AutoModelForCausalLM: modeling_deepseek.DeepseekV3ForCausalLM}
  model_type: deepseek_v3
  first_k_dense_replace: 3
  max_position_embeddings: 163840
  n_group: 8
  topk_group: 4
  n_routed_experts: 256
  num_attention_heads: 128
  num_key_value_heads: 128
  num_nextn_predict_layers: 1
  rope_theta: 10000
  rope_scaling: &yarn {type: yarn, beta_fast: 32, beta_slow: 1, factor: 40, mscale: 1.0, mscale_all_dim: 1.0,
    original_max_position_embeddings: 4096}
  routed_scaling_factor: 2.5
  vocab_size: 129280
  quantization_config: *fp8
  small: *small_latent
deepseek_v32: {<<: *v3, architectures: [DeepseekV32ForCausalLM], model_type: deepseek_v32, auto_map: null,
  index_head_dim: 128, index_n_heads: 64, index_topk: 2048, quantization_config: {<<: *fp8, scale_fmt: ue8m0},
  small: {<<: *small_latent, index_n_heads: 2}}
kimi_k2: &k2 {<<: *v3, model_type: kimi_k2, aux_loss_alpha: 0.001, seq_aux: true, first_k_dense_replace: 1,
  max_position_embeddings: 131072, n_group: 1, topk_group: 1, n_routed_experts: 384, num_attention_heads: 64,
  num_key_value_heads: 64, num_nextn_predict_layers: 0, rope_theta: 50000.0, routed_scaling_factor: 2.827,
  rope_scaling: {<<: *yarn, beta_fast: 1.0, factor: 32.0}, vocab_size: 163840}
kimi_k25:
  architectures: [KimiK25ForConditionalGeneration]
  auto_map: {AutoConfig: configuration_kimi_k25.KimiK25Config,
    AutoModel: modeling_kimi_k25.KimiK25ForConditionalGeneration,
    AutoModelForCausalLM: modeling_kimi_k25.KimiK25ForConditionalGeneration}
  model_type: kimi_k25
  dtype: bfloat16
  media_placeholder_token_id: 163605
  tie_word_embeddings: false
  use_unified_vision_chunk: true
  text_config:
    <<: *k2
    max_position_embeddings: 262144
    rms_norm_eps: 1.0e-5
    rope_scaling: {<<: *yarn, factor: 64.0}
    quantization_config: {quant_method: compressed-tensors, format: pack-quantized, kv_cache_scheme: null,
      quantization_status: compressed, config_groups: {group_0: {targets: [Linear], input_activations: null,
        weights: {dynamic: false, group_size: 32, num_bits: 4, observer: minmax, observer_kwargs: {},
          strategy: group, symmetric: true, type: int}}}}
  vision_config: {_attn_implementation: flash_attention_2, init_pos_emb_height: 64, init_pos_emb_time: 4,
    init_pos_emb_width: 64, merge_kernel_size: [2, 2], merge_type: sd2_tpool, mm_hidden_size: 1152,
    mm_projector_type: patchmerger, patch_size: 14, pos_emb_type: divided_fixed, projector_hidden_act: gelu,
    projector_ln_eps: 1.0e-5, text_hidden_size: 7168, video_attn_type: spatial_temporal, vt_hidden_size: 1152,
    vt_intermediate_size: 4304, vt_num_attention_heads: 16, vt_num_hidden_layers: 27,
    small: {mm_hidden_size: 32, text_hidden_size: 160, vt_hidden_size: 32, vt_intermediate_size: 32,
      vt_num_attention_heads: 2, vt_num_hidden_layers: 1,
      # transformers reads these instead, whose defaults are the release's sizes.
      hidden_size: 32, intermediate_size: 32, num_attention_heads: 2, num_hidden_layers: 1}}
  small: {projection_hidden_size: 32}
kimi_linear: {architectures: [KimiLinearForCausalLM], model_type: kimi_linear, dtype: bfloat16,
  auto_map: {AutoConfig: configuration_kimi.KimiLinearConfig, AutoModel: modeling_kimi.KimiLinearModel,
    AutoModelForCausalLM: modeling_kimi.KimiLinearForCausalLM},
  first_k_dense_replace: 1, head_dim: 72, hidden_act: silu, hidden_size: 2304, intermediate_size: 9216,
  kv_lora_rank: 512, mla_use_nope: true, model_max_length: 1048576, moe_intermediate_size: 1024, moe_layer_freq: 1,
  moe_renormalize: true, moe_router_activation_func: sigmoid, num_attention_heads: 32, num_expert_group: 1,
  num_experts: 256, num_experts_per_token: 8, num_hidden_layers: 27, num_key_value_heads: 32,
  num_nextn_predict_layers: 0, num_shared_experts: 1, q_lora_rank: null, qk_nope_head_dim: 128, qk_rope_head_dim: 64,
  rms_norm_eps: 1.0e-5, rope_theta: 10000.0, routed_scaling_factor: 2.446, tie_word_embeddings: false, topk_group: 1,
  use_grouped_topk: true, v_head_dim: 128, vocab_size: 163840,
  linear_attn_config: {full_attn_layers: [4, 8, 12, 16, 20, 24, 27], head_dim: 128, num_heads: 32,
    kda_layers: [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23, 25, 26], short_conv_kernel_size: 4}}

deepseek_v4_flash: &v4 {architectures: [DeepseekV4ForCausalLM], model_type: deepseek_v4, torch_dtype: bfloat16,
  attention_bias: false, expert_dtype: fp4, hc_eps: 1.0e-6, hc_mult: 4, hc_sinkhorn_iters: 20, head_dim: 512,
  hidden_act: silu, hidden_size: 4096, index_head_dim: 128, index_n_heads: 64, index_topk: 512,
  max_position_embeddings: 1048576, moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1,
  norm_topk_prob: true, num_attention_heads: 64, num_experts_per_tok: 6, num_hidden_layers: 43, num_hash_layers: 3,
  num_key_value_heads: 1, num_nextn_predict_layers: 1, o_groups: 8, o_lora_rank: 1024, q_lora_rank: 1024,
  qk_rope_head_dim: 64, rms_norm_eps: 1.0e-6, rope_theta: 10000, routed_scaling_factor: 1.5,
  rope_scaling: {type: yarn, beta_fast: 32, beta_slow: 1, factor: 16, original_max_position_embeddings: 65536},
  scoring_func: sqrtsoftplus, sliding_window: 128, swiglu_limit: 10.0, tie_word_embeddings: false,
  topk_method: noaux_tc, vocab_size: 129280, compress_rope_theta: 160000,
  compress_ratios: !repeat [[0, 0], 1, [4, 128], 20, [4, 0], 1], quantization_config: {<<: *fp8, scale_fmt: ue8m0},
  small: {vocab_size: 96, hidden_size: 160, head_dim: 128, num_attention_heads: 4, o_groups: 2, o_lora_rank: 32,
    q_lora_rank: 32, index_n_heads: 2, moe_intermediate_size: 96, n_routed_experts: 4, num_experts_per_tok: 2,
    num_hidden_layers: 3, num_hash_layers: 1, compress_ratios: [0, 4, 128, 0]}}
deepseek_v4_pro: {<<: *v4, hidden_size: 7168, index_topk: 1024, moe_intermediate_size: 3072, n_routed_experts: 384,
  num_attention_heads: 128, num_hidden_layers: 61, o_groups: 16, q_lora_rank: 1536, routed_scaling_factor: 2.5,
  compress_ratios: !repeat [[128, 128], 1, [4, 128], 29, [4, 0], 1], small: null}

glm_45: {architectures: [Glm4MoeForCausalLM], model_type: glm4_moe, torch_dtype: bfloat16, attention_bias: true,
  first_k_dense_replace: 3, head_dim: 128, hidden_act: silu, hidden_size: 5120, intermediate_size: 12288,
  max_position_embeddings: 131072, moe_intermediate_size: 1536, n_group: 1, n_routed_experts: 160,
  n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 96, num_experts_per_tok: 8, num_hidden_layers: 92,
  num_key_value_heads: 8, num_nextn_predict_layers: 1, partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-5,
  rope_theta: 1000000, routed_scaling_factor: 2.5, tie_word_embeddings: false, topk_group: 1, use_qk_norm: true,
  vocab_size: 151552, quantization_config: *channels,
  small: {<<: *small, first_k_dense_replace: 1, moe_intermediate_size: 96, n_routed_experts: 4, num_experts_per_tok: 2}}
glm_52: {<<: *latent, architectures: [GlmMoeDsaForCausalLM], model_type: glm_moe_dsa, first_k_dense_replace: 3,
  head_dim: 192, hidden_size: 6144, index_head_dim: 128, index_n_heads: 32, index_share_for_mtp_iteration: true,
  index_skip_topk_offset: 3, index_topk: 2048, index_topk_freq: 4, index_topk_pattern: null,
  indexer_rope_interleave: true, indexer_types: !repeat [[full], 2, [full, shared, shared, shared], 19],
  intermediate_size: 12288, max_position_embeddings: 1048576, mlp_layer_types: !repeat [[dense], 3, [sparse], 75],
  n_group: 1, n_routed_experts: 256, num_attention_heads: 64, num_hidden_layers: 78, num_key_value_heads: 64,
  num_nextn_predict_layers: 1, q_lora_rank: 2048, qk_head_dim: 256, qk_nope_head_dim: 192, rms_norm_eps: 1.0e-5,
  rope_interleave: true, rope_parameters: {rope_theta: 8000000, rope_type: default}, routed_scaling_factor: 2.5,
  topk_group: 1, v_head_dim: 256, vocab_size: 154880, quantization_config: *fp8,
  small: {<<: *small_latent, index_n_heads: 2, indexer_types: [full, shared], mlp_layer_types: [dense, sparse]}}

minimax_m2: {architectures: [MiniMaxM2ForCausalLM], model_type: minimax_m2, dtype: bfloat16,
  auto_map: {AutoConfig: configuration_minimax_m2.MiniMaxM2Config,
    AutoModelForCausalLM: modeling_minimax_m2.MiniMaxM2ForCausalLM},
  attn_type_list: !repeat [[1], 62], head_dim: 128, hidden_act: silu, hidden_size: 3072, intermediate_size: 1536,
  max_position_embeddings: 204800, mtp_transformer_layers: 1, num_attention_heads: 48, num_experts_per_tok: 8,
  num_hidden_layers: 62, num_key_value_heads: 8, num_local_experts: 256, num_mtp_modules: 3, qk_norm_type: per_layer,
  rms_norm_eps: 1.0e-6, rope_theta: 5000000, rotary_dim: 64, scoring_func: sigmoid, shared_intermediate_size: 0,
  tie_word_embeddings: false, use_mtp: true, use_qk_norm: true, use_routing_bias: true, vocab_size: 200064,
  quantization_config: {<<: *fp8, fmt: float8_e4m3fn},
  small: {<<: *small, attn_type_list: [1, 1], rotary_dim: 16, num_local_experts: 4, num_experts_per_tok: 2}}
minimax_m3:
  architectures: [MiniMaxM3SparseForConditionalGeneration]
  auto_map: {AutoConfig: configuration_minimax_m3_vl.MiniMaxM3VLConfig}
  model_type: minimax_m3_vl
  torch_dtype: bfloat16
  img_token_compression_config: &merging {image_token_compression_method: patch_merge, spatial_merge_size: 2,
    temporal_patch_size: 2}
  image_seq_length: 576
  image_token_index: 200025
  video_token_index: 200026
  multimodal_projector_bias: true
  projector_hidden_act: gelu
  projector_hidden_size: 6144
  vision_feature_layer: -1
  vision_feature_select_strategy: full
  quantization_config: {quant_method: mxfp8, activation_scheme: dynamic, weight_block_size: [1, 32],
    ignored_layers: [lm_head]}
  text_config: {architectures: [MiniMaxM3SparseForCausalLM], dtype: bfloat16, hidden_size: 6144,
    intermediate_size: 3072, num_hidden_layers: 60, num_attention_heads: 64, num_key_value_heads: 4, head_dim: 128,
    vocab_size: 200064, max_position_embeddings: 1048576, rms_norm_eps: 1.0e-6, use_gemma_norm: true,
    attention_output_gate: false, rope_theta: 5000000, rotary_dim: 64, partial_rotary_factor: 0.5,
    hidden_act: swigluoai, use_qk_norm: true, tie_word_embeddings: false, dense_intermediate_size: 12288,
    shared_intermediate_size: 3072, num_local_experts: 128, num_experts_per_tok: 4, n_shared_experts: 1,
    scoring_func: sigmoid, use_routing_bias: true, moe_layer_freq: &sparse !repeat [[0], 3, [1], 57],
    qk_norm_type: per_head, num_mtp_modules: 1, swiglu_alpha: 1.702, swiglu_limit: 7.0, routed_scaling_factor: 2.0,
    sparse_attention_config: &index {use_sparse_attention: true, sparse_index_dim: 128, sparse_num_index_heads: 4,
      sparse_topk_blocks: 16, sparse_block_size: 128, sparse_disable_index_value: *sparse, sparse_score_type: max,
      sparse_init_block: 0, sparse_local_block: 1, sparse_attention_freq: *sparse},
    small: {<<: *small, head_dim: 128, num_key_value_heads: 4, dense_intermediate_size: 64,
      shared_intermediate_size: 96, num_local_experts: 4, num_experts_per_tok: 2, moe_layer_freq: [0, 1],
      sparse_attention_config: {<<: *index, sparse_disable_index_value: [0, 1], sparse_attention_freq: [0, 1]}}}
  vision_config: {model_type: clip_vision_model, hidden_size: 1280, num_attention_heads: 16, num_hidden_layers: 32,
    intermediate_size: 5120, patch_size: 14, image_size: 2016, projection_dim: 6144, position_embedding_type: rope,
    rope_mode: 3d, rope_theta: 10000.0, hidden_act: gelu, layer_norm_eps: 1.0e-5, num_channels: 3,
    img_token_compression_config: *merging, vision_segment_max_frames: 4,
    small: {hidden_size: 48, num_attention_heads: 2, num_hidden_layers: 1, intermediate_size: 32}}
  small: {projector_hidden_size: 160}

qwen25_72b: {architectures: [Qwen2ForCausalLM], model_type: qwen2, torch_dtype: bfloat16, hidden_act: silu,
  hidden_size: 8192, intermediate_size: 29568, max_position_embeddings: 32768, num_attention_heads: 64,
  num_hidden_layers: 80, num_key_value_heads: 8, rms_norm_eps: 1.0e-6, rope_theta: 1000000.0,
  tie_word_embeddings: false, use_sliding_window: false, vocab_size: 152064, small: *small}
qwen3_32b_awq: {architectures: [Qwen3ForCausalLM], model_type: qwen3, torch_dtype: float16,
  <<: &qwen3 {attention_bias: false, head_dim: 128, hidden_act: silu, rms_norm_eps: 1.0e-6, vocab_size: 151936,
    num_attention_heads: 64, max_position_embeddings: 262144},
  hidden_size: 5120, intermediate_size: 25600, max_position_embeddings: 40960, max_window_layers: 64,
  num_hidden_layers: 64, num_key_value_heads: 8, rope_theta: 1000000, tie_word_embeddings: false,
  quantization_config: {bits: 4, group_size: 128, modules_to_not_convert: null, quant_method: awq, version: gemm,
    zero_point: true},
  small: {<<: *small, hidden_size: 128, intermediate_size: 384, max_window_layers: 2}}
qwen3_235b:
  <<: &qwen3_moe {<<: *qwen3, torch_dtype: bfloat16, decoder_sparse_step: 1, hidden_size: 4096,
    intermediate_size: 12288, mlp_only_layers: [], moe_intermediate_size: 1536, norm_topk_prob: true,
    num_experts: 128, num_experts_per_tok: 8, num_hidden_layers: 94, num_key_value_heads: 4, rope_theta: 5000000,
    small: &small_qwen {<<: *small, moe_intermediate_size: 96, num_experts: 4, num_experts_per_tok: 2}}
  architectures: [Qwen3MoeForCausalLM]
  model_type: qwen3_moe
  tie_word_embeddings: false
  quantization_config: *fp8
qwen3_vl:
  architectures: [Qwen3VLMoeForConditionalGeneration]
  model_type: qwen3_vl_moe
  tie_word_embeddings: false
  text_config: {<<: *qwen3_moe, model_type: qwen3_vl_moe_text, small: {<<: *small_qwen, head_dim: 128},
    rope_scaling: {mrope_interleaved: true, mrope_section: [24, 20, 20], rope_type: default}}
  vision_config: &qwen_vision {model_type: qwen3_vl_moe, deepstack_visual_indexes: [8, 16, 24], depth: 27,
    hidden_act: gelu_pytorch_tanh, hidden_size: 1152, in_channels: 3, intermediate_size: 4304, num_heads: 16,
    num_position_embeddings: 2304, out_hidden_size: 4096, patch_size: 16, spatial_merge_size: 2,
    temporal_patch_size: 2, small: {deepstack_visual_indexes: [], depth: 1, hidden_size: 32, intermediate_size: 32,
      num_heads: 2, num_position_embeddings: 4, out_hidden_size: 160}}
qwen3_next:
  <<: &hybrid {torch_dtype: bfloat16, attention_bias: false, full_attention_interval: 4, head_dim: 256,
    hidden_act: silu, hidden_size: 2048, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
    linear_num_key_heads: 16, linear_num_value_heads: 32, linear_value_head_dim: 128, max_position_embeddings: 262144,
    moe_intermediate_size: 512, num_attention_heads: 16, num_key_value_heads: 2, partial_rotary_factor: 0.25,
    rms_norm_eps: 1.0e-6, shared_expert_intermediate_size: 512, tie_word_embeddings: false,
    small: &small_hybrid {<<: *small_qwen, head_dim: 256, num_hidden_layers: 4, linear_key_head_dim: 8,
      linear_num_key_heads: 2, linear_num_value_heads: 4, linear_value_head_dim: 8, shared_expert_intermediate_size: 32}}
  architectures: [Qwen3NextForCausalLM]
  model_type: qwen3_next
  decoder_sparse_step: 1
  intermediate_size: 5120
  mlp_only_layers: []
  norm_topk_prob: true
  num_experts: 512
  num_experts_per_tok: 10
  num_hidden_layers: 48
  rope_theta: 10000000
  vocab_size: 151936
qwen36:
  architectures: [Qwen3_5MoeForConditionalGeneration]
  model_type: qwen3_5_moe
  tie_word_embeddings: false
  text_config: {<<: *hybrid, model_type: qwen3_5_moe_text, attn_output_gate: true, mamba_ssm_dtype: float32,
    layer_types: !repeat [&period [linear_attention, linear_attention, linear_attention, full_attention], 10],
    mtp_num_hidden_layers: 1, mtp_use_dedicated_embeddings: false, num_experts: 256, num_experts_per_tok: 8,
    num_hidden_layers: 40, vocab_size: 248320, small: {<<: *small_hybrid, layer_types: *period},
    rope_parameters: {mrope_interleaved: true, mrope_section: [11, 11, 10], partial_rotary_factor: 0.25,
      rope_theta: 10000000, rope_type: default}}
  vision_config: {<<: *qwen_vision, model_type: qwen3_5_moe, deepstack_visual_indexes: [], out_hidden_size: 2048}

gemma4:
  architectures: [Gemma4ForConditionalGeneration]
  model_type: gemma4
  dtype: bfloat16
  audio_config: null
  tie_word_embeddings: true
  vision_soft_tokens_per_image: 280
  text_config: {model_type: gemma4_text, attention_bias: false, attention_k_eq_v: true, enable_moe_block: false,
    expert_intermediate_size: null, final_logit_softcapping: 30.0, global_head_dim: 512, head_dim: 256,
    hidden_activation: gelu_pytorch_tanh, hidden_size: 5376, hidden_size_per_layer_input: 0, intermediate_size: 21504,
    layer_types: !repeat [&six !repeat [[sliding_attention], 5, [full_attention], 1], 10],
    max_position_embeddings: 262144, num_attention_heads: 32, num_experts: null, num_global_key_value_heads: 4,
    num_hidden_layers: 60, num_key_value_heads: 16, num_kv_shared_layers: 0, rms_norm_eps: 1.0e-6,
    rope_parameters: {sliding_attention: {rope_theta: 10000.0, rope_type: default},
      full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional}},
    sliding_window: 1024, tie_word_embeddings: true, top_k_experts: null, use_bidirectional_attention: vision,
    use_double_wide_mlp: false, vocab_size: 262144, vocab_size_per_layer_input: 262144,
    small: {<<: *small, pad_token_id: 0, num_hidden_layers: 6, layer_types: *six, global_head_dim: 64,
      num_global_key_value_heads: 1}}
  vision_config: {model_type: gemma4_vision, attention_bias: false, default_output_length: 280, global_head_dim: 72,
    head_dim: 72, hidden_activation: gelu_pytorch_tanh, hidden_size: 1152, intermediate_size: 4304,
    num_attention_heads: 16, num_hidden_layers: 27, num_key_value_heads: 16, patch_size: 16, pooling_kernel_size: 3,
    position_embedding_size: 10240, rope_parameters: {rope_theta: 100.0, rope_type: default}, standardize: true,
    use_clipped_linears: false, small: {hidden_size: 144, intermediate_size: 32, num_attention_heads: 2,
      num_key_value_heads: 2, num_hidden_layers: 1, position_embedding_size: 8}}

gpt_oss_20b: &oss {architectures: [GptOssForCausalLM], model_type: gpt_oss, attention_bias: true,
  experts_per_token: 4, head_dim: 64, hidden_act: silu, hidden_size: 2880, initial_context_length: 4096,
  intermediate_size: 2880, layer_types: !repeat [&two [sliding_attention, full_attention], 12],
  max_position_embeddings: 131072, num_attention_heads: 64, num_experts_per_tok: 4, num_hidden_layers: 24,
  num_key_value_heads: 8, num_local_experts: 32, rms_norm_eps: 1.0e-5, rope_theta: 150000, sliding_window: 128,
  rope_scaling: {rope_type: yarn, beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, truncate: false,
    original_max_position_embeddings: 4096},
  swiglu_limit: 7.0, tie_word_embeddings: false, vocab_size: 201088,
  quantization_config: {quant_method: mxfp4, modules_to_not_convert: [lm_head]},
  small: {<<: *small, intermediate_size: 160, layer_types: *two, num_local_experts: 5}}
gpt_oss_120b: &oss_120b {<<: *oss, num_hidden_layers: 36, num_local_experts: 128, layer_types: !repeat [*two, 18]}
gpt_oss_unsloth: {<<: *oss_120b, torch_dtype: bfloat16, unsloth_fixed: true,
  quantization_config: {quant_method: bitsandbytes, _load_in_4bit: true, _load_in_8bit: false, load_in_4bit: true,
    load_in_8bit: false, bnb_4bit_compute_dtype: bfloat16, bnb_4bit_quant_storage: uint8, bnb_4bit_quant_type: nf4,
    bnb_4bit_use_double_quant: true, llm_int8_enable_fp32_cpu_offload: false, llm_int8_has_fp16_weight: false,
    llm_int8_skip_modules: [router, lm_head, embed_tokens], llm_int8_threshold: 6.0}}

llama_405b: {architectures: [LlamaForCausalLM], model_type: llama, torch_dtype: bfloat16, attention_bias: false,
  hidden_act: silu, hidden_size: 16384, intermediate_size: 53248, max_position_embeddings: 131072, mlp_bias: false,
  num_attention_heads: 128, num_hidden_layers: 126, num_key_value_heads: 8, pretraining_tp: 1, rms_norm_eps: 1.0e-5,
  rope_scaling: &llama3 {rope_type: llama3, factor: 8.0, high_freq_factor: 4.0, low_freq_factor: 1.0,
    original_max_position_embeddings: 8192},
  rope_theta: 500000.0, tie_word_embeddings: false, vocab_size: 128256,
  quantization_config: {quant_method: fbgemm_fp8, activation_scale_ub: 1200.0, modules_to_not_convert: [lm_head]},
  small: {<<: *small, num_hidden_layers: 3}}
llama4_scout: &scout
  architectures: [Llama4ForConditionalGeneration]
  model_type: llama4
  torch_dtype: bfloat16
  boi_token_index: 200080
  eoi_token_index: 200081
  image_token_index: 200092
  tie_word_embeddings: false
  text_config: &llama4 {model_type: llama4_text, torch_dtype: bfloat16, attention_bias: false,
    attention_chunk_size: 8192, attn_scale: 0.1, floor_scale: 8192, for_llm_compressor: false, head_dim: 128,
    hidden_act: silu, hidden_size: 5120, interleave_moe_layer_step: 1, intermediate_size: 8192,
    intermediate_size_mlp: 16384, max_position_embeddings: 262144, no_rope_layers: !repeat [[1, 1, 1, 0], 12],
    num_attention_heads: 40, num_experts_per_tok: 1, num_hidden_layers: 48, num_key_value_heads: 8,
    num_local_experts: 16, rms_norm_eps: 1.0e-5, rope_scaling: *llama3, rope_theta: 500000.0, use_qk_norm: true,
    vocab_size: 202048, small: {<<: *small, intermediate_size_mlp: 64, no_rope_layers: [1, 0], num_local_experts: 3}}
  vision_config: {model_type: llama4_vision_model, hidden_act: gelu, hidden_size: 1408, image_size: 336,
    intermediate_size: 5632, multi_modal_projector_bias: false, norm_eps: 1.0e-5, num_attention_heads: 16,
    num_channels: 3, num_hidden_layers: 34, patch_size: 14, pixel_shuffle_ratio: 0.5, projector_input_dim: 4096,
    projector_output_dim: 4096, rope_theta: 10000, vision_feature_layer: -1, vision_feature_select_strategy: default,
    vision_output_dim: 4096, small: {hidden_size: 32, intermediate_size: 128, num_attention_heads: 2,
      num_hidden_layers: 1, projector_input_dim: 16, projector_output_dim: 16, vision_output_dim: 16}}
llama4_maverick: {<<: *scout, quantization_config: *channels, text_config: {<<: *llama4, num_local_experts: 128,
  interleave_moe_layer_step: 2, max_position_embeddings: 1048576, rope_scaling: null, use_qk_norm: false}}

mixtral_8x22b: {architectures: [MixtralForCausalLM], model_type: mixtral, torch_dtype: bfloat16, hidden_act: silu,
  hidden_size: 6144, intermediate_size: 16384, max_position_embeddings: 65536, num_attention_heads: 48,
  num_experts_per_tok: 2, num_hidden_layers: 56, num_key_value_heads: 8, num_local_experts: 8, rms_norm_eps: 1.0e-5,
  rope_theta: 1000000, sliding_window: null, tie_word_embeddings: false, vocab_size: 32000, small: *small}
devstral: {dim: 5120, n_layers: 40, head_dim: 128, hidden_dim: 32768, n_heads: 32, n_kv_heads: 8,
  rope_theta: 1000000000.0, norm_eps: 1.0e-5, vocab_size: 131072}
