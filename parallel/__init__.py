"""The group of ranks, sharded layers, and the models made of them."""

if __name__ != "shardload.parallel":  # In a clone, that would make a second copy of every class.
    raise ImportError("import shardload.parallel, not parallel")

from shardload.loader.plan.regions import expect_shape, plannable, write
from shardload.parallel.embedding import ParallelLMHead, VocabParallelEmbedding
from shardload.parallel.experts import ParallelExperts
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import ShardedLayer
from shardload.parallel.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

__all__ = [
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "ParallelExperts",
    "ParallelGroup",
    "ParallelLMHead",
    "QKVParallelLinear",
    "ReplicatedLinear",
    "RowParallelLinear",
    "ShardedLayer",
    "VocabParallelEmbedding",
    "expect_shape",
    "plannable",
    "write",
]
