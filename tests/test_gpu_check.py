"""The real check, in a clone where what it runs is planted. Nothing here imports torch."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

CHECK = Path(__file__).parents[1] / "benchmarks/gpu_check"
COMMAND = [sys.executable, "-m", "benchmarks.gpu_check", "--results", "results"]
STUBS = {
    "benchmarks/__init__.py": "",
    "pip.py": "import os, sys; os.makedirs(sys.argv[-2])",
    "torch.py": "class cuda: is_available = device_count = lambda: 1",
    "shardload.py": """print('{"versions": {}, "device": "cuda:0"}')""",
    "tests/gpu/test_planted.py": "def test_fine(): pass",
    "benchmarks/__main__.py": """
import json, pathlib, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
pathlib.Path(options["--folder"], "model.safetensors").touch()
figures = {"absent": ["InstantTensor"], "options": options}
pathlib.Path(options["--results"]).write_text(json.dumps(figures))
""",
}
SLEEPING = """
import os, subprocess, time
def sleep_with_children():
    children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
    with open("pids", "w") as file:
        print(os.getpid(), *(child.pid for child in children), file=file)
    print("asleep", flush=True)
    time.sleep(600)
"""
TROUBLED_TESTS = """
import signal, pytest
poisoned = False
def test_fails(): assert 6 * 7 == 41
def test_hangs():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGINT, signal.SIGTERM])
    sleep_with_children()
def test_crashes(): os.kill(os.getpid(), signal.SIGSEGV)
def test_poisons():
    global poisoned
    poisoned = True
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
def test_skips(): pytest.skip("needs two GPUs")
def test_last(): assert not poisoned
"""


def plant(clone, files):
    shutil.copytree(CHECK, clone / "benchmarks/gpu_check")
    for name, text in (STUBS | files).items():
        if text is not None:
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            (clone / name).write_text(text)


def check(clone, files, *options):
    plant(clone, files)
    return subprocess.run([*COMMAND, *options], cwd=clone, capture_output=True, text=True)


def result(clone, name="gpu-check.json"):
    text = (clone / "results" / name).read_text()
    return json.loads(text) if name.endswith(".json") else text


def troubled_steps(clone):
    steps = result(clone)["steps"]
    return {name: step["outcome"] for name, step in steps.items() if step["outcome"] != "passed"}


def sleepers(clone):
    pids = map(int, (clone / "pids").read_text().split())
    return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]


def test_stray_text_does_no_harm_and_only_reports_are_in_the_results(tmp_path):
    doctor = f"print('NCCL {{version}}'); {STUBS['shardload.py']}; print('bye')"
    done = check(tmp_path, {"shardload.py": doctor})
    summary = result(tmp_path)
    assert done.returncode == 0 and summary["passed"] and not summary["rehearsal"], done.stdout
    assert summary["doctor"]["device"] == "cuda:0" and summary["tests"] == {"passed": 1}
    assert summary["absent"] == ["InstantTensor"] and "compared: InstantTensor" in done.stdout
    assert "--device" not in result(tmp_path, "benchmark.json")["options"]
    assert result(tmp_path, "log.txt") == done.stdout
    files = {path.name for path in (tmp_path / "results").iterdir()}
    assert files == {"gpu-check.json", "log.txt", "tests.jsonl", "benchmark.json"}


@pytest.mark.parametrize("doctor", ["import os; os.abort()", "print('no JSON')"])
def test_the_other_steps_run_after_doctor_fails(tmp_path, doctor):
    no_gpu = STUBS["torch.py"].replace("1", "0")
    done = check(tmp_path, {"shardload.py": doctor, "torch.py": no_gpu})
    assert done.returncode == 1 and troubled_steps(tmp_path) == {"doctor": "failed"}
    assert result(tmp_path)["rehearsal"] and result(tmp_path)["tests"] == {"passed": 1}
    assert result(tmp_path, "benchmark.json")["options"]["--device"] == "cpu"


def test_a_test_that_hangs_or_crashes_costs_only_itself(tmp_path):
    files = {"test_planted.py": SLEEPING + TROUBLED_TESTS, "test_broken.py": "import absent"}
    check(tmp_path, {f"tests/gpu/{name}": files[name] for name in files}, "--test-seconds", "3")
    summary, log = result(tmp_path), result(tmp_path, "log.txt")
    assert troubled_steps(tmp_path) == {"tests": "failed"}
    assert {test.rpartition("test_")[2]: how for test, how in summary["failed_tests"].items()} == {
        "broken.py": "failed",
        "fails": "failed",
        "hangs": "hung",
        "crashes": "crashed",
        "poisons": "failed",
    }
    assert summary["tests"]["passed"] == 1
    assert summary["skipped_tests"] == {"Skipped: needs two GPUs": 1}
    assert "6 * 7" in log and "in sleep_with_children" in log and "in test_crashes" in log
    assert not sleepers(tmp_path)


def test_a_step_that_hangs_is_ended_with_its_stack(tmp_path):
    check(tmp_path, {"torch.py": SLEEPING + "sleep_with_children()"}, "--seconds", "40")
    assert troubled_steps(tmp_path) == {"device": "out of time"}
    assert "in sleep_with_children" in result(tmp_path, "log.txt") and not sleepers(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_is_killed_leaves_its_results(tmp_path, number):
    plant(tmp_path, {"benchmarks/__main__.py": SLEEPING + "sleep_with_children()"})
    with subprocess.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert "asleep\n" in process.stdout
        process.send_signal(number)
    left = sleepers(tmp_path)
    for sleeper in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            sleeper.kill()
    assert number == signal.SIGKILL or not left
    assert troubled_steps(tmp_path) == {"benchmark": "unfinished"}
    assert not result(tmp_path)["passed"] and result(tmp_path)["tests"] == {"passed": 1}
    assert result(tmp_path, "log.txt").endswith("asleep\n")


def test_wheels_are_used_beside_a_foreign_one_and_a_failed_build(tmp_path):
    """With the real pip, which finds no project to build here."""
    (tmp_path / "wheels").mkdir()
    foreign = tmp_path / "wheels/foreign-1-cp27-none-win32.whl"
    foreign.touch()
    with zipfile.ZipFile(tmp_path / "wheels/rival-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rival.py", "")
        wheel.writestr("rival-1.dist-info/RECORD", "")
        wheel.writestr("rival-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("rival-1.dist-info/METADATA", "Name: rival\nVersion: 1")
    uses = "def test_it(): import rival; assert 'build/bench' in rival.__file__"
    check(tmp_path, {"pip.py": None, "tests/gpu/test_planted.py": uses}, "--wheels", "wheels")
    troubled = troubled_steps(tmp_path)
    troubled.pop("doctor", None)  # Without a build, an editable shardload comes before the stub.
    assert troubled == {"wheels": "failed", "build": "failed"}
    assert result(tmp_path)["tests"] == {"passed": 1}
    assert result(tmp_path)["wheels"][foreign.name] == "failed"


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--help"], 0, "--wheels DIR"),
        (["--folder", "results/big"], 2, "among the results"),
        (["--wheels", "nowhere"], 2, "no wheels"),
    ],
)
def test_help_and_bad_arguments_start_nothing(tmp_path, options, status, words):
    done = check(tmp_path, {}, *options)
    assert done.returncode == status and words in done.stdout + done.stderr
    assert not (tmp_path / "results").exists()
