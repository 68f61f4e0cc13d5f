"""shardload doctor"""

import platform
from importlib import metadata
from typing import Any

from shardload.cli import flags, output
from shardload.loader.core.errors import CheckpointError, quote_some

_PACKAGES = ("shardload", "torch", "triton", "flash-attn", "nvidia-ml-py", "transformers")
_USUAL_HEAD_SIZE = 128


def command(device: flags.Device = "auto", as_json: flags.Json = False) -> None:
    """Show what this machine offers, and test a load on it."""
    import torch

    from shardload.loader.core.devices import choose_device, why_no_gpu
    from shardload.loader.tools.selftest import run_self_test
    from shardload.parallel.attention import attention_backend

    place = choose_device(device)
    machine = {"versions": _versions(), "devices": _devices()}
    if not as_json:  # First, so that it is there even if the test crashes.
        for name, version in machine["versions"].items():
            output.say(f"{name}: {version or 'not found'}")
        for name, description in machine["devices"].items():
            output.say(f"{name}: {description}")
        if reason := why_no_gpu():
            output.say(f"cuda: none, because {reason}")
    test = run_self_test(place)
    backends = test.backends | {
        "attention": attention_backend(place, torch.bfloat16, _USUAL_HEAD_SIZE)
    }
    backends.pop("link", None)  # The rate of so small a load says nothing.
    if as_json:
        result = {"passed": not test.wrong, "tensors": test.tensors, "wrong": test.wrong}
        output.say_json(machine | {"device": str(place), "backends": backends, "self_test": result})
    else:
        for job, name in backends.items():
            output.say(f"{job}: {name}")
    if test.wrong:
        raise CheckpointError(
            f"the self-test failed on {place}: {quote_some(test.wrong)} differ from a plain copy; "
            "do not trust loads to this device, and report this output as a bug"
        )
    if not as_json:
        loaded = f"{test.tensors} tensors ({output.size_text(test.nbytes)})"
        output.say(f"self-test: passed on {place}; {loaded} equal a plain copy, bit for bit")


def _versions() -> dict[str, Any]:
    import torch

    from shardload.loader.core.nvml import driver_version

    versions: dict[str, Any] = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions | {"CUDA": torch.version.cuda, "NVIDIA driver": driver_version()}


def _devices() -> dict[str, str]:
    import torch

    from shardload.loader.core.nvml import find_gpu
    from shardload.loader.storage.read_context import reader_threads

    devices = {"cpu": f"{platform.machine()}, {reader_threads()} reader threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(device)
        facts = [
            properties.name,
            f"compute capability {properties.major}.{properties.minor}",
            output.size_text(properties.total_memory),
        ]
        if gpu := find_gpu(device):
            facts.append(f"{output.size_text(gpu.free_bytes() or 0)} free")
            facts += [gpu.link() or "unknown link", f"{len(gpu.near_cpus())} CPUs near it"]
        else:
            facts.append("no facts from NVML (no driver library, MIG or unified memory)")
        devices[str(device)] = ", ".join(facts)
    return devices
