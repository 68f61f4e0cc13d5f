"""What the checks of a load must know of SGLang's layers."""

import itertools
import re
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.linear import LinearBase, QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from shardload.loader.capture.coverage import Layers
from shardload.loader.transfer.extents import Extent

_IS_STORED = re.compile(r"is_checkpoint_\w+_serialized")
_COUNT_EXPERTS = ("LagunaForCausalLM", "LingV3ForCausalLMDSparkMLA")

NEVER_STORED = {
    "FalconH1ForCausalLM": ("*.q_norm.weight", "*.k_norm.weight"),
    "GlmOcrForConditionalGeneration": (
        "visual.embeddings",
        "visual.post_conv_layernorm",
        "model.layers.*.qkv_proj.bias",
    ),
    "MllamaForConditionalGeneration": ("vision_model.*.self_attn.*.bias",),
}
"""Parameters that SGLang gives a model but that its checkpoints lack: unused, or biases of zero."""


class SglangLayers(Layers):
    """With `is_partial`, the load is meant to leave parameters as they are."""

    reported = ()  # Few of SGLang's models say what they have loaded, so only writes count.

    def __init__(self, model_config: Any, *, is_partial: bool) -> None:
        self._is_draft, self._is_partial = model_config.is_draft_model, is_partial
        config = model_config.hf_text_config
        self.config = None if self._is_draft or is_partial else config
        # For CPUs, SGLang enlarges the sizes that the ranks cannot share, and notes the old ones.
        self._is_enlarged = any(
            old
            != getattr(
                config, key.removeprefix("original_").replace("total_num_kv", "num_key_value"), old
            )
            for key, old in vars(config).items()
            if key.startswith("original_") and key != "original_max_position_embeddings"
        )
        self._ranks: int = get_parallel().tp_size

    def is_required(self, layer: Any, attribute: str) -> bool:
        if self._is_partial or (self._is_draft and isinstance(layer, VocabParallelEmbedding)):
            return False  # A draft model may get the target's embeddings later.
        return super().is_required(layer, attribute)

    def makes_scales(self, quant_method: object) -> bool:
        settings = getattr(getattr(quant_method, "quant_config", None), "__dict__", {})
        stored = [value for key, value in settings.items() if _IS_STORED.fullmatch(key)]
        return bool(stored and not any(stored)) or super().makes_scales(quant_method)

    def parts(self, layer: Any, param: torch.Tensor) -> dict[str, torch.Tensor]:
        sizes = getattr(layer, "output_partition_sizes", ())
        if not isinstance(layer, LinearBase) or len(sizes) < 2:
            return {}
        if (dim := getattr(param, "output_dim", None)) is None:
            if param.shape != (len(sizes),):
                return {}
            dim, sizes = 0, [1] * len(sizes)  # One scale for each part.
        # Packed values and the scales of blocks are fewer than the outputs, in proportion.
        ends = [end * param.shape[dim] // sum(sizes) for end in itertools.accumulate(sizes[:-1])]
        is_qkv = isinstance(layer, QKVParallelLinear) and len(sizes) == 3
        names = "qkv" if is_qkv else map(str, range(len(sizes)))
        return dict(zip(names, param.data.tensor_split(ends, dim), strict=True))

    def pads_unasked(self, layer: Any) -> bool:
        return (
            isinstance(layer, LinearBase) and layer.quant_config is None and not self._is_enlarged
        )

    def stacks_experts(self, layer: Any) -> bool:
        return isinstance(layer, FusedMoE)

    def takes_samples(self, model: Any) -> bool:
        kind = type(model)
        counts = kind.__name__ in _COUNT_EXPERTS or hasattr(model, "validate_loaded_weights")
        return kind.__module__.startswith("sglang.") and not counts and not self._is_partial

    def expert_rows(self, layer: Any) -> list[int] | None:
        experts = list(range(layer._num_global_routed))
        if self.makes_scales(layer.quant_method):
            return None
        if layer.uses_expert_location and (placement := get_global_expert_location_metadata()):
            by_layer = placement.physical_to_logical_map_cpu[layer.layer_id :][:1].tolist()
            if by_layer != [experts]:  # Some are held twice, or have been moved.
                return None
        return list(map(layer._map_global_expert_id_to_local_expert_id, experts))

    def expert_elements(self, layer: Any, attribute: str) -> int | None:
        if layer.quant_config is not None or attribute not in ("w13_weight", "w2_weight"):
            return None
        config = layer.moe_runner_config
        matrices = 2 if attribute == "w13_weight" and config.is_gated else 1
        return int(matrices * layer.hidden_size_unpadded * config.intermediate_size_per_partition)

    def shares(self, layer: Any, place: Extent) -> int | None:
        if isinstance(layer, FusedMoE):
            return int(layer.moe_tp_size * layer.moe_ep_size)
        if type(layer) is QKVParallelLinear and place.start:  # Ranks may share a KV head.
            return max(1, self._ranks // int(layer.num_kv_head_replicas))
        return self._ranks if isinstance(layer, LinearBase) else None
