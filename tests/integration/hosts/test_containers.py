"""shardload as PID 1, with its log in a file, as an orchestrator runs it."""

import ctypes.util
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from namespaces import AS_ROOT, CONTAINER, environment

from adapter_support import train
from mock_store import Fault
from server_support import ADMIN_KEY, Server, kill_tree, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on its completions route.


@pytest.fixture
def slow_source(store, model):
    def fault(request):
        if request.key.endswith(".safetensors") and request.range and request.range[0]:
            return Fault(bytes_per_second=70_000)

    store.fault = fault
    return store.push("base", model.folder)


@contextmanager
def terminated_at_the_end(arguments, log, **variables):
    command = [*AS_ROOT, *CONTAINER, sys.executable, "-m", "shardload", *map(str, arguments)]
    with log.open("w") as file:
        container = psutil.Popen(command, stderr=file, env=environment(**variables))
    try:
        yield
        (init,) = container.children()
        init.terminate()
        assert container.wait(10) == 143
        assert "Traceback" not in log.read_text()
    finally:
        kill_tree(container)


def test_a_server_logs_its_progress_and_ends_while_it_fetches(store, slow_source, tmp_path):
    log, line = tmp_path / "log", r"Loading: .*B of [\d.]+ MB \(\d+%\) after \d+ s, (.*B) received"
    with terminated_at_the_end(["serve", slow_source, "--port=0"], log, **store.environment()):
        wait_until(lambda: len(set(re.findall(line, log.read_text()))) >= 2, 600)


def test_a_rank_ends_while_it_waits_for_the_others_in_native_code(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": silent.getsockname()[1]}
        arguments, log = ["load", model.folder], tmp_path / "log"
        with terminated_at_the_end(arguments, log, RANK=1, WORLD_SIZE=2, **master):
            silent.settimeout(600)
            connection, _ = silent.accept()
        connection.close()


@pytest.mark.parametrize(
    ("verb", "overwrites"), [("convert", False), ("convert", True), ("merge", True)]
)
def test_a_writer_keeps_the_output_as_it_was(store, slow_source, model, tmp_path, verb, overwrites):
    (outputs := tmp_path / "outputs").mkdir()
    if overwrites:
        shutil.copytree(model.folder, outputs / "model")

    def content():
        return {path: path.is_file() and path.read_bytes() for path in outputs.rglob("*")}

    before = content()
    arguments = [verb, slow_source, "--output", outputs / "model", "--overwrite"]
    if verb == "merge":
        train(model.model, tmp_path / "lora")
        arguments += ["--adapter", tmp_path / "lora"]
    with terminated_at_the_end(arguments, tmp_path / "log", **store.environment()):
        wait_until(lambda: any(outputs.glob(".model.partial-*/*.safetensors")))
    assert content() == before


def test_convert_leaves_nothing_in_a_bucket(store, slow_source, tmp_path):
    arguments, before = ["convert", slow_source, "--output", "s3://models/out"], set(store.objects)
    with terminated_at_the_end(arguments, tmp_path / "log", **store.environment()):
        wait_until(lambda: any(key.endswith("/writing") for key in list(store.objects)))
        wait_until(lambda: any(request.range and request.range[0] for request in store.requests))
    assert set(store.objects) == before and not store.uploads


def test_a_slow_disk_stops_no_request_and_a_hung_one_no_later_reload(model, make_model, tmp_path):
    if not ctypes.util.find_library("fuse"):
        pytest.skip("needs libfuse 2")
    new = make_model(tmp_path / "disk/new", 1)
    shutil.copytree(new.folder, tmp_path / "disk/hung")
    (mount := tmp_path / "mount").mkdir()
    disk = [sys.executable, Path(__file__).with_name("slow_disk.py"), tmp_path / "disk", mount]
    disk = [*map(str, disk), str(tmp_path)]
    tried = subprocess.run([*AS_ROOT, *CONTAINER, *disk], capture_output=True, text=True)
    if "fuse: " in tried.stderr or "fusermount" in tried.stderr:
        pytest.skip(f"this system forbids FUSE in a namespace: {tried.stderr.splitlines()[0]}")
    launcher = (*AS_ROOT, *CONTAINER, "sh", "-ec", f'{shlex.join(disk)}; exec "$@"', "sh")
    arguments = ["-m", "shardload", "serve", model.folder, "--tp=2", "--port=0", "--json"]
    variables = {"SHARDLOAD_ADMIN_KEY": ADMIN_KEY, "no_proxy": "127.0.0.1"}
    with Server([*arguments, "--device=cpu"], tmp_path / "log", launcher, **variables) as server:
        (tmp_path / "hang").touch()
        assert server.reload(source=mount / "hung", wait=False)[0] == 202
        wait_until((tmp_path / "hanging").exists)
        assert server.text("Hello", 8) == model.greedy("Hello", 8)
        assert server.http("/admin/reload", None, ADMIN_KEY, "DELETE")[1]["state"] == "cancelled"
        assert server.reload()[0] == 200
        (tmp_path / "hang").unlink()

        (tmp_path / "url").write_text(server.url)
        assert server.reload(source=mount / "new")[0] == 200
        assert server.text("Hello", 8) == new.greedy("Hello", 8)
        served = (tmp_path / "served").read_text()
        assert not (tmp_path / "stalls").exists(), (tmp_path / "stalls").read_text()
        assert "read /new/tokenizer.json" in served and "read /new/model.safetensors" in served
