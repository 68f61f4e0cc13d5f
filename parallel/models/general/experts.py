"""The stacked experts of a layer of transformers, split by width or by expert."""

from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from shardload.parallel.experts import sum_chosen
from shardload.parallel.models.general.cuts import Cut, CutLayer, convert, cut_parameter
from shardload.parallel.models.general.reading import mentions
from shardload.parallel.models.options import BuildOptions
from shardload.parallel.splits import TooManyRanks, scaled

_LAYOUT = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
"""transformers states these of every class that its own expert kernels can run."""

_NEEDS_WHOLE_WIDTH = r"\.(mean|std|var|sum|norm|softmax|topk)$|(intermediate|expert)_(size|dim)"


class StackedExperts(CutLayer):
    """Runs the experts as transformers' kernels do: from the stacks and the class's own gate."""

    local_experts: range
    adds_output_bias: bool

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        own = sum_chosen(hidden_states, top_k_index, top_k_weights, self.local_experts, self._run)
        return self.parallel_group.all_reduce(own)

    def _run(self, local: int, hidden: torch.Tensor) -> torch.Tensor:
        if self.has_gate:
            hidden = self._apply_gate(self._project("gate_up_proj", local, hidden, self.has_bias))
        else:
            hidden = self.act_fn(self._project("up_proj", local, hidden, self.has_bias))
        hidden = self._project("down_proj", local, hidden, self.adds_output_bias)
        if getattr(self, "has_post_expert_norm", False):
            if not hasattr(self, "_apply_post_expert_norm"):  # As in transformers 5.25.
                return cast(torch.Tensor, self.post_expert_norm(hidden))
            ids = torch.full((len(hidden),), self.local_experts[local], device=hidden.device)
            hidden = self._apply_post_expert_norm(hidden, ids)
        return hidden

    def _project(self, stack: str, local: int, hidden: torch.Tensor, biased: bool) -> torch.Tensor:
        weight = getattr(self, stack)[local]
        result = hidden @ weight if self.is_transposed else functional.linear(hidden, weight)
        return result + getattr(self, f"{stack}_bias")[local] if biased else result


def has_known_layout(module: nn.Module) -> bool:
    return all(name in vars(module) for name in _LAYOUT)


def split_experts(module: Any, options: BuildOptions) -> None:
    group, up = options.group, "gate_up_proj" if module.has_gate else "up_proj"
    stacks = [up, "down_proj"]
    stacks += [f"{name}_bias" for name in stacks if module.has_bias]
    count = len(module.down_proj)
    if options.expert_parallel and group.size > count:
        raise TooManyRanks(count, "experts", group.size)
    if options.expert_parallel or not _splits_by_width(module, stacks):
        module.local_experts, module.adds_output_bias = group.share(count), module.has_bias
        cuts = {name: Cut.of(getattr(module, name), 0, module.local_experts) for name in stacks}
    else:
        module.local_experts = range(count)
        module.adds_output_bias = module.has_bias and group.rank == 0  # The sum has it once.
        inputs, outputs = (1, 2) if module.is_transposed else (2, 1)
        total = module.down_proj.shape[inputs]
        width = group.share(total)
        if not module.has_gate:
            parts: tuple[range, ...] = (width,)
        else:
            parts = _halves(width, total) if module.is_concatenated else (scaled(width, 2),)
        cuts = {
            up: Cut.of(getattr(module, up), outputs, *parts),
            "down_proj": Cut.of(module.down_proj, inputs, width),
        }
        if module.has_bias:
            cuts[f"{up}_bias"] = Cut.of(getattr(module, f"{up}_bias"), 1, *parts)
    convert(module, StackedExperts, cuts, group, replaces_forward=True)


def _splits_by_width(module: nn.Module, stacks: list[str]) -> bool:
    """Only if all that happens between and after the projections is done value by value."""
    return not (
        getattr(module, "has_post_expert_norm", False)
        or any(name not in stacks for name, _ in module.named_parameters())
        or mentions(module, _NEEDS_WHOLE_WIDTH, "_apply_gate")
    )


def _halves(width: range, total: int) -> tuple[range, range]:
    return width, range(total + width.start, total + width.stop)


def split_summed_experts(module: Any, styles: dict[str, str | None], options: BuildOptions) -> None:
    """Experts whose own code runs on a part of their width, if the plan has that one form."""
    if sorted(map(str, styles.values())) != ["colwise", "packed_rowwise"]:
        return
    down, gate_up = sorted(styles, key=lambda name: str(styles[name]))
    total, group = getattr(module, down).shape[-2], options.group
    if getattr(module, gate_up).shape[-1] != 2 * total or group.size > total:
        return
    width = group.share(total)
    cut_parameter(module, gate_up, Cut.of(getattr(module, gate_up), -1, *_halves(width, total)))
    cut_parameter(module, down, Cut.of(getattr(module, down), -2, width))
    module.parallel_group = group
    module.register_forward_hook(_sum_over_ranks)


def _sum_over_ranks(module: Any, inputs: Any, output: torch.Tensor) -> Any:
    return module.parallel_group.all_reduce(output)
