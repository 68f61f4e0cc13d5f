"""A pytest plugin that records each test as it runs, so that a new process can take over.

No exception interrupts a hang in CUDA, and a crash ends pytest before it has reported anything.
"""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "SHARDLOAD_TEST_JOURNAL"
WAITING, RUNNING = "not run", "running"


def read(path: Path) -> dict[str, dict[str, str]]:
    """Each test's latest record. What follows the last newline is still being written."""
    return {each["test"]: each for each in map(json.loads, path.read_text().split("\n")[:-1])}


def write(path: Path, test: str, outcome: str, reason: str = "") -> None:
    with path.open("a") as file:
        file.write(json.dumps({"test": test, "outcome": outcome, "reason": reason}) + "\n")


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._outcome = path, ("", "")

    def pytest_sessionstart(self, session: Any) -> None:
        self._session = session

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            write(self._path, report.nodeid, *self._describe(report))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        done = {test for test, last in read(self._path).items() if last["outcome"] != WAITING}
        items[:] = [item for item in items if item.nodeid not in done]
        for item in items:
            write(self._path, item.nodeid, WAITING)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = "passed", ""
        write(self._path, nodeid, RUNNING)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed:
            self._outcome = self._describe(report)
        if report.failed and "CUDA error" in report.longreprtext:
            self._session.shouldstop = "after a CUDA error, every later call may fail too"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        write(self._path, nodeid, *self._outcome)

    def _describe(self, report: Any) -> tuple[str, str]:
        if report.skipped:
            is_located = isinstance(report.longrepr, tuple)
            return "skipped", report.longrepr[2] if is_located else "expected to fail"
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)
        return "failed", report.longreprtext


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(Journal(Path(os.environ[VARIABLE])))
