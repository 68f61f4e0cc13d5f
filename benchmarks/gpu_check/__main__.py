"""Check this machine: build the engine, then run doctor, the GPU tests and the GPU benchmark.

It takes the Python that runs it as it is, installs nothing there and fetches nothing. With no GPU,
it rehearses on the CPU.
"""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import journal, processes
from benchmarks.gpu_check.processes import FAILED, OUT_OF_TIME, PASSED

ROOT = Path(__file__).resolve().parents[2]
# The most of the whole time that each may take, so that the benchmark gets some even if all hang.
_SHARES = {"wheels": 0.08, "build": 0.25, "device": 0.07, "doctor": 0.1, "tests": 0.35}
_LAST_RUN_SECONDS = 70  # The benchmark starts no run later than this before the limit.
_INSTALL = (
    *("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"),
    *("--no-compile", "--no-cache-dir", "--disable-pip-version-check", "--target"),
)
_COUNT_GPUS = "import torch; print('GPUs:', torch.cuda.is_available() * torch.cuda.device_count())"

# An editable install would come before the fresh build.
_SITE_CUSTOMIZE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "editable_" not in type(f).__module__
                    or "shardload" not in type(f).__module__]
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument

    def folder(name: str, default: Path | None, text: str) -> None:
        option(name, type=lambda x: Path(x).resolve(), default=default, metavar="DIR", help=text)

    folder("--results", ROOT / "build/gpu-check", "for the summary and the log")
    folder("--wheels", None, "wheels to use on top of this Python's packages")
    folder("--folder", ROOT / "build/bench", "for the build, and 40 GB of checkpoints")
    option("--seconds", type=float, default=540, metavar="N", help="the limit for the whole check")
    option("--test-seconds", type=float, default=60, metavar="N", help="the limit for one test")
    option("--cases", default="^gpu", metavar="REGEX", help="the cases of the benchmark")
    arguments = parser.parse_args()
    if arguments.folder.is_relative_to(arguments.results):
        parser.error(f"the checkpoints in {arguments.folder} would lie among the results")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {arguments.wheels}")
    return arguments


class Check:
    """Each step returns its outcome, and adds what it has found to the summary."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.packages = arguments, arguments.folder / "packages"
        names = "gpu-check.json", "log.txt", "tests.jsonl", "benchmark.json"
        files = [arguments.results / name for name in names]
        self.summary_file, self.log, self.journal, self.figures = files
        arguments.results.mkdir(parents=True, exist_ok=True)
        for path in files:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.packages, ignore_errors=True)
        self.summary: dict[str, Any] = {"passed": False, "steps": {}}
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self._started = self._deadline = time.monotonic()

    def run(self) -> bool:
        steps = [self.wheels] if self.arguments.wheels else []
        steps += [self.build, self.device, self.doctor, self.tests, self.benchmark]
        outcomes = [self._take(step) for step in steps]
        self.summary["passed"] = set(outcomes) == {PASSED}
        self._save()
        self._conclude()
        return self.summary["passed"]

    def wheels(self) -> str:
        """One by one, so that a wheel for another Python costs only itself."""
        outcomes = self.summary["wheels"] = {}
        for wheel in self.arguments.wheels.glob("pip-*.whl"):
            self._prepend("PYTHONPATH", wheel)  # It runs from its wheel, if this Python has none.
        for wheel in sorted(self.arguments.wheels.glob("*.whl")):
            outcomes[wheel.name] = self._install(wheel, self.packages / wheel.stem)
        return PASSED if set(outcomes.values()) == {PASSED} else FAILED

    def build(self) -> str:
        site = self.packages / "shardload"
        if (outcome := self._install(ROOT, site)) == PASSED:
            (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        else:
            self._say("The build needs pip, scikit-build-core, nanobind, CMake and a C++ compiler.")
            self._say("The other steps use the shardload that this Python has, if any.")
        return outcome

    def device(self) -> str:
        """Apart from doctor, which may crash. Only a clear answer makes this a rehearsal."""
        outcome, output = self._python("-c", _COUNT_GPUS)
        self.summary["rehearsal"] = "GPUs: 0" in output
        if self.summary["rehearsal"]:
            self.environment["SHARDLOAD_TEST_REHEARSAL"] = "1"
        return outcome

    def doctor(self) -> str:
        outcome, output = self._python("-m", "shardload", "doctor", "--json")
        if start := re.search(r'\{\s*"versions"', output):  # Libraries print things too.
            with suppress(ValueError):
                self.summary["doctor"], _ = json.JSONDecoder().raw_decode(output, start.start())
        return FAILED if outcome == PASSED and "doctor" not in self.summary else outcome

    def tests(self) -> str:
        """After a hang, a crash or a CUDA error, a new process runs the remaining tests."""
        self.journal.touch()
        self.environment[journal.VARIABLE] = str(self.journal)
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        options = ["-p", journal.__name__, "-p", "no:cacheprovider", "--capture=sys", "-v"]
        options += ["--tb=short", "--no-summary", "--continue-on-collection-errors"]
        outcomes: list[str] = []
        left = None
        while True:
            outcome, _ = self._python("-m", "pytest", *options, "tests/gpu", hangs=self._test_hangs)
            outcomes.append(outcome)
            if test := self._running_test():
                cause = "hung" if outcome == OUT_OF_TIME else "crashed"
                journal.write(self.journal, test, cause, f"its stack is in {self.log.name}")
                self._say(f"\n{cause.upper()} {test}")
            before, left = left, self._count_tests()[journal.WAITING]
            if left in (0, before) or time.monotonic() > self._deadline:
                return PASSED if outcomes == [PASSED] else OUT_OF_TIME if left else FAILED

    def benchmark(self) -> str:
        seconds = int(max(self._deadline - time.monotonic() - _LAST_RUN_SECONDS, 1))
        options = ["--cases", self.arguments.cases, "--seconds", seconds]
        options += ["--folder", self.arguments.folder, "--results", self.figures]
        options += ["--device", "cpu", "--repeats", 1] if self.summary["rehearsal"] else []
        outcome, _ = self._python("-m", "benchmarks", *options)
        with suppress(OSError, ValueError):  # It ended before its first case, or while writing.
            self.summary["absent"] = json.loads(self.figures.read_text()).get("absent", [])
        return outcome

    def _take(self, step: Callable[[], str]) -> str:
        name, start, whole = step.__name__, time.monotonic(), self.arguments.seconds
        self._deadline = min(start + _SHARES.get(name, 1) * whole, self._started + whole)
        entry = self.summary["steps"][name] = {"outcome": "unfinished"}
        self._save()
        self._say(f"\n== {name}")
        try:
            entry["outcome"] = step()
        finally:
            entry["seconds"] = round(time.monotonic() - start, 1)
            self._save()
        return entry["outcome"]

    def _python(self, *words: object, hangs: Callable[[], bool] = lambda: False) -> tuple[str, str]:
        return processes.run(
            [sys.executable, *map(str, words)],
            self.environment,
            self.log,
            is_late=lambda: time.monotonic() > self._deadline or hangs(),
        )

    def _install(self, source: Path, target: Path) -> str:
        outcome, _ = self._python(*_INSTALL, target, source)
        if outcome == PASSED:
            self._prepend("PYTHONPATH", target)
            self._prepend("CMAKE_PREFIX_PATH", target)  # For nanobind.
            self._prepend("PATH", target / "bin")
        return outcome

    def _prepend(self, variable: str, path: Path) -> None:
        paths = filter(None, (str(path), self.environment.get(variable)))
        self.environment[variable] = os.pathsep.join(paths)

    def _running_test(self) -> str | None:
        records = journal.read(self.journal).items()
        return next((test for test, last in records if last["outcome"] == journal.RUNNING), None)

    def _test_hangs(self) -> bool:
        quiet = time.time() - self.journal.stat().st_mtime
        return quiet > self.arguments.test_seconds and self._running_test() is not None

    def _count_tests(self) -> Counter[str]:
        records = journal.read(self.journal).values()
        counts = self.summary["tests"] = Counter(each["outcome"] for each in records)
        failures = (each for each in records if each["outcome"] in (FAILED, "hung", "crashed"))
        self.summary["failed_tests"] = {each["test"]: each["outcome"] for each in failures}
        reasons = (each["reason"] for each in records if each["outcome"] == "skipped")
        self.summary["skipped_tests"] = Counter(reasons)
        self._save()
        return counts

    def _say(self, text: str) -> None:
        with self.log.open("a") as log:
            print(text, file=log)
        print(text, flush=True)

    def _save(self) -> None:
        self.summary["seconds"] = round(time.monotonic() - self._started, 1)
        draft = self.summary_file.with_suffix(".tmp")
        draft.write_text(json.dumps(self.summary, indent=1) + "\n")
        draft.replace(self.summary_file)

    def _conclude(self) -> None:
        summary = self.summary
        steps = ", ".join(f"{name} {step['outcome']}" for name, step in summary["steps"].items())
        self._say(f"\n{steps}, in {summary['seconds']:.0f} s.")
        counts = ", ".join(f"{count} {outcome}" for outcome, count in summary["tests"].items())
        self._say(f"Tests: {counts or 'none ran'}.")
        if absent := summary.get("absent"):
            self._say(f"Not installed, and so not compared: {', '.join(absent)}. See --wheels.")
        if summary["rehearsal"]:
            self._say("There is no GPU: this was a rehearsal on the CPU, and says nothing of one.")
        self._say(f"The results are in {self.arguments.results}")


def main() -> None:
    arguments = parse_arguments()
    os.chdir(ROOT)
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the running step is ended too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(not Check(arguments).run())


if __name__ == "__main__":
    main()
