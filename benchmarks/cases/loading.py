"""Loads to the CPU beside the other loaders, and the host's side of a load to a GPU."""

import json
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import checkpoints
from benchmarks.case import OURS, Case, Contender, Files, Host, Target
from benchmarks.cases import common
from benchmarks.cases.common import DENSE, DISK, EXPERTS, MEMCPY, PLAIN, Weights, copying, ours
from benchmarks.run import Run


def with_transformers(run: Run) -> Weights:
    from transformers import AutoModelForCausalLM

    options = {}
    if run.ranks > 1:
        from transformers.distributed import DistributedConfig

        os.environ |= {"RANK": str(run.rank), "LOCAL_RANK": str(run.rank)}
        os.environ["WORLD_SIZE"] = str(run.size)
        options["distributed_config"] = DistributedConfig(tp_size=run.size)
    model = AutoModelForCausalLM.from_pretrained(run.source, **options)
    weights = [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in model.parameters()]
    # Those that only map the files are copied, since every contender must end with memory.
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    mapped = (span for span, _, _, _, inode, *_ in maps if inode != "0")
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in mapped]
    return [w.clone() if any(w.data_ptr() in span for span in spans) else w for w in weights]


def with_dcp(run: Run) -> Weights:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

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

    layout = run.layout
    with run.timed():
        parameters, slices = layout.allocate(run.rank, run.size)
        reader = checkpoint.HuggingFaceStorageReader(
            str(run.source), thread_count=len(layout.files)
        )
        state = {name: place.destination for name, place in slices.items()}
        checkpoint.load(state, storage_reader=reader, planner=OwnSlices(), no_dist=True)
    return parameters


def fastsafetensors(run: Run) -> common.Tensors:
    """As vLLM calls it: each real rank reads one file of a batch, and tensors are broadcast."""
    from fastsafetensors import SafeTensorsFileLoader

    files = run.layout.files
    for first in range(0, len(files), run.ranks):
        loader = SafeTensorsFileLoader(dist.group.WORLD, "cpu", nogds=True)
        loader.add_filenames({n: [path] for n, path in enumerate(files[first : first + run.ranks])})
        buffer = loader.copy_files_to_device()
        yield from ((name, buffer.get_tensor(name)) for name in loader.get_keys())
        buffer.close()
        loader.close()


def runai(run: Run) -> common.Tensors:
    if run.ranks > 1:  # By default every rank would buffer the whole checkpoint.
        sizes = (torch.Size(s).numel() * dtype.itemsize for s, dtype in run.layout.tensors.values())
        os.environ["RUNAI_STREAMER_MEMORY_LIMIT"] = str(max(2 * max(sizes), 512 << 20))
    return common.streamed_by_runai(run.layout.files)


_HUGE_PAGES = Host("huge pages", first="import os; os.environ['THP_MEM_ALLOC_ENABLE'] = '1'")
_peer = partial(Contender, peer=True)
_transformers = partial(
    _peer, "transformers", common.timed(with_transformers), host=common.WITH_TRANSFORMERS
)
LOOPS = [
    Contender(PLAIN, copying(common.mapped_tensors)),
    Contender("tuned loop", copying(common.mapped_tensors), host=_HUGE_PAGES),
]
PEERS = [
    _peer("torch DCP", with_dcp, host=common.WITH_TRANSFORMERS),
    _peer("fastsafetensors", copying(fastsafetensors), needs=["fastsafetensors"]),
    _peer("Run:ai", copying(runai), needs=["runai_model_streamer"]),
]


def load(source: Files, size: int, state: str, speedup: float, real: bool = False) -> Case:
    """`speedup` is the target, in times the speed of the plain loop."""
    contenders, targets = [ours(), *LOOPS], [Target(PLAIN, at_most=1 / speedup)]
    if state != "idle":  # There each run waits, and only the loops matter.
        contenders += PEERS + [_transformers()] * (size == 1)
    if state == "warm":
        contenders.append(MEMCPY)
    if state == "cold" and (real or size == 1):
        contenders.insert(1, DISK)
        targets += [Target(DISK.name, at_most=1.25)] * (source is DENSE)
    ranks = f"{size} real ranks" if real else f"one rank of TP {size}"
    name = f"load, {source.name}, {ranks}, {state}"
    return Case(
        name, source, contenders, targets, state=state, size=size, ranks=size if real else 1
    )


def move(name: str = OURS, to_ring: bool = True, checks: bool = True) -> Contender:
    def time_it(run: Run) -> Weights:
        from benchmarks import internals

        return internals.time_the_move(run, to_ring, checks)

    return Contender(name, time_it, checked=False)


def ring(source: Files, size: int, state: str, share: float) -> Case:
    limit = MEMCPY if state == "warm" else DISK
    name = f"ring, {source.name}, one rank of TP {size}, {state}"
    targets = [Target(limit.name, at_least=share, figure="rate")]
    return Case(name, source, [move(), limit], targets, state=state, size=size, spare=None)


def value_checks(place: str) -> Case:
    contenders = [move(OURS, place == "ring"), move("unchecked", place == "ring", checks=False)]
    name, targets = f"value checks, to the {place}", [Target("unchecked", at_most=1.05)]
    spare = None if place == "ring" else 0
    return Case(name, DENSE, contenders, targets, spare=spare, rounds=lambda repeats: 3 * repeats)


def write_granite(folder: Path, config: checkpoints.Config, llama: Path) -> None:
    """Granite has Llama's tensors, so the same files take the general path."""
    for file in llama.glob("model*"):
        (folder / file.name).hardlink_to(file)
    granite = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | granite))


GRANITE = Files("granite", DENSE.config, write_granite, base=DENSE)
GENERAL = "general path"

CASES = [
    *(load(DENSE, size, "warm", 3) for size in (1, 2, 8)),
    load(EXPERTS, 1, "warm", 3),
    *(load(DENSE, size, "warm", 2.5, real=True) for size in (2, 8)),
    *(load(DENSE, size, "cold", speedup) for size, speedup in ((1, 2), (2, 2), (8, 2.5))),
    load(EXPERTS, 1, "cold", 2),
    *(load(DENSE, size, "cold", 1.8, real=True) for size in (2, 8)),
    load(DENSE, 1, "idle", 1),
    ring(DENSE, 1, "warm", 0.85),
    ring(DENSE, 8, "warm", 0.6),
    ring(EXPERTS, 1, "warm", 0.6),
    ring(DENSE, 1, "cold", 0.85),
    value_checks("CPU"),
    value_checks("ring"),
    Case(
        "general_path, 2 real ranks",
        DENSE,
        [
            ours("our decoder"),
            ours(GENERAL, source=GRANITE, host=common.WITH_TRANSFORMERS),
            _transformers(source=GRANITE, checked=False),  # It leaves the embedding whole.
        ],
        [
            Target("our decoder", 1.3, contender=GENERAL),
            Target("transformers", 0.5, contender=GENERAL),
        ],
        size=2,
        ranks=2,
    ),
]
