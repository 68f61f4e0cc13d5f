"""The tensors of the architectures: their names in transformers, and their shapes in a file."""

from functools import partial
from typing import NamedTuple

from shardload.loader.formats.gguf import changes
from shardload.loader.formats.gguf.changes import Change


class Module(NamedTuple):
    name: str
    """In a layer, unless it starts with `model.` or is the head. `{}` is each expert's number."""
    shapes: str
    """Of each stored tensor, with commas between. A size is a sum of products of `SIZES`."""
    change: Change = changes.unchanged
    stored: str = ""
    """GGUF's names, with commas between, and `name` is then that of a tensor.

    Without them, the `gguf` package gives the name, for the module's weight and its bias.
    """


Modules = tuple[Module, ...]

SIZES = {
    "vocab_size": "vocabulary",
    "hidden_size": "hidden",
    "num_hidden_layers": "layers",
    "intermediate_size": "mlp",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "experts"),
    "moe_intermediate_size": "expert",
    "shared_expert_intermediate_size": "shared",
    "n_shared_experts": "shared_experts",
    "hidden_size_per_layer_input": "per_layer",
    "q_lora_rank": "q_rank",
    "kv_lora_rank": "kv_rank",
    "qk_rope_head_dim": "rope",
    "qk_nope_head_dim": "nope",
    "v_head_dim": "value_head",
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_head",
    "linear_value_head_dim": "value_head",
    "linear_conv_kernel_dim": "kernel",
}
"""The short name for each of a config's sizes."""


def trunk(norm: Change = changes.unchanged, *more_norms: str) -> Modules:
    norms = ("model.norm", "input_layernorm", "post_attention_layernorm", *more_norms)
    return (
        Module("model.embed_tokens", "vocabulary hidden"),
        Module("lm_head", "vocabulary hidden"),
        *(Module(name, "hidden", norm) for name in norms),
    )


def attention(
    rotated: Change = changes.unchanged, norm: Change = changes.unchanged, queries: str = "heads"
) -> Modules:
    return (
        Module("self_attn.q_proj", f"{queries}*head hidden", rotated),
        Module("self_attn.k_proj", "kv_heads*head hidden", rotated),
        Module("self_attn.v_proj", "kv_heads*head hidden"),
        Module("self_attn.o_proj", "hidden heads*head"),
        Module("self_attn.q_norm", "head", norm),
        Module("self_attn.k_norm", "head", norm),
    )


def mlp(name: str = "mlp", width: str = "mlp") -> Modules:
    return (
        Module(f"{name}.gate_proj", f"{width} hidden"),
        Module(f"{name}.up_proj", f"{width} hidden"),
        Module(f"{name}.down_proj", f"hidden {width}"),
    )


_GATE, _UP, _DOWN = (f"ffn_{part}_exps" for part in ("gate", "up", "down"))


def each_expert(
    block: str = "mlp", parts: str = "gate_proj up_proj down_proj", width: str = "expert"
) -> Modules:
    gate, up, down = (f"{block}.experts.{{}}.{part}.weight" for part in parts.split())
    return (
        Module(f"{block}.gate", "experts hidden"),
        Module(gate, f"experts {width} hidden", stored=f"{_GATE}.weight"),
        Module(up, f"experts {width} hidden", stored=f"{_UP}.weight"),
        Module(down, f"experts hidden {width}", stored=f"{_DOWN}.weight"),
    )


def _stacks(router: str, gate_up: str, down: str, width: str = "expert") -> Modules:
    shape = f"experts {width} hidden"
    return (
        Module(f"{router}.weight", "experts hidden", stored="ffn_gate_inp.weight"),
        Module(gate_up, f"{shape}, {shape}", changes.joined, f"{_GATE}.weight, {_UP}.weight"),
        Module(down, f"experts hidden {width}", stored=f"{_DOWN}.weight"),
    )


FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": (_GATE, _UP),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""A converter may join the rows of these, whatever the model does."""

FUSED_MLP = (Module("mlp.gate_up_proj", "2*mlp hidden"), Module("mlp.down_proj", "hidden mlp"))
FUSED_ATTENTION = (
    Module("self_attn.qkv_proj", "heads*head+2*kv_heads*head hidden"),
    Module("self_attn.o_proj", "hidden heads*head"),
)
GEMMA_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")
GLM_NORMS = ("post_self_attn_layernorm", "post_mlp_layernorm")
QWEN_SHARED = (*mlp("mlp.shared_expert", "shared"), Module("mlp.shared_expert_gate", "1 hidden"))
QWEN_STACKS = _stacks("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
GRANITE_STACKS = _stacks(
    "block_sparse_moe.router.layer",
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.output_linear.weight",
    "mlp",
)
ROUTED_EXPERTS = (
    *each_expert(),
    *mlp("mlp.shared_experts", "shared_experts*expert"),
    Module("mlp.gate.e_score_correction_bias", "experts", stored="exp_probs_b.bias"),
)
LATENT_ATTENTION = (
    Module("self_attn.q_proj", "heads*nope+heads*rope hidden"),
    Module("self_attn.q_a_proj", "q_rank hidden"),
    Module("self_attn.q_a_layernorm", "q_rank"),
    Module("self_attn.q_b_proj", "heads*nope+heads*rope q_rank"),
    Module("self_attn.kv_a_proj_with_mqa", "kv_rank+rope hidden"),
    Module("self_attn.kv_a_layernorm", "kv_rank"),
    Module("self_attn.kv_b_proj", "heads*nope+heads*value_head kv_rank"),
    Module(
        "self_attn.kv_b_proj.weight",
        "heads kv_rank nope, heads value_head kv_rank",
        changes.latent,
        "attn_k_b.weight, attn_v_b.weight",
    ),
    Module("self_attn.o_proj", "hidden heads*value_head"),
)

_VALUES = "value_heads*value_head"
_CHANNELS = f"2*key_heads*key_head+{_VALUES}"
LINEAR_ATTENTION = (
    Module("linear_attn.in_proj_qkv", f"{_CHANNELS} hidden", changes.grouped_after_keys),
    Module("linear_attn.conv1d", f"{_CHANNELS} 1 kernel", changes.grouped_after_keys),
    Module("linear_attn.in_proj_z", f"{_VALUES} hidden", changes.grouped),
    Module("linear_attn.in_proj_a", "value_heads hidden", changes.grouped),
    Module("linear_attn.in_proj_b", "value_heads hidden", changes.grouped),
    Module("linear_attn.dt_bias", "value_heads", changes.grouped, "ssm_dt.bias"),
    Module("linear_attn.A_log", "value_heads", changes.log_of_decay, "ssm_a"),
    Module("linear_attn.norm", "value_head"),
    Module("linear_attn.out_proj", f"hidden {_VALUES}", partial(changes.grouped, dim=1)),
)

GEMMA4 = (
    Module("model.embed_tokens_per_layer", "vocabulary layers*per_layer"),
    Module("model.per_layer_model_projection", "layers*per_layer hidden"),
    Module("model.per_layer_projection_norm", "per_layer"),
    Module("per_layer_input_gate", "per_layer hidden"),
    Module("per_layer_projection", "hidden per_layer"),
    Module("post_per_layer_input_norm", "hidden"),
    Module("layer_scalar", "1", stored="layer_output_scale.weight"),
    Module("pre_feedforward_layernorm_2", "hidden"),
    Module("post_feedforward_layernorm_1", "hidden"),
    Module("post_feedforward_layernorm_2", "hidden"),
    Module("router.scale", "hidden", stored="ffn_gate_inp.scale"),
    Module("router.per_expert_scale", "experts", stored=f"{_DOWN}.scale"),
    *_stacks("router.proj", "experts.gate_up_proj", "experts.down_proj"),
)

GPT_OSS = (
    Module("self_attn.sinks", "heads", stored="attn_sinks.weight"),
    Module("mlp.router", "experts hidden"),
    Module(
        "mlp.experts.gate_up_proj",
        "experts mlp hidden, experts mlp hidden",
        changes.interleaved,
        f"{_GATE}.weight, {_UP}.weight",
    ),
    Module(
        "mlp.experts.gate_up_proj_bias",
        "experts mlp, experts mlp",
        changes.interleaved,
        f"{_GATE}.bias, {_UP}.bias",
    ),
    Module("mlp.experts.down_proj", "experts hidden mlp", changes.transposed, f"{_DOWN}.weight"),
    Module("mlp.experts.down_proj_bias", "experts hidden", stored=f"{_DOWN}.bias"),
)
