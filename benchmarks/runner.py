"""Running a case: its files, its contenders in turns, and the record of what they measured."""

import importlib.util
import math
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.case import ROOT, Case, Contender, Files, Host, Options, Target
from benchmarks.cases import CASES
from benchmarks.run import Figures, RunFailed, in_forks, measure

Record = dict[str, Any]

_NO_RIVAL = 2  # A peer that takes this many times as long as the first contender is timed once.
_PLAINLY_READ: set[Path] = set()
"""Files that no contender has brought into the page cache, which need not be evicted again."""


def become_host() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A fork cannot use the threads that its parent started.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "GLOO_SOCKET_IFNAME": "lo"}


def serve_requests(answers: int) -> None:
    """The life of a `Host`."""
    become_host()
    with open(answers, "wb", buffering=0) as output, suppress(EOFError):
        while True:
            case_name, name, *rest = pickle.load(sys.stdin.buffer)
            case = CASES[case_name]
            (contender,) = (each for each in case.contenders if each.name == name)
            try:
                pickle.dump(measure(case, contender, *rest), output)
            except RunFailed as error:
                pickle.dump(error, output)


class Hosts(ExitStack):
    """Each starts when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[Host, tuple[subprocess.Popen[bytes], Any]] = {}

    def measure(self, case: Case, contender: Contender, *request: Any, service: Any) -> Figures:
        if (host := contender.host) is None:
            return measure(case, contender, *request, service)
        if host not in self._running:
            self._running[host] = self._start(host)
        process, answers = self._running[host]
        try:
            pickle.dump((case.name, contender.name, *request), process.stdin)
            answer = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            raise RunFailed(f"the process for {host.name} has ended") from None
        if isinstance(answer, RunFailed):
            raise answer
        return answer

    def _start(self, host: Host) -> tuple[subprocess.Popen[bytes], Any]:
        answers, sender = os.pipe()
        code = f"{host.first}\nfrom benchmarks import runner\nrunner.serve_requests({sender})"
        pipes = {"stdin": subprocess.PIPE, "stdout": sys.stderr, "pass_fds": [sender]}
        process = subprocess.Popen([host.python, "-c", code], bufsize=0, cwd=ROOT, **pipes)
        os.close(sender)
        return self.enter_context(process), self.enter_context(open(answers, "rb"))


def is_installed(contender: Contender) -> bool:
    return all(importlib.util.find_spec(name.partition(".")[0]) for name in contender.needs)


def write(files: Files, root: Path, tiny: bool) -> Path:
    """Through to the disk, so that no write runs beside a measurement."""
    folder = files.folder(root, tiny)
    if not (finished := folder / ".finished").exists():
        bases = [write(files.base, root, tiny)] if files.base else []
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)

        def job() -> None:
            torch.set_num_threads(machine.CORES)
            files.write(folder, files.sized(tiny), *bases)

        in_forks([job])
        machine.sync(machine.files_in(folder))
        finished.touch()
    return folder


def run_case(
    case: Case,
    contenders: Sequence[Contender],
    options: Options,
    hosts: Hosts,
    repeats: int,
    deadline: float,
) -> Record:
    with ExitStack() as stack:
        folders = {}
        for files in (files for contender in contenders for files in case.files_of(contender)):
            for tiny in (False, True) if case.warm_up or case.small_too else (False,):
                if (folder := options.path(files, tiny)) != options.checkpoint:
                    write(files, options.folder, tiny or options.small)
                if not files.keep and folder not in folders:
                    stack.callback(shutil.rmtree, folder)
                folders[folder] = None
        if not repeats:
            return {"skipped": "only its files were written"}
        cached = machine.files_in(*folders)
        if case.state in ("warm", "idle"):
            if not case.on_gpu:  # Those are large, and a borrowed GPU's time is short.
                machine.evict([path for path in cached if path not in _PLAINLY_READ])
            machine.read_through(cached)
            _PLAINLY_READ.update(cached)
        else:
            _PLAINLY_READ.difference_update(cached)
        service = stack.enter_context(case.around(list(folders)))

        def run(contender: Contender, *request: Any) -> Figures:
            return hosts.measure(case, contender, options, *request, service=service)

        runs, failures = take_turns(case, contenders, run, repeats, deadline)
        file_bytes = sum(map(os.path.getsize, machine.files_in(options.path(case.source))))

    record: Record = {"file_bytes": file_bytes}
    checksums = {name: each[0]["checksum"] for name, each in runs.items()}
    checksums = {name: tuple(sums) for name, sums in checksums.items() if any(sums)}
    if len(set(checksums.values())) > 1:
        return record | {"failed": f"the contenders loaded different values: {checksums}"}
    results = {name: _summarise(each) for name, each in runs.items()}
    record |= {"results": results, "same_values": list(checksums)}
    record["targets"] = check_values(case.targets, results)
    if failures:
        record["failures"] = failures
    if needed := [c.name for c in contenders if c.name in failures and not (c.peer or c.optional)]:
        record["failed"] = f"{needed[0]}: {failures[needed[0]]}"
    return record


def take_turns(
    case: Case,
    contenders: Sequence[Contender],
    run: Callable[[Contender, int | None, bool], Figures],
    repeats: int,
    deadline: float,
) -> tuple[dict[str, list[Figures]], dict[str, str]]:
    """In turns, so that a slow minute falls on all alike. It gives runs and failures by name."""
    runs: dict[str, list[Figures]] = {}
    failures: dict[str, str] = {}
    references = {target.reference for target in case.targets}
    compares = sum(contender.checked for contender in contenders) > 1
    for number in range(-case.uncounted, case.rounds(repeats)):
        for contender in contenders:
            name, earlier = contender.name, runs.get(contender.name)
            if name in failures or (runs and time.monotonic() > deadline):
                continue
            if earlier and contender.peer and name not in references:
                first = next(iter(runs.values()))
                if earlier[0]["seconds"] > _NO_RIVAL * max(each["seconds"] for each in first):
                    continue
            settings = [earlier[0]["setting"]] if earlier else contender.settings
            wants_checksum = compares and contender.checked and not earlier
            try:
                tried = [run(contender, s, wants_checksum) | {"setting": s} for s in settings]
            except RunFailed as error:
                failures[name] = str(error)
                continue
            best = min(tried, key=lambda figures: figures["seconds"])
            if len(tried) > 1:
                best["seconds_by_setting"] = {str(f["setting"]): f["seconds"] for f in tried}
            if number >= 0:
                runs.setdefault(name, []).append(best)
    return runs, failures


def _summarise(runs: list[Figures]) -> Figures:
    """Medians, but the highest peak of memory. What is no number comes from the first run."""
    summary = {k: v for k, v in runs[0].items() if v is not None and k != "checksum"}
    for key, value in summary.items():
        if isinstance(value, int | float):
            combine = max if key == "extra_bytes" else statistics.median
            summary[key] = round(combine(run[key] for run in runs), 4)
    return summary | {"all_seconds": [round(run["seconds"], 4) for run in runs]}


def check_values(targets: Sequence[Target], results: dict[str, Figures]) -> list[Record]:
    """Those targets whose figures were measured, each with its value."""
    judged = []
    for target in targets:
        with suppress(KeyError):
            value = results[target.contender][target.figure]
            if target.reference:
                value /= results[target.reference][target.figure]
            met = (target.at_least or 0) <= value <= (target.at_most or math.inf)
            stated = {key: bound for key, bound in target._asdict().items() if bound is not None}
            judged.append(stated | {"value": round(value, 4), "met": met})
    return judged
