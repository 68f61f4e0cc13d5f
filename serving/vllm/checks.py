"""What vLLM lets pass: layers that nothing filled, and tensors that it cropped or dropped."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    StackedColumnParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from shardload.loader.core.errors import quote, quote_some
from shardload.loader.core.patterns import matches
from shardload.loader.damage import Uses
from shardload.loader.damage.roles import holders_by_name
from shardload.loader.foreign.cropping import cropped
from shardload.loader.foreign.extents import Extent, union_bytes
from shardload.loader.foreign.recorder import WriteRecorder

# A quantized layer also has parameters that valid checkpoints leave at their defaults: scales of
# activations and of the KV cache, zero points, group indices. Only these have no such default.
_VALUES = re.compile(r"(w13_|w2_)?(q?weight|weight_packed)|bias")
_SCALES = re.compile(r"(w13_|w2_)?(weight_scale(_inv)?|scales)")


def missing(
    model: nn.Module,
    model_config: Any,
    recorder: WriteRecorder,
    reported: Collection[str] | None,
    allowed: Collection[str],
) -> list[str]:
    """`reported` has the names that the model says it has loaded, if it says."""
    problems = []
    for prefix, module in model.named_modules():
        if model_config.runner_type == "draft" and isinstance(module, VocabParallelEmbedding):
            continue  # It may get the target's later.
        stacked = isinstance(module, StackedColumnParallelLinear)
        parts = [part.rpartition(".") for part in module.pop_missing_shards()] if stacked else []
        for attribute, param in module.named_parameters(recurse=False):
            name = f"{prefix}.{attribute}".removeprefix(".")
            if not _is_required(module, attribute, reported) or matches(name, allowed):
                continue
            if absent := [shard for owner, _, shard in parts if owner == attribute]:
                problems.append(f"{quote(name)} is missing its part {quote_some(absent)}")
            elif isinstance(module, RoutedExperts) and recorder.writes_to(param):
                problems += _short_experts(name, module, param, recorder)
            elif (
                name not in (reported or ()) and param.numel() and not recorder.written_bytes(param)
            ):
                problems.append(f"{quote(name)} is missing")
    return problems


def _is_required(module: nn.Module, attribute: str, reported: Collection[str] | None) -> bool:
    if (method := getattr(module, "quant_method", None)) is None:
        return reported is not None  # vLLM's own rule for unquantized models.
    if getattr(method, "uses_meta_device", False):  # It makes its scales while loading.
        return bool(_VALUES.fullmatch(attribute))
    return bool(_VALUES.fullmatch(attribute) or _SCALES.fullmatch(attribute))


def _short_experts(
    name: str, layer: Any, param: torch.Tensor, recorder: WriteRecorder
) -> Iterator[str]:
    """Experts are padded, so what shows a gap is one that got less than the others."""
    if param.dim() < 3 or layer.shared_expert_online_loader is not None:
        return
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        return  # It keeps places free for experts that come later.
    expert_bytes = param.stride(0) * param.element_size()
    writes: dict[int, list[Extent]] = {expert: [] for expert in range(len(param))}
    first = Extent.of(param).start
    for extent in recorder.writes_to(param):
        expert, last = ((at - first) // expert_bytes for at in (extent.start, extent.stop - 1))
        if expert != last or expert not in writes:
            return  # The checkpoint stacks its experts, so none can be absent alone.
        writes[expert].append(extent)
    counts = {expert: union_bytes(extents) for expert, extents in writes.items()}
    full = max(counts.values())
    if layer.quant_config is None and name.endswith(("w13_weight", "w2_weight")):
        config = layer.moe_config
        matrices = 2 if name.endswith("w13_weight") and config.is_act_and_mul else 1
        area = config.hidden_dim_unpadded * config.intermediate_size_per_partition_unpadded
        full = matrices * area * param.element_size()
    if short := [expert for expert, count in counts.items() if count < full]:
        yield f"{quote(name)} is missing all or part of this rank's experts {quote_some(short)}"


def oversized(model: nn.Module, recorder: WriteRecorder, allowed: Collection[str]) -> list[str]:
    modules = dict(model.named_modules())
    ranks: int = get_tensor_model_parallel_world_size()

    def shares(name: str, place: Extent) -> int | None:
        layer: Any = modules.get(name.rpartition(".")[0])
        if matches(name, allowed):
            return None
        if isinstance(layer, RoutedExperts):
            return int(layer.moe_config.tp_size * layer.moe_config.ep_size)
        if not isinstance(layer, LinearBase):
            return None  # Embeddings and norms check their own sizes.
        if type(layer) is QKVParallelLinear and place.start and layer.tp_size == ranks:
            return ranks // int(layer.num_kv_head_replicas)  # Past q: ranks may share a KV head.
        # A model may cut a tensor by rank itself, for a layer that does not know of it.
        return max(int(layer.tp_size), ranks)

    return cropped(recorder.feed.history, shares)


def dropped_biases(
    model: nn.Module, recorder: WriteRecorder, allowed: Collection[str]
) -> Iterator[str]:
    """vLLM drops any bias that has no place. That is harmless for the zeros of some quantizers."""
    history = recorder.feed.history
    unused = {fed.name: fed for fed in history if fed.name.endswith(".bias") and not fed.used}
    for fed in history if unused else ():
        if not fed.copies or not (bias := unused.pop(_bias_beside(fed.name), None)):
            continue
        name = _bias_beside(fed.copies[0][1])
        layer = model.get_submodule(name.rpartition(".")[0])
        # A layer that has a bias may rightly leave it to another rank.
        has_place = any(attribute.endswith("bias") for attribute, _ in layer.named_parameters())
        if not has_place and not matches(name, allowed) and bias.value.read().any():
            yield f"{quote(bias.name)} is not zero, but the config gives the model no {quote(name)}"


def _bias_beside(name: str) -> str:
    return f"{name.rpartition('.')[0]}.bias"


def uses_of(model: nn.Module, recorder: WriteRecorder) -> Uses:
    """Where vLLM has put a tensor shows in its copies, or else in what was written meanwhile."""
    holders, uses = holders_by_name(model), {}
    for fed in recorder.feed.history:
        names = {name for _, name, _ in fed.copies} or fed.written_meanwhile
        uses[fed.name] = fed.value, dict(h for n in names for h in holders.get(n, {}).items())
    return uses
