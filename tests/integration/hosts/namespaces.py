"""Hosts made of namespaces, on a switch of their own. Nothing of the machine's is changed."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from mock_store import CLOUD_VARIABLES, s3_environment
from server_support import kill_tree, wait_until

AS_ROOT = ("unshare", "--user", "--map-root-user")
CONTAINER = ("--pid", "--fork", "--kill-child", "--mount-proc")
_HOLD = "echo ready; exec cat"  # It ends with the test's process, which has the pipe.
_TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
_VARIABLES = dict(os.environ)  # Tests change the real ones while scenarios run.
_SUPPORT = Path(__file__).parents[2] / "support"

# It listens on its host's own loopback, so a cut does not end the download.
_BUCKET = """
import sys
from pathlib import Path
from mock_store import Fault, MockStore

def fault(request):
    if request.key.endswith(".safetensors") and request.range and request.range[0]:
        Path(sys.argv[2]).touch()
        return Fault(bytes_per_second=2000)

store = MockStore()
store.fault = fault
store.push("base", Path(sys.argv[1]))
print(store.url, flush=True)
sys.stdin.read()
"""


def require_namespaces():
    for tool in ("unshare", "nsenter", "ip"):
        if not shutil.which(tool, path=_TOOLS):
            pytest.skip(f"needs {tool}, from util-linux and iproute2")
    links = "ip link add name br0 type bridge && ip link add name v0 type veth peer name v1"
    tried = subprocess.run(
        [*AS_ROOT, "--net", "--uts", *CONTAINER, "sh", "-c", links],
        capture_output=True,
        text=True,
        env={"PATH": _TOOLS},
    )
    if tried.returncode:
        pytest.skip(f"this system forbids namespaces with a network: {tried.stderr.strip()}")


def environment(**variables):
    """That of a stock host, where nobody has chosen an interface."""
    unwanted = (*CLOUD_VARIABLES, "GLOO_", "SHARDLOAD_")
    kept = {name: value for name, value in _VARIABLES.items() if not name.startswith(unwanted)}
    own = {"PATH": _TOOLS, "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": ""}
    return kept | {name: str(value) for name, value in (own | variables).items()}


def _held(*command):
    pipe = subprocess.PIPE
    process = psutil.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment())
    process.first_line = process.stdout.readline().strip()
    assert process.first_line, command
    return process


def _enter(process, *kinds):
    return "nsenter", f"--target={process.pid}", "--user", "--preserve-credentials", *kinds


def _run(*command):
    return subprocess.check_output(command, text=True, env=environment(), timeout=120)


class Host:
    """node0 is 10.0.0.1, and so on. Its /etc/hosts has 127.0.1.1 for its own name, as Debian's."""

    def __init__(self, switch, number, count, folder):
        self.name, self._variables = f"node{number}", {}
        self._folder = folder / self.name
        self._folder.mkdir(parents=True)
        self.log, self.fetching = self._folder / "log", self._folder / "fetching"
        own = _held(*_enter(switch), "unshare", "--net", "--uts", *CONTAINER, "sh", "-c", _HOLD)
        self._processes = [own]
        self._inside = _enter(
            own, "--net", "--uts", "--mount", f"--pid=/proc/{own.pid}/ns/pid_for_children"
        )
        addresses = {f"node{n}": f"10.0.0.{n + 1}" for n in range(count)} | {self.name: "127.0.1.1"}
        lines = ["127.0.0.1 localhost", *(f"{at} {name}" for name, at in addresses.items())]
        (hosts := self._folder / "hosts").write_text("\n".join(lines) + "\n")
        plug = f"""ip link add name {self.name} type veth peer name eth0 netns {own.pid}
            ip link set dev {self.name} master br0 up"""
        _run(*_enter(switch, "--net"), "sh", "-ec", plug)
        self.run(
            f"""hostname {self.name}; mount --bind {shlex.quote(str(hosts))} /etc/hosts
            ip link set lo up; ip addr add 10.0.0.{number + 1}/24 dev eth0; ip link set eth0 up"""
        )

    def run(self, script):
        return _run(*self._inside, "sh", "-ec", script)

    def add_slow_bucket(self, model):
        """s3://models/base then has `model`, whose weights take minutes."""
        program = ("env", f"PYTHONPATH={_SUPPORT}", sys.executable, "-c", _BUCKET)
        self._processes.append(bucket := _held(*self._inside, *program, model, self.fetching))
        self._variables |= s3_environment(bucket.first_line)

    def start(self, script, **variables):
        with self.log.open("w") as log:
            self.job = psutil.Popen(
                [*self._inside, "bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**self._variables, **variables),
            )
        self._processes.append(self.job)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.job.poll() is not None, 600)
        assert condition(), self.log.read_text()

    def wait_for_line(self, text):
        self.wait_for(lambda: text in self.log.read_text())

    def cut(self):
        """Returns when. The switch stays up, so the others see nothing but silence."""
        self.run("ip link set eth0 down")
        return time.monotonic()

    def power_off(self):
        kill_tree(*self._processes)

    def failure_within_a_minute_of(self, moment):
        """The job's log."""
        wait_until(lambda: self.job.poll() is not None or time.monotonic() > moment + 60)
        assert self.job.poll() not in (None, 0), self.log.read_text()
        return self.log.read_text()


class Network:
    def __init__(self, count, folder):
        bridge = "ip link add name br0 type bridge; ip link set br0 up"
        self._switch = _held(*AS_ROOT, "--net", "sh", "-ec", f"{bridge}; {_HOLD}")
        self.hosts = [Host(self._switch, number, count, folder) for number in range(count)]

    def __enter__(self):
        return self.hosts

    def __exit__(self, *_):
        for host in self.hosts:
            host.power_off()
        kill_tree(self._switch)
