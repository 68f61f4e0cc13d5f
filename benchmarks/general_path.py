"""A model of transformers on two real ranks, beside our decoder and transformers' own sharding.

Granite has Llama's tensors, so all three load the same files, from a warm cache.
"""

import argparse
import json
import os
import statistics
import warnings
from pathlib import Path

import torch

from benchmarks import checkpoints, machine
from benchmarks.loading.contenders import Contender, Weights, ours
from benchmarks.loading.slices import Layout
from benchmarks.loading.worker import Request, measure

RANKS = 2
DECODER, GENERAL, PEER = "our decoder (Llama)", "general path (Granite)", "transformers (Granite)"
AS_GRANITE = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}


def transformers_sharded(folder: Path, layout: Layout, rank: int, size: int) -> Weights:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    sharding = DistributedConfig(tp_size=size)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding)
    shards = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return _owned([shard.detach() for shard in shards])


def _owned(weights: Weights) -> Weights:
    """Those that only map the files are copied, since every contender must end with memory."""
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if ".safet" in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps]
    return [w.clone() if any(w.data_ptr() in span for span in spans) else w for w in weights]


def as_granite(llama: Path) -> Path:
    folder = llama.with_name(f"{llama.name}-granite")
    folder.mkdir(exist_ok=True)
    for file in llama.glob("model*"):
        (folder / file.name).unlink(missing_ok=True)
        (folder / file.name).symlink_to(file.resolve())
    config = json.loads((llama / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | AS_GRANITE))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A fork cannot use its parent's threads.
    import transformers.models.granite.modeling_granite  # noqa: F401

    import shardload.parallel.models.general
    import shardload.parallel.pretrained  # noqa: F401

    tiny = checkpoints.DENSE | checkpoints.SMALL | {"head_dim": 8}
    warm_up = checkpoints.write_checkpoint(arguments.folder / "tiny-general", tiny)
    llama = warm_up
    if not arguments.small:
        llama = checkpoints.write_checkpoint(arguments.folder / "dense", checkpoints.DENSE)
    granite = as_granite(llama), as_granite(warm_up)
    contenders = {
        DECODER: (ours, llama, warm_up),
        GENERAL: (ours, *granite),
        PEER: (transformers_sharded, *granite),
    }
    files = Layout(llama).files
    total = sum(map(os.path.getsize, files))
    machine.fill_cache(files)
    runs: dict[str, list[dict]] = {name: [] for name in contenders}
    for _ in range(arguments.repeats):
        for name, (load, folder, first) in contenders.items():
            request = Request(str(folder), str(first), RANKS, RANKS, total * 5 // 4, 0, False)
            runs[name].append(measure(Contender(load, ()), request))
            if runs[name][-1].get("failed"):
                raise SystemExit(f"{name} failed")

    seconds = {name: statistics.median(r["seconds"] for r in each) for name, each in runs.items()}
    print(f"{total / 1e9:.2f} GB on {RANKS} real ranks, warm")
    for name, each in runs.items():
        extra = max(run["extra_bytes"] for run in each) / 1e6
        print(f"  {name:24}{seconds[name]:7.3f} s{extra:7.0f} MB beside a rank's weights")
    print(
        f"the general path takes {seconds[GENERAL] / seconds[DECODER]:.2f} times the decoder's "
        f"time (target 1.3), and is {seconds[PEER] / seconds[GENERAL]:.1f} times as fast as "
        "transformers (target 2)"
    )


if __name__ == "__main__":
    main()
