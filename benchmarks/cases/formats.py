"""Other files than bfloat16 safetensors: torch, DCP and GGUF."""

import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.case import Case, Contender, Files, Target
from benchmarks.cases import common
from benchmarks.cases.common import SHORT, Weights, ours, timed
from benchmarks.cases.quantized import files_of
from benchmarks.checkpoints import Config
from benchmarks.run import Run, in_forks, join_group


def _tensors_of(base: Path) -> dict[str, torch.Tensor]:
    shards = map(load_file, sorted(base.glob("*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def write_torch_file(folder: Path, config: Config, base: Path) -> None:
    torch.save(_tensors_of(base), folder / "pytorch_model.bin")
    shutil.copy(base / "config.json", folder)


def save_dcp(state: dict[str, torch.Tensor], folder: Path, rank: int, size: int) -> None:
    from torch.distributed import checkpoint

    checkpoint.save({"model": state}, checkpoint_id=folder)


def write_dcp(folder: Path, config: Config, base: Path, size: int = 4, save=save_dcp) -> None:
    """Real ranks save it. Each tensor is split by rows, as FSDP2 has it."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def as_rank(rank: int) -> None:
        torch.set_num_threads(1)
        join_group(folder / ".store", rank, size)
        mesh = init_device_mesh("cpu", (size,))
        state = {
            name: DTensor.from_local(whole.tensor_split(size)[rank].clone(), mesh, [Shard(0)])
            for name, whole in _tensors_of(base).items()
        }
        save(state, folder, rank, size)

    in_forks([partial(as_rank, rank) for rank in range(size)])
    shutil.copy(base / "config.json", folder)


TORCH_FILE = Files("torch", SHORT.config, write_torch_file, base=SHORT, file="pytorch_model.bin")
DCP = Files("dcp", SHORT.config, write_dcp, base=SHORT)
GGUF = files_of("GGUF Q4_K")


def convert_and_load(run: Run) -> Weights:
    """The load is ours, which is the quickest that we know of for a torch file."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(run.source, converted := run.scratch / "converted.pt")
    shutil.copy(run.source / "config.json", run.scratch)
    return common.load_weights(run, source=converted)


def gguf_with_transformers(run: Run) -> Weights:
    from transformers import AutoModelForCausalLM

    options = {"gguf_file": run.source.name, "dtype": torch.bfloat16}
    return list(AutoModelForCausalLM.from_pretrained(run.folder, **options).parameters())


_slow_peer = partial(Contender, peer=True, host=common.WITH_TRANSFORMERS)
CASES = [
    Case(
        "gguf, dequantized",
        GGUF,
        [
            ours(options={"dtype": "bfloat16", "quantized": "dequantize"}, needs=["gguf"]),
            _slow_peer("transformers", timed(gguf_with_transformers)),
        ],
        [Target("transformers", at_most=0.2)],
        spare=1,
    ),
]
