"""The keys that each exporter writes into a `quantization_config`. Any other is refused.

A key is listed if a reader acts on it, if the tensors themselves show what it says, or if it cannot
change the weights' values: it is about calibration, kernels, activations or the choice of modules.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from shardload.loader.core.errors import quote

Keys = Mapping[str, "Keys | str | None"]
"""Each with the keys inside it, or with why it must not be set. None takes any value."""
_EACH = "*"  # Any name of a module or a group.


def _keys(names: str) -> dict[str, Keys | str | None]:
    return dict.fromkeys(names.split())


_ROTATED = "the weights alone do not define a model whose activations are rotated"
_ANY_MODULE = dict.fromkeys(
    _keys("rotation rotation_config rotation_configs hadamard_config spinquant_config"), _ROTATED
) | {"adapter": "remove the key, and give the adapter that it names in adapters (--adapter)"}
_ANY_METHOD = _ANY_MODULE | _keys("""
    quant_method modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules
    packed_modules_mapping lm_head dequantize kv_cache_scheme kv_cache_quant_algo producer provider
    """)

# With the keys of its releases since 2023, and of optimum.
_TRANSFORMERS_GPTQ = _keys("""
    bits group_size sym desc_act format checkpoint_format backend meta act_group_aware batch_size
    block_name_to_quantize cache_block_outputs damp_percent dataset max_input_length model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize inside_layer_modules pad_token_id
    tokenizer true_sequential use_cuda_fp16 use_exllama use_exllama_v2 disable_exllama
    disable_exllamav2 exllama_config
    """)
_AUTO_GPTQ = _keys("static_groups model_name_or_path model_file_base_name") | {
    "is_marlin_format": "Marlin's order of the codes is not supported",
    "awq_gemm_checkpoint": "set quant_method to awq",
}
_AWQ = _keys("version zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse")

_GPTQMODEL_MODULE = _ANY_MODULE | _keys("""
    bits group_size sym desc_act pack_dtype act_group_aware damp_percent damp_auto_increment mse
    static_groups true_sequential fallback failsafe foem gptaq hessian smooth smoother activation
    hyb_act
    """)
_GPTQMODEL = _GPTQMODEL_MODULE | _keys("method format checkpoint_format meta pack_impl")
_GPTQMODEL["dynamic"] = {_EACH: _GPTQMODEL_MODULE}
_GPTQMODEL_FP8 = _keys("fmt format weight_block_size weight_scale_method weight_scale_semantics")

_AUTO_ROUND_MODULE = _ANY_MODULE | _keys("""
    bits group_size sym data_type scale_dtype super_bits super_group_size act_bits act_data_type
    act_dynamic act_group_size act_sym in_blocks fixed_by_user
    """)
_AUTO_ROUND = _AUTO_ROUND_MODULE | _keys("""
    autoround_version packing_format backend vllm_backend amp batch_size train_bs dataset iters lr
    minmax_lr nsamples n_samples seqlen enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input use_quant_input gradient_accumulate_steps low_gpu_mem_usage regex_config
    block_name_to_quantize to_quant_block_names quant_block_list supported_types static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity
    attention_input_activations fp8_dtype_flavor model_free
    """)
_AUTO_ROUND["extra_config"] = {_EACH: _AUTO_ROUND_MODULE}

_GROUPED = _ANY_METHOD | _TRANSFORMERS_GPTQ | _AUTO_GPTQ | _AWQ | _GPTQMODEL | _AUTO_ROUND
_GROUPED["dynamic"] = {_EACH: _GPTQMODEL_MODULE | _AUTO_ROUND_MODULE}

_WEIGHTS = _keys("""
    num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype
    zp_dtype observer observer_kwargs
    """)
_GROUP = _keys("targets format input_activations output_activations") | {"weights": _WEIGHTS}
_SPARSITY = "format targets ignore global_sparsity sparsity_structure registry_requires_subclass"
_COMPRESSED_TENSORS = _ANY_METHOD | _keys("""
    format version quant_type quantization_status global_compression_ratio run_compressed
    use_optimized_inference attention_input_activations fp8_dtype_flavor
    """)
_COMPRESSED_TENSORS |= {
    "config_groups": {_EACH: _GROUP},
    "sparsity_config": _keys(_SPARSITY),
    "moe_sparsity_config": "the weights alone do not define a model whose experts are pruned",
    "transform_config": {"config_groups": f"it has rotations, and {_ROTATED}"},
}
_COMPRESSED_TENSORS["quantization_config"] = dict(_COMPRESSED_TENSORS)  # In early releases.

_MODELOPT_LAYER = _keys("quant_algo group_size pre_quant_scale") | {
    "has_zero_point": "that is supported for none of ModelOpt's algorithms"
}
_MODELOPT = _ANY_METHOD | _MODELOPT_LAYER
_MODELOPT |= _keys("""
    quant_library quant_type kv_cache_quantized_layers kv_cache_schema_version
    kv_cache_deployment_supported moe_quant_algo
    """) | {
    "quantized_layers": {_EACH: _MODELOPT_LAYER},
    "config_groups": {_EACH: _GROUP | _MODELOPT_LAYER},
}
_MODELOPT["quantization"] = dict(_MODELOPT)

# The tensors show the format of the experts, so the keys that announce it are harmless.
_FP8 = _MODELOPT | _GPTQMODEL | _GPTQMODEL_FP8 | _AUTO_ROUND
_FP8 |= _keys("""
    activation_scheme activation_scale_ub scale_fmt weight_per_tensor act_per_tensor expert_dtype
    store_dtype routed_experts_quant_method is_checkpoint_fp8_serialized
    """) | {"dynamic": {_EACH: _GPTQMODEL_MODULE | _GPTQMODEL_FP8}}

_BITSANDBYTES = _ANY_METHOD | _GPTQMODEL
_BITSANDBYTES |= _keys("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
    bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    block_size compress_statistics bnb_quant_type bnb_block_size bnb_compress_statistics
    """)
BITSANDBYTES_STATE = _keys(
    "quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset"
)
"""Beside each weight."""

KEYS: Mapping[str, Keys] = {
    **dict.fromkeys(("gptq", "awq"), _GROUPED),
    "auto-round": _GROUPED | _keys("fmt activation_scheme weight_block_size"),
    **dict.fromkeys(("fp8", "mxfp8"), _FP8),
    "fbgemm-fp8": _ANY_METHOD | _keys("activation_scale_ub"),
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT,
    "mxfp4": _ANY_METHOD,
    "bitsandbytes": _BITSANDBYTES,
}
"""By `quant_method`."""

_UNKNOWN = (
    "shardload does not know this key, and it may change what the weights mean. If you know that "
    "it does not, remove it"
)


def refused_keys(stated: Mapping[str, Any], known: Keys, path: str = "") -> Iterator[str]:
    """An unknown key counts even if it is false, since its default may be true."""
    for key, value in stated.items():
        rule = known.get(key, known.get(_EACH, _UNKNOWN))
        if isinstance(rule, str):
            if value or (rule is _UNKNOWN and value not in (None, "", [], {})):
                yield f"{quote(key)}{path and f' in {quote(path[1:])}'} is {quote(value)}; {rule}"
        elif rule and isinstance(value, Mapping):
            yield from refused_keys(value, rule, f"{path}.{key}")
