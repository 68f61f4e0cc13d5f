"""`make bench`: load time beside the peers, then streaming, start-up and the other jobs.

With a GPU it runs benchmarks.gpu; `--cases .` gives these instead.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import checkpoints, machine, planning, startup, streaming
from benchmarks.loading import chart
from benchmarks.loading.cases import CASES, run_case, start_workers
from benchmarks.loading.contenders import CONTENDERS, OURS, PLAIN, TUNED
from benchmarks.loading.slices import Layout

CONFIGS = {"dense": checkpoints.DENSE, "experts": checkpoints.EXPERTS}
TINY = {"hidden_size": 64, "vocab_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
# Each with the Python that it needs. `make test-vllm` makes vLLM's.
SCRIPTS = dict.fromkeys(("reload", "merge", "packed", "torch_files", "serve"), sys.executable)
SCRIPTS["sharded"] = sys.executable
if Path("build/conda/minio-server/.installed").exists():  # It needs micromamba.
    SCRIPTS["object_storage"] = sys.executable
SCRIPTS["gguf_load"] = sys.executable
SCRIPTS["general_path"] = sys.executable
SCRIPTS["vllm_load"] = ".venv-vllm/bin/python"
if Path("build/sglang/.installed").exists():  # From `make test-sglang`.
    SCRIPTS["sglang_load"] = sys.executable


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a Llama-like folder, for the dense cases")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for all output")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cases", default="", help="a regular expression, such as 'TP 1|plan'")
    parser.add_argument("--no-peers", action="store_true", help="only the two loops")
    return parser.parse_args()


def show(case: dict) -> None:
    results = case["results"]
    print(f"\n{case['case']} (target {case['target']}x)")
    for name, result in results.items():
        print(
            f"  {name:16}{result['seconds']:7.3f} s"
            f"{results[PLAIN]['seconds'] / result['seconds']:7.2f}x"
            f"{result['disk_bytes'] / case['checkpoint_bytes']:7.2f}x the files from disk"
            f"{result['extra_bytes'] / 1e6:7.0f} MB beside the weights",
            flush=True,
        )


def run_script(name: str, python: str) -> dict:
    command = [python, "-m", f"benchmarks.{name}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(f"\n{name}{' FAILED' * bool(done.returncode)}\n{done.stdout}", flush=True)
    return {"status": done.returncode, "printed": done.stdout.splitlines()}


def main() -> None:
    arguments = parse_arguments()
    if torch.cuda.is_available() and not arguments.cases:
        # In a new process: this one has started CUDA, which its forks could not use.
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]])
    root, repeats, wanted = arguments.folder, arguments.repeats, re.compile(arguments.cases).search
    dense = arguments.checkpoint or checkpoints.write_checkpoint(root / "dense", CONFIGS["dense"])
    layout = Layout(dense)
    ceilings = {
        "direct_read_bytes_per_second": machine.direct_read_rate(layout.files, repeats),
        "memcpy_bytes_per_second": machine.memcpy_rate(repeats),
    }
    report = {"machine": machine.describe(), "torch": torch.__version__, **ceilings, "cases": []}
    print(f"{sum(map(os.path.getsize, layout.files)) / 1e9:.2f} GB; {json.dumps(report)}")

    with start_workers([OURS, PLAIN, TUNED] if arguments.no_peers else CONTENDERS) as workers:
        for case in CASES:
            kind, config = case.checkpoint, CONFIGS[case.checkpoint]
            splits = case.size <= layout.config["num_attention_heads"]
            if wanted(case.name) and splits and (kind == "dense" or not arguments.checkpoint):
                folder = (
                    dense if kind == "dense" else checkpoints.write_checkpoint(root / kind, config)
                )
                warm_up = checkpoints.write_checkpoint(root / f"tiny-{kind}", config | TINY)
                report["cases"].append(run_case(case, folder, warm_up, workers, repeats))
                show(report["cases"][-1])
    if wanted("ring") and not arguments.checkpoint:
        experts = checkpoints.write_checkpoint(root / "experts", CONFIGS["experts"])
        report["ring"] = streaming.measure_ring(dense, experts, repeats)
    if wanted("value checks"):
        report["value_checks"] = streaming.measure_checks(dense, repeats)
    if wanted("FP8 and LoRA") and not arguments.checkpoint:
        report["arithmetic"] = streaming.measure_arithmetic(root, repeats)
    if wanted("plan"):
        report["plan"] = planning.measure(root, repeats)
    if wanted("first token"):
        report["first_token"] = startup.measure(dense, repeats)
    if wanted("launch"):
        report["launch"] = startup.measure_launch(root, repeats)

    for name, python in SCRIPTS.items():
        if wanted(name) and not arguments.checkpoint and Path(python).exists():
            report[name] = run_script(name, python)

    (root / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    if report["cases"] and importlib.util.find_spec("matplotlib"):
        chart.draw(report["cases"], root / "results.svg")
    print(f"\nThe results are in {root}")
    sys.exit(any(report[name]["status"] for name in SCRIPTS if name in report))


main()
