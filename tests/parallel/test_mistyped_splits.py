"""Ranges and swap patterns that would split a model otherwise than they say."""

import warnings

import pytest
import torch
from torch import nn

from shardload import CheckpointError, ParallelGroup
from shardload.parallel import ColumnParallelLinear, MergedColumnParallelLinear, RowParallelLinear
from shardload.parallel.models import swap
from shardload.parallel.splits import scaled


@pytest.mark.parametrize(
    ("part", "cure"),
    [
        (range(0, 8, 2), "a step of 1"),
        (range(7, 3, -1), "a step of 1"),
        (slice(0, 4), "a step of 1"),
        (range(6, 10), r"within range\(8\)"),
        (range(-4, 0), r"within range\(8\)"),
    ],
)
def test_a_part_must_be_consecutive_and_inside(part, cure):
    for build in (
        lambda: ColumnParallelLinear(4, 8, rows=part),
        lambda: MergedColumnParallelLinear(4, [8, 8], rows=[part, range(8)]),
        lambda: RowParallelLinear(8, 4, columns=[range(0), part]),
    ):
        with pytest.raises(CheckpointError, match=cure):
            build()


def test_each_merged_weight_needs_a_range_and_scaling_keeps_no_step():
    with pytest.raises(CheckpointError, match=r"each of the sizes \[8, 8\]"):
        MergedColumnParallelLinear(4, [8, 8], rows=[range(4)])
    with pytest.raises(CheckpointError, match="a step of 1"):
        scaled(range(0, 4, 2), 8)


def attention():
    names = ("q_proj", "o_proj")
    return nn.Sequential(nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in names}))


def test_a_swap_pattern_that_takes_nothing_is_refused():
    table = {"*.q_porj": swap.column(), "*.o_*": swap.row(), "*.o_proj": swap.column()}
    with pytest.raises(CheckpointError, match="swap table") as caught:
        swap.swap_layers(attention(), table, ParallelGroup())
    mistyped, hidden = caught.value.problems
    assert mistyped.startswith("'*.q_porj'") and mistyped.endswith("nearest name is '0.q_proj'")
    assert hidden.startswith("'*.o_proj': earlier patterns")


def test_an_optional_swap_pattern_may_take_nothing():
    table = {"*.q_proj": swap.column(), "*.q_b_proj": swap.column()}
    with warnings.catch_warnings(action="error"):
        model = swap.swap_layers(attention(), table, ParallelGroup(1, 2), optional=["*.q_b_proj"])
    assert model[0].q_proj.weight.shape == torch.Size([2, 4])
