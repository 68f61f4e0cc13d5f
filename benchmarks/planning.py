"""`shardload plan` for one rank of a 1 TB expert model in sparse files."""

import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.checkpoints import EXPERTS, tensor_shapes

HUGE = EXPERTS | {"hidden_size": 4096, "moe_intermediate_size": 1280, "num_experts": 512}
LAYERS = {"small": 7, "large": 70}  # 10,818 and 108,153 tensors
TENSORS_PER_FILE = 500

# Timed in a process of its own. torch's import is left out, as in the other cases.
_PLAN = """
import contextlib, io, sys, time
import shardload.parallel.dry_run, shardload.parallel.models.decoder
from shardload.cli.app import build_app
start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    build_app()(["plan", sys.argv[1], "--tp", "8", "--rank", "0"], standalone_mode=False)
print(time.perf_counter() - start)
"""


def write_sparse(folder: Path, config: dict) -> tuple[int, int]:
    """Returns the numbers of tensors and of bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes, weight_map, total = list(tensor_shapes(config)), {}, 0
    for first in range(0, len(shapes), TENSORS_PER_FILE):
        file, header, end = f"part-{first}.safetensors", {}, 0
        for name, shape in shapes[first : first + TENSORS_PER_FILE]:
            offsets = [end, end := end + 2 * math.prod(shape)]
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
            weight_map[name] = file
        text = json.dumps(header, separators=(",", ":")).encode()
        with open(folder / file, "wb") as output:
            output.write(len(text).to_bytes(8, "little") + text)
            output.truncate(8 + len(text) + end)
        total += end
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return len(shapes), total


def parse_with_json(folder: Path) -> float:
    start = time.perf_counter()
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    for name in set(index["weight_map"].values()):
        with open(folder / name, "rb") as file:
            json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return time.perf_counter() - start


def measure(root: Path, repeats: int) -> dict:
    results = {}
    for name, layers in LAYERS.items():
        folder = root / f"sparse-{name}"
        tensors, size = write_sparse(folder, HUGE | {"num_hidden_layers": layers})
        parsing = statistics.median(parse_with_json(folder) for _ in range(repeats))
        command = [sys.executable, "-c", _PLAN, folder]
        plan = statistics.median(float(subprocess.check_output(command)) for _ in range(repeats))
        results[name] = {"tensors": tensors, "bytes": size, "json": parsing, "plan": plan}
        print(
            f"\nplan, {tensors:,} tensors, {size / 1e12:.2f} TB: {plan:.2f} s; "
            f"json alone {parsing:.2f} s, so the target is {3 * parsing + 2:.2f} s"
        )
        for file in folder.iterdir():  # A backup tool would not know that they are empty.
            file.unlink()
    growth = results["large"]["plan"] / results["small"]["plan"]
    print(f"ten times the tensors cost {growth:.1f} times as much (target 12)")
    return results
