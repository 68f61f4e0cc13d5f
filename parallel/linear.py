"""Linear layers. Each `weight_loader` is the one statement of how its layer is split."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch.nn import functional

from shardload.loader.core.errors import UsageError
from shardload.loader.plan.regions import Param, Weight, expect_shape, plannable, write
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement, ShardedLayer
from shardload.parallel.splits import checked_part, scaled, split_heads


class _Linear(ShardedLayer):
    def _create(self, rows: int, columns: int, bias: bool) -> None:
        self.weight = self.new_parameter(rows, columns)
        self.bias = self.new_parameter(rows) if bias else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def extra_repr(self) -> str:
        group = self.parallel_group
        return f"weight={list(self.weight.shape)}, rank {group.rank} of {group.size}"


class ReplicatedLinear(_Linear):
    """Whole on every rank."""

    def __init__(
        self, input_size: int, output_size: int, bias: bool = False, **placement: Unpack[Placement]
    ) -> None:
        super().__init__(**placement)
        self._create(output_size, input_size, bias)


class ColumnParallelLinear(_Linear):
    """Each rank computes some outputs: `rows` of the weight, by default an even share."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(**placement)
        self.output_size = output_size
        rows = self.parallel_group.share(output_size) if rows is None else rows
        self.rows = checked_part(rows, output_size, "rows")
        self._create(len(self.rows), input_size, bias)

    @plannable
    def weight_loader(self, param: Param, loaded_weight: Weight, shard_id: None = None) -> None:
        expect_shape(loaded_weight, (self.output_size, *param.shape[1:]))
        write(param, loaded_weight.narrow(0, self.rows.start, len(self.rows)))


class MergedColumnParallelLinear(_Linear):
    """Several column-parallel layers in one weight, such as gate and up.

    The output has this rank's part of each in turn; `local_sizes` splits it.
    """

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = False,
        *,
        rows: Sequence[range] | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(**placement)
        self.output_sizes = list(output_sizes)
        rows = list(rows or map(self.parallel_group.share, self.output_sizes))
        if len(rows) != len(self.output_sizes):
            raise UsageError(f"rows must have a range for each of the sizes {self.output_sizes}")
        parts = zip(rows, self.output_sizes, strict=True)
        self.rows = [checked_part(part, size, "one of rows") for part, size in parts]
        self.local_sizes = [len(part) for part in self.rows]
        self._create(sum(self.local_sizes), input_size, bias)

    @plannable
    def weight_loader(
        self, param: Param, loaded_weight: Weight, shard_id: int | str | None = None
    ) -> None:
        """`shard_id` is the position of a part, or None for a tensor that is already fused."""
        parts = range(len(self.rows)) if shard_id is None else [self._position(shard_id)]
        expect_shape(loaded_weight, (sum(self.output_sizes[p] for p in parts), *param.shape[1:]))
        first_row = 0
        for part in parts:
            rows = self.rows[part]
            place = param.narrow(0, sum(self.local_sizes[:part]), len(rows))
            write(place, loaded_weight.narrow(0, first_row + rows.start, len(rows)))
            first_row += self.output_sizes[part]

    def _position(self, shard_id: int | str) -> int:
        if not isinstance(shard_id, int) or not 0 <= shard_id < len(self.rows):
            raise UsageError(f"{type(self).__name__} has no shard {shard_id!r}")
        return shard_id


class QKVParallelLinear(MergedColumnParallelLinear):
    """Query, key and value projections, split by whole heads. Shard ids are "q", "k" and "v".

    Heads may split unevenly, so give `query_rows` as `columns` to the output projection.
    """

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        bias: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        group = placement["group"] = ParallelGroup.of(placement.get("group"))
        kv_heads = total_num_kv_heads or total_num_heads
        query, key_value = split_heads(total_num_heads, kv_heads, group.size, group.rank)
        sizes = [count * head_size for count in (total_num_heads, kv_heads, kv_heads)]
        rows = [scaled(heads, head_size) for heads in (query, key_value, key_value)]
        super().__init__(hidden_size, sizes, bias, rows=rows, **placement)
        self.num_heads, self.num_kv_heads = len(query), len(key_value)
        self.query_rows = rows[0]

    def _position(self, shard_id: int | str) -> int:
        letters: dict[int | str, int] = {"q": 0, "k": 1, "v": 2}
        return super()._position(letters.get(shard_id, shard_id))


class RowParallelLinear(_Linear):
    """Each rank takes some inputs, and the results are summed over the ranks.

    `columns` of the weight is by default an even share. An input that is a concatenation of
    several split tensors needs a range for each.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = False,
        *,
        columns: range | Sequence[range] | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(**placement)
        self.input_size = input_size
        columns = self.parallel_group.share(input_size) if columns is None else columns
        parts = [columns] if isinstance(columns, range) else columns
        self.columns = [checked_part(part, input_size, "columns") for part in parts]
        self._create(output_size, sum(map(len, self.columns)), bias)

    @plannable
    def weight_loader(self, param: Param, loaded_weight: Weight, shard_id: None = None) -> None:
        if self.name_of(param) == "bias":  # It is whole on every rank.
            write(param, loaded_weight)
            return
        expect_shape(loaded_weight, (param.shape[0], self.input_size))
        filled = 0
        for columns in self.columns:
            place = param.narrow(1, filled, len(columns))
            write(place, loaded_weight.narrow(1, columns.start, len(columns)))
            filled += len(columns)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        bias = self.bias if self.parallel_group.rank == 0 else None  # The sum has it once.
        return self.parallel_group.all_reduce(functional.linear(inputs, self.weight, bias))
