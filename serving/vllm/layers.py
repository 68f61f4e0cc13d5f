"""What the checks of a load must know of vLLM's layers."""

from collections import defaultdict
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    StackedColumnParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from shardload.loader.capture.coverage import Layers
from shardload.loader.transfer.extents import Extent


class VllmLayers(Layers):
    """In a reload, a head that is tied to the embedding may have a parameter of its own."""

    def __init__(self, model_config: Any, *, is_reload: bool = False) -> None:
        tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        self._may_lack_head = is_reload and tied
        self._is_draft = model_config.runner_type == "draft"
        self.config = None if self._is_draft else model_config.hf_text_config
        self._ranks: int = get_tensor_model_parallel_world_size()

    def is_required(self, layer: Any, attribute: str) -> bool:
        if self._is_draft and isinstance(layer, VocabParallelEmbedding):
            return False  # It may get the target's later.
        if self._may_lack_head and isinstance(layer, ParallelLMHead):
            return False
        return super().is_required(layer, attribute)

    def absent_parts(self, layer: Any) -> dict[str, list[str]]:
        absent = defaultdict(list)
        if isinstance(layer, StackedColumnParallelLinear):
            for attribute, _, shard in (p.rpartition(".") for p in layer.pop_missing_shards()):
                absent[attribute].append(shard)
        return absent

    def stacks_experts(self, layer: Any) -> bool:
        if not isinstance(layer, RoutedExperts) or layer.shared_expert_online_loader is not None:
            return False
        # Elastic expert parallelism keeps places free for experts that come later.
        return not get_current_vllm_config().parallel_config.enable_elastic_ep

    def takes_samples(self, model: Any) -> bool:
        counts = any(hasattr(layer, "verify_loaded_parts") for layer in model.modules())
        return type(model).__module__.startswith("vllm.") and not counts

    def expert_rows(self, layer: Any) -> list[int] | None:
        config = layer.moe_config
        is_redundant = config.num_experts != config.num_logical_experts
        if is_redundant or getattr(layer, "expert_substitution", None) is not None:
            return None
        if self.makes_scales(layer.quant_method):
            return None
        return list(map(layer.expert_map_manager.map_global_to_local, range(config.num_experts)))

    def expert_elements(self, layer: Any, attribute: str) -> int | None:
        if layer.quant_config is not None or attribute not in ("w13_weight", "w2_weight"):
            return None
        config = layer.moe_config
        matrices = 2 if attribute == "w13_weight" and config.is_act_and_mul else 1
        area = config.hidden_dim_unpadded * config.intermediate_size_per_partition_unpadded
        return int(matrices * area)

    def shares(self, layer: Any, place: Extent) -> int | None:
        if isinstance(layer, RoutedExperts):
            return int(layer.moe_config.tp_size * layer.moe_config.ep_size)
        if not isinstance(layer, LinearBase):
            return None  # Embeddings and norms check their own sizes.
        if type(layer) is QKVParallelLinear and place.start and layer.tp_size == self._ranks:
            return self._ranks // int(layer.num_kv_head_replicas)  # Ranks may share a KV head.
        # A model may cut a tensor by rank itself, for a layer that does not know of it.
        return max(int(layer.tp_size), self._ranks)
