"""The loaders. Each ends with one rank's weights in memory that it owns and has touched."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.loading.slices import Layout

Weights = list[torch.Tensor]


def ours(folder: Path | str, layout: Layout, rank: int, size: int) -> Weights:
    import shardload

    group = shardload.ParallelGroup(rank, size, dist.group.WORLD)
    return list(shardload.from_pretrained(folder, group=group, device="cpu").parameters())


def loop(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from safetensors import safe_open

    parameters, slices = layout.allocate(rank, size)
    for path in layout.files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict
                if place := slices.get(name):
                    place.destination.copy_(place.of(file.get_tensor(name)))
    return parameters


def transformers(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from transformers import AutoModelForCausalLM

    # It only maps the files, so each parameter is copied to memory of its own.
    return [p.detach().clone() for p in AutoModelForCausalLM.from_pretrained(folder).parameters()]


def distributed_checkpoint(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    parameters, slices = layout.allocate(rank, size)

    class OwnSlices(checkpoint.DefaultLoadPlanner):
        """What it plans for DTensors, without needing processes for the other ranks."""

        def create_local_plan(self):
            items = []
            for name, (destination, dim, start) in slices.items():
                offsets = torch.Size(start * (d == dim) for d in range(destination.dim()))
                chunk = checkpoint.ChunkStorageMetadata(offsets, destination.shape)
                stored = self.metadata.state_dict_metadata[name]
                items += create_read_items_for_chunk_list(name, stored, [chunk])
            return checkpoint.LoadPlan(items)

        def lookup_tensor(self, index):
            return slices[index.fqn].destination

    reader = checkpoint.HuggingFaceStorageReader(str(folder), thread_count=len(layout.files))
    state = {name: place.destination for name, place in slices.items()}
    checkpoint.load(state, storage_reader=reader, planner=OwnSlices(), no_dist=True)
    return parameters


def fastsafetensors(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from fastsafetensors import SafeTensorsFileLoader

    parameters, slices = layout.allocate(rank, size)
    # As vLLM calls it: each real rank reads one file of a batch, and tensors are broadcast.
    readers = size if dist.is_initialized() else 1
    for first in range(0, len(layout.files), readers):
        loader = SafeTensorsFileLoader(dist.group.WORLD, "cpu", nogds=True)
        batch = layout.files[first : first + readers]
        loader.add_filenames({reader: [path] for reader, path in enumerate(batch)})
        buffer = loader.copy_files_to_device()
        for name in filter(slices.__contains__, loader.get_keys()):
            slices[name].destination.copy_(slices[name].of(buffer.get_tensor(name)))
        buffer.close()
        loader.close()
    return parameters


def runai(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from runai_model_streamer import SafetensorsStreamer

    parameters, slices = layout.allocate(rank, size)
    if dist.is_initialized():  # By default every rank would buffer the whole checkpoint.
        largest = max(
            torch.Size(s).numel() * dtype.itemsize for s, dtype in layout.tensors.values()
        )
        os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = str(max(2 * largest, 512 << 20))
    with SafetensorsStreamer() as streamer:
        streamer.stream_files(layout.files)
        for name, tensor in streamer.get_tensors():
            if place := slices.get(name):
                place.destination.copy_(place.of(tensor))
    return parameters


@dataclass(frozen=True)
class Contender:
    load: Callable[[Path, Layout, int, int], Weights]
    imports: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    shards: bool = True


OURS, PLAIN, TUNED = "shardload", "plain loop", "tuned loop"
CONTENDERS = {
    OURS: Contender(ours, ("shardload.parallel.pretrained", "shardload.parallel.models.decoder")),
    PLAIN: Contender(loop, ("safetensors",)),
    TUNED: Contender(loop, ("safetensors",), {"THP_MEM_ALLOC_ENABLE": "1"}),
    "transformers": Contender(
        transformers,
        ("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama"),
        {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"},
        shards=False,
    ),
    "torch DCP": Contender(distributed_checkpoint, ("torch.distributed.checkpoint",)),
    "fastsafetensors": Contender(fastsafetensors, ("fastsafetensors",)),
    "Run:ai": Contender(runai, ("runai_model_streamer",), {"AWS_EC2_METADATA_DISABLED": "true"}),
}
