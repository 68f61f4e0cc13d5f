"""The experts of one mixture-of-experts layer, stacked in two parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Unpack

import torch
from torch.nn import functional

from shardload.loader.core.errors import UsageError
from shardload.loader.plan.regions import Param, Weight, expect_shape, plannable, takes_runs, write
from shardload.loader.quant.packed_weight import is_packed
from shardload.parallel.layer import Placement, ShardedLayer
from shardload.parallel.splits import TooManyRanks

GATE, UP, DOWN = range(3)
PART_NAMES = ("gate_proj", "up_proj", "down_proj")


class ParallelExperts(ShardedLayer):
    """Gated SiLU MLPs. A rank has a part of each one's width, or whole ones if `expert_parallel`.

    `gate_up_proj` is (experts, gate rows then up rows, hidden), and `down_proj` is (experts,
    hidden, width). A checkpoint has them stacked like that, or as `<expert>.<part name>.weight`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        expert_parallel: bool = False,
        part_names: Sequence[str] = PART_NAMES,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(**placement)
        group = self.parallel_group
        if expert_parallel and group.size > num_experts:
            raise TooManyRanks(num_experts, "experts", group.size)
        self.num_experts, self.part_names = num_experts, tuple(part_names)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.expert_parallel = expert_parallel
        self.local_experts = group.share(num_experts) if expert_parallel else range(num_experts)
        self.width = range(intermediate_size) if expert_parallel else group.share(intermediate_size)
        self.whole_shapes = {
            "gate_up_proj": (num_experts, 2 * intermediate_size, hidden_size),
            "down_proj": (num_experts, hidden_size, intermediate_size),
        }
        count, width = len(self.local_experts), len(self.width)
        self.gate_up_proj = self.new_parameter(count, 2 * width, hidden_size)
        self.down_proj = self.new_parameter(count, hidden_size, width)

    def checkpoint_parts(self, attribute: str) -> Mapping[str, tuple[int, int]]:
        """Other ranks' experts are named too, so that any rank can check the whole checkpoint."""
        parts = (DOWN,) if attribute == "down_proj" else (GATE, UP)
        return _named_parts(self.num_experts, self.part_names, parts)

    @takes_runs
    @plannable
    def weight_loader(
        self,
        param: Param,
        loaded_weight: Weight,
        shard_id: tuple[int | range, int] | None = None,
    ) -> None:
        """`shard_id` is (expert, 0 for gate or 1 for up or 2 for down), or None for a whole stack.

        A range in place of the expert goes with a stack of those experts' matrices.
        """
        if shard_id is None:
            self._load_stack(param, loaded_weight)
            return
        (given, part), local = shard_id, self.local_experts
        experts = given if isinstance(given, range) else range(given, given + 1)
        is_inside = 0 <= experts.start < experts.stop <= self.num_experts and experts.step == 1
        if not is_inside or part not in (GATE, UP, DOWN):
            raise UsageError(f"{type(self).__name__} has no shard {shard_id!r}")
        matrix = self.intermediate_size, self.hidden_size
        matrix = matrix[::-1] if part == DOWN else matrix
        expect_shape(loaded_weight, (len(experts), *matrix) if given is experts else matrix)
        own = range(max(experts.start, local.start), min(experts.stop, local.stop))
        if own and given is experts:
            stack = loaded_weight.narrow(0, own.start - experts.start, len(own))
            self._load_part(param.narrow(0, own.start - local.start, len(own)), stack, part)
        elif own:
            self._load_part(param[own.start - local.start], loaded_weight, part)

    def _load_stack(self, param: Param, stack: Weight) -> None:
        name, width = self.name_of(param), self.intermediate_size
        expect_shape(stack, self.whole_shapes[name])
        stack = stack.narrow(0, self.local_experts.start, len(self.local_experts))
        if name == "down_proj":
            self._load_part(param, stack, DOWN)
        else:
            for part in (GATE, UP):
                self._load_part(param, stack.narrow(1, part * width, width), part)

    def _load_part(self, place: Param, weight: Weight, part: int) -> None:
        """For one expert or for a stack: only the last two dimensions are cut."""
        start, length = self.width.start, len(self.width)
        if part == DOWN:
            write(place, weight.narrow(-1, start, length))
        else:
            write(place.narrow(-2, part * length, length), weight.narrow(-2, start, length))

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's chosen experts, on every rank.

        `hidden` is (tokens, hidden size); `chosen` and `weights` are (tokens, experts per token).
        """
        # An operator would get packed stacks expanded.
        is_traced = torch.compiler.is_compiling() and not (
            is_packed(self.gate_up_proj) or is_packed(self.down_proj)
        )
        run = _run_as_one_operator if is_traced else _run_experts
        own = self.gate_up_proj, self.down_proj, self.local_experts.start
        return self.parallel_group.all_reduce(run(hidden, chosen, weights, *own))

    def extra_repr(self) -> str:
        return f"experts={self.local_experts} of {self.num_experts}, width={self.width}"


@functools.lru_cache(maxsize=16)  # All layers have the same.
def _named_parts(
    count: int, names: tuple[str, ...], parts: tuple[int, ...]
) -> Mapping[str, tuple[int, int]]:
    """Part by part, so that each is one run."""
    ids = [(expert, part) for part in parts for expert in range(count)]
    return MappingProxyType(
        {f"{expert}.{names[part]}.weight": (expert, part) for expert, part in ids}
    )


def _run_experts(
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    gate_up_proj: torch.Tensor,
    down_proj: torch.Tensor,
    first_expert: int,
) -> torch.Tensor:
    """The part of the sum that a rank has, whose experts begin at `first_expert`."""

    def run_expert(local: int, inputs: torch.Tensor) -> torch.Tensor:
        gate, up = functional.linear(inputs, gate_up_proj[local]).tensor_split(2, dim=-1)
        return functional.linear(functional.silu(gate) * up, down_proj[local])

    experts = range(first_expert, first_expert + len(down_proj))
    return sum_chosen(hidden, chosen, weights, experts, run_expert)


def sum_chosen(
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    experts: range,
    run_expert: Callable[[int, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The weighted sum over `experts`. `run_expert` gets a position among them, and its tokens."""
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=experts.stop).cumsum(0).tolist()
    tokens, weights = order // chosen.shape[1], weights.flatten()[order, None]
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for local, expert in enumerate(experts):
        run = slice(ends[expert - 1] if expert else 0, ends[expert])
        if run.start == run.stop:
            continue
        result = run_expert(local, hidden[tokens[run]])
        output.index_add_(0, tokens[run], result.float() * weights[run].float())
    return output.to(hidden.dtype)


# Its shapes depend on the routing, so torch.compile must call it without looking inside.
_run_as_one_operator = torch.library.custom_op(
    "shardload::run_experts", _run_experts, mutates_args=()
)
_run_as_one_operator.register_fake(lambda hidden, *_: torch.empty_like(hidden))
