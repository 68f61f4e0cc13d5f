"""The architectures that are read from GGUF, each as a model of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.formats.gguf import changes, modules
from shardload.loader.formats.gguf import config as read
from shardload.loader.formats.gguf.modules import Modules, attention, each_expert, mlp, trunk
from shardload.loader.formats.gguf.settings import HeaderSettings

Reader = Callable[[HeaderSettings, JsonObject], None]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    modules: Modules
    readers: tuple[Reader, ...]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that files do not state, and that llama.cpp always uses."""
    optional: Mapping[str, str] = field(default_factory=dict)
    """Settings that say whether the layers have a tensor, with its names in a file."""
    applies: Callable[[HeaderSettings], object] = lambda header: True
    """Tells it from those after it, where GGUF has one name for several."""

    def config(self, header: HeaderSettings) -> JsonObject:
        """Whatever is wrong is noted in `header`."""
        config: JsonObject = {"architectures": [self.class_name], "model_type": self.model_type}
        for reader in (read.common, *self.readers):
            reader(header, config)
        read.review_the_rest(header)
        present = {key: any(map(header.has, names.split())) for key, names in self.optional.items()}
        return {**config, **self.fixed, **present}


def _states(key: str) -> Callable[[HeaderSettings], object]:
    return lambda header: header.get(key)


_SILU, _GELU = {"hidden_act": "silu"}, {"hidden_activation": "gelu_pytorch_tanh"}
_QKV_BIAS = "attn_q.bias attn_qkv.bias"
_ATTENTION_BIAS = {"attention_bias": _QKV_BIAS}
_BIASES = {**_ATTENTION_BIAS, "mlp_bias": "ffn_up.bias"}

_PLAIN = (read.dense, read.attention)
_PARTIAL = partial(read.attention, partial=True)
_SHARED = partial(read.qwen_experts, shared=True)

_DENSE = (*trunk(), *attention(), *mlp())
_LLAMA_ATTENTION = (*trunk(), *attention(changes.halves))
_LLAMA = (*_LLAMA_ATTENTION, *mlp())
_GEMMA = (*trunk(changes.less_one, *modules.GEMMA_NORMS), *attention(norm=changes.less_one), *mlp())
_QWEN35 = (
    *trunk(changes.less_one),
    *attention(norm=changes.less_one, queries="2*heads"),
    *modules.LINEAR_ATTENTION,
)
_DEEPSEEK = (*trunk(), *modules.LATENT_ATTENTION, *mlp(), *modules.ROUTED_EXPERTS)
_DEEPSEEK_READERS = (read.dense, read.latent_attention, read.routed_experts)
_GLM = (*trunk(changes.unchanged, *modules.GLM_NORMS), *modules.FUSED_MLP)

_LLAMAS = (
    Architecture(
        "mixtral",
        "MixtralForCausalLM",
        (*_LLAMA_ATTENTION, *each_expert("block_sparse_moe", "w1 w3 w2", "mlp")),
        (*_PLAIN, read.window, read.experts),
        _SILU,
        applies=_states("expert_count"),
    ),
    Architecture(
        "mistral",
        "MistralForCausalLM",
        _LLAMA,
        (*_PLAIN, read.window),
        _SILU,
        applies=_states(read.WINDOW),
    ),
    Architecture("llama", "LlamaForCausalLM", _LLAMA, _PLAIN, _SILU, _BIASES),
)
_GLM4 = Architecture(
    "glm4",
    "Glm4ForCausalLM",
    (*_GLM, *attention()),
    (read.dense, _PARTIAL),
    optional=_ATTENTION_BIAS,
)
_GRANITES = (
    Architecture(
        "granitemoe",
        "GraniteMoeForCausalLM",
        (*_LLAMA_ATTENTION, *modules.GRANITE_STACKS),
        (*_PLAIN, read.granite, read.experts),
        optional=_ATTENTION_BIAS,
        applies=_states("expert_count"),
    ),
    Architecture("granite", "GraniteForCausalLM", _LLAMA, (*_PLAIN, read.granite), {}, _BIASES),
)

ARCHITECTURES: dict[str, tuple[Architecture, ...]] = {
    "llama": _LLAMAS,
    "mistral3": (
        Architecture(
            "ministral3",
            "Ministral3ForCausalLM",
            _LLAMA,
            (*_PLAIN, read.mistral3, read.ministral3),
            applies=_states(read.TEMPERATURE),
        ),
        *(replace(each, readers=(*each.readers, read.mistral3)) for each in _LLAMAS),
    ),
    "qwen2": (Architecture("qwen2", "Qwen2ForCausalLM", _DENSE, _PLAIN, _SILU),),
    "qwen2moe": (
        Architecture(
            "qwen2_moe",
            "Qwen2MoeForCausalLM",
            (*trunk(), *attention(), *each_expert(), *modules.QWEN_SHARED),
            (*_PLAIN, _SHARED),
            {"norm_topk_prob": False},
            {"qkv_bias": _QKV_BIAS},
        ),
    ),
    "qwen3": (Architecture("qwen3", "Qwen3ForCausalLM", _DENSE, _PLAIN, _SILU, _ATTENTION_BIAS),),
    "qwen3moe": (
        Architecture(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            (*trunk(), *attention(), *each_expert()),
            (*_PLAIN, read.qwen_experts),
            {**_SILU, "norm_topk_prob": True},
            _ATTENTION_BIAS,
        ),
    ),
    "qwen35": (
        Architecture(
            "qwen3_5_text",
            "Qwen3_5ForCausalLM",
            (*_QWEN35, *mlp()),
            (read.dense, _PARTIAL, read.qwen35),
        ),
    ),
    "qwen35moe": (
        Architecture(
            "qwen3_5_moe_text",
            "Qwen3_5MoeForCausalLM",
            (*_QWEN35, *modules.QWEN_STACKS, *modules.QWEN_SHARED),
            (_PARTIAL, read.qwen35, _SHARED),
        ),
    ),
    "gemma2": (Architecture("gemma2", "Gemma2ForCausalLM", _GEMMA, (*_PLAIN, read.gemma2), _GELU),),
    "gemma3": (
        Architecture("gemma3_text", "Gemma3ForCausalLM", _GEMMA, (*_PLAIN, read.gemma3), _GELU),
    ),
    "gemma4": (
        Architecture(
            "gemma4_text",
            "Gemma4ForCausalLM",
            (
                *trunk(changes.unchanged, *modules.GEMMA_NORMS),
                *attention(),
                *mlp(),
                *modules.GEMMA4,
            ),
            (read.gemma4,),
            _GELU,
        ),
    ),
    "phi3": (
        Architecture(
            "phi3",
            "Phi3ForCausalLM",
            (*trunk(), *modules.FUSED_ATTENTION, *modules.FUSED_MLP),
            (read.dense, _PARTIAL, read.window, read.phi3),
        ),
    ),
    "gpt-oss": (
        Architecture(
            "gpt_oss",
            "GptOssForCausalLM",
            (*trunk(), *attention(), *modules.GPT_OSS),
            (read.attention, read.alternating, read.experts, read.gpt_oss),
            optional=_ATTENTION_BIAS,
        ),
    ),
    "deepseek2": (
        Architecture(
            "deepseek_v3",
            "DeepseekV3ForCausalLM",
            _DEEPSEEK,
            _DEEPSEEK_READERS,
            applies=read.has_sigmoid_gates,
        ),
        Architecture("deepseek_v2", "DeepseekV2ForCausalLM", _DEEPSEEK, _DEEPSEEK_READERS),
    ),
    "glm4": (
        # The language model of GLM-4V, whose rotary pairs the converter takes apart.
        replace(_GLM4, modules=(*_GLM, *attention(changes.pairs)), applies=read.has_sections),
        _GLM4,
    ),
    "glm4moe": (
        Architecture(
            "glm4_moe",
            "Glm4MoeForCausalLM",
            (*_DENSE, *modules.ROUTED_EXPERTS),
            (read.dense, _PARTIAL, read.routed_experts, read.text_positions),
            optional={**_ATTENTION_BIAS, "use_qk_norm": "attn_q_norm.weight"},
        ),
    ),
    "granite": _GRANITES,
    "granitemoe": _GRANITES,
}
"""By `general.architecture`."""


def architecture_name(values: Mapping[str, Any], source: str) -> str:
    if (kind := values.get("general.type", "model")) != "model":
        raise CheckpointError(
            f"{source} is a GGUF file of the type {quote(kind)}, and only models are read from "
            "GGUF; give the model's file, and any adapter as safetensors"
        )
    name = values.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise CheckpointError(
            f"{source} has the GGUF architecture {quote(name)}; supported are "
            f"{', '.join(ARCHITECTURES)}. Use the safetensors release of this model"
        )
    if "prism.hadamard.version" in values:
        raise CheckpointError(
            f"the weights of {source} are rotated by Hadamard matrices (prism.hadamard), which is "
            "not supported; choose another quantization of this model"
        )
    return name
