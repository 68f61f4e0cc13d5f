"""Run the benchmarks. With a GPU the default is its cases, and `--cases .` gives all."""

import argparse
import functools
import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

import shardload
from benchmarks import machine, report
from benchmarks.case import ROOT, Case, Contender, Options
from benchmarks.cases import CASES
from benchmarks.run import RunFailed, in_forks
from benchmarks.runner import Hosts, become_host, is_installed, run_case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, folder = parser.add_argument, lambda text: Path(text).absolute()
    add("--cases", type=re.compile, metavar="REGEX", help="such as 'TP 1|plan'")
    add("--list", action="store_true", help="name the cases and their contenders, and run none")
    add("--folder", type=folder, default="build/bench", help="where checkpoints are kept")
    add("--results", type=Path, metavar="FILE", help="by default, results.json in that folder")
    add("--device", default="cuda", help="of the GPU cases; cpu rehearses them, small")
    add("--repeats", type=int, default=3, help="0 only writes the checkpoints")
    add("--seconds", type=float, default=math.inf, help="start no run after that")
    add("--no-peers", action="store_true", help="leave out the other loaders, but for the loops")
    add("--checkpoint", type=folder, help="a Llama-like folder, for the cases that can take it")
    add("--small", action="store_true", help="tiny checkpoints, to try the cases")
    add("--write-docs", action="store_true", help="publish these cases in docs/reference")
    arguments = parser.parse_args()
    stands_in = arguments.small or arguments.checkpoint or arguments.device == "cpu"
    if arguments.write_docs and stands_in:
        parser.error("--write-docs takes no figures from --small, --checkpoint or --device cpu")
    return arguments


def find_gpu(device: str) -> str | None:
    """In a fork, because the forks of a process that has started CUDA cannot use it."""
    if device == "cpu":
        return None
    return in_forks([lambda: torch.cuda.is_available() and torch.cuda.get_device_name()])[0] or None


def commit_of_shardload() -> str:
    command = ["git", "-C", Path(shardload.__file__).parent, "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def why_not(case: Case, absent: list[Contender], options: Options, gpu: str | None) -> str | None:
    if case.on_gpu and not gpu and options.device != "cpu":
        return "there is no GPU; --device cpu rehearses it"
    for path, command in case.installed.items():
        if not (ROOT / path).exists():
            return f"it needs `{command}`"
    for contender in absent:
        if not contender.peer:
            return f"it needs {', '.join(contender.needs)}"
    if options.checkpoint:
        if not all(f.replaceable for each in case.contenders for f in case.files_of(each)):
            return "it needs files of its own, not --checkpoint"
        config = json.loads((options.checkpoint / "config.json").read_text())
        if case.size > config["num_attention_heads"]:
            return "the checkpoint has fewer heads than it has ranks"
    return None


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    become_host()
    gpu = find_gpu(arguments.device)
    wanted = arguments.cases or re.compile("^gpu" if gpu else "")
    if not (cases := [case for case in CASES.values() if wanted.search(case.name)]):
        sys.exit(f"no case matches {wanted.pattern!r}; --list names them")
    if arguments.list:
        for case in cases:
            print(f"{case.name}: {'; '.join(each.name for each in case.contenders)}")
        return

    path = arguments.results or arguments.folder / "results.json"
    for folder in (arguments.folder, path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    where = machine.describe() | {"torch": torch.__version__} | ({"gpu": gpu} if gpu else {})
    commit, results = commit_of_shardload(), {"absent": [], "cases": {}}
    with Hosts() as hosts:
        for case in cases:
            start = time.monotonic()
            device = arguments.device if case.on_gpu else "cpu"
            small = arguments.small or (case.on_gpu and device == "cpu")
            options = Options(arguments.folder, small, arguments.checkpoint, device)
            asked = [each for each in case.contenders if not (each.peer and arguments.no_peers)]
            absent = [each for each in asked if not is_installed(each)]
            present = [each for each in asked if each not in absent]
            results["absent"] = sorted({*results["absent"], *(c.name for c in absent if c.peer)})
            run = functools.partial(run_case, case, present, options, hosts, arguments.repeats)
            reason = "out of time" if start > deadline else why_not(case, absent, options, gpu)
            try:
                record = {"skipped": reason} if reason else run(deadline)
            except Exception as error:  # The other cases may still tell something.
                record = {"failed": str(error) if isinstance(error, RunFailed) else repr(error)}
            record |= {"commit": commit, "machine": where, "small": small}
            record["took_seconds"] = round(time.monotonic() - start, 1)
            results["cases"][case.name] = record
            report.save(results, path)
            print(report.describe(case.name, record), flush=True)
    if results["absent"]:
        print(f"Not installed: {', '.join(results['absent'])}")
    print(f"The results are in {path}")
    if arguments.write_docs:
        report.publish(results["cases"], list(CASES))
    sys.exit(any("failed" in record for record in results["cases"].values()))


if __name__ == "__main__":
    main()
