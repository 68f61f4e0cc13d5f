"""`make gpu-check`: build the engine, then run doctor, the GPU tests and the GPU benchmark.

It takes the Python that runs it as it is, installs nothing there and fetches nothing. Arguments
go to the benchmark.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

FOLDER = Path("build/gpu-check").absolute()
SITE = FOLDER / "site"
LIMIT_SECONDS = 8 * 60
_STEP_SECONDS = 200  # So that a test that hangs leaves time for the benchmark.
_LAST_RUN_SECONDS = 70  # The benchmark starts no run later than this before the limit.

# An editable install would come before the fresh build.
_SITE_CUSTOMIZE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "editable_" not in type(f).__module__
                    or "shardload" not in type(f).__module__]
"""


class Check:
    def __init__(self) -> None:
        self.report: dict[str, Any] = {"passed": False, "steps": {}}
        self._started = time.monotonic()
        path = os.pathsep.join(filter(None, (str(SITE), os.environ.get("PYTHONPATH"))))
        self.environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        self.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def step(
        self, name: str, *arguments: object, capture: bool = False, most: float = _STEP_SECONDS
    ) -> str:
        """Run `python -m` with these arguments. With `capture`, return what it prints."""
        print(f"\n== {name}", flush=True)
        start, output = self.seconds, ""
        try:
            done = subprocess.run(
                [sys.executable, "-m", *map(str, arguments)],
                env=self.environment,
                stdout=subprocess.PIPE if capture else None,
                text=True,
                timeout=max(min(LIMIT_SECONDS - start, most), 1),
            )
            outcome, output = "failed" if done.returncode else "passed", done.stdout or ""
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        self.report["steps"][name] = {"outcome": outcome, "seconds": round(self.seconds - start, 1)}
        return output

    @property
    def has_failed(self) -> bool:
        return any(step["outcome"] != "passed" for step in self.report["steps"].values())


def run(check: Check) -> None:
    shutil.rmtree(SITE, ignore_errors=True)
    tests, figures = FOLDER / "tests.xml", FOLDER / "gpu.json"
    tests.unlink(missing_ok=True)
    figures.unlink(missing_ok=True)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    check.step("build", "pip", "install", "--quiet", *offline, "--target", SITE, ".")
    if check.has_failed:
        print("The build needs pip, scikit-build-core, nanobind, CMake and a C++20 compiler.")
        return
    (SITE / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)

    if not (printed := check.step("doctor", "shardload", "doctor", "--json", capture=True)):
        return
    doctor = check.report["doctor"] = json.loads(printed)
    print(json.dumps(doctor, indent=1))
    rehearsal = check.report["rehearsal"] = doctor["device"] == "cpu"
    if rehearsal:
        check.environment["SHARDLOAD_TEST_REHEARSAL"] = "1"

    check.step("tests", "pytest", "-q", "-rfEs", "--tb=short", f"--junitxml={tests}", "tests/gpu")
    if tests.exists():
        suite = ElementTree.parse(tests).getroot()[0]
        counts = ("tests", "failures", "errors", "skipped")
        check.report["tests"] = {count: int(suite.attrib[count]) for count in counts}

    seconds = LIMIT_SECONDS - _LAST_RUN_SECONDS - check.seconds
    options = ["--device", "cpu", "--repeats", 1] if rehearsal else []
    options += ["--folder", FOLDER, "--seconds", max(seconds, 0), *sys.argv[1:]]
    check.step("benchmark", "benchmarks.gpu", *options, most=LIMIT_SECONDS)
    if figures.exists():
        check.report["benchmark"] = json.loads(figures.read_text())


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    check, path = Check(), FOLDER / "gpu-check.json"
    try:
        run(check)
        check.report["passed"] = not check.has_failed
    finally:
        check.report["seconds"] = round(check.seconds, 1)
        path.write_text(json.dumps(check.report, indent=1) + "\n")
    steps = ", ".join(f"{name} {step['outcome']}" for name, step in check.report["steps"].items())
    print(f"\n{steps}, in {check.seconds:.0f} s. The report is {path}")
    if check.report.get("rehearsal"):
        print("There is no GPU: this was a rehearsal on the CPU, and says nothing about one.")
    sys.exit(not check.report["passed"])


if __name__ == "__main__":
    main()
