"""Choosing a GPU and asking NVML about it.

pynvml itself runs, over a stand-in for the driver's C library. torch.cuda is replaced by mocks
with its real signatures.
"""

import ctypes
import json
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

from fake_cuda import without_triton
from shardload import CheckpointError
from shardload.loader.core import nvml
from shardload.loader.core.devices import choose_device, require_free_memory, ring_bytes
from shardload.loader.ranks.checks import require_own_gpus
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.cuda.ring import Ring
from shardload.loader.transfer.cuda.ring_transfer import RingTransfer
from shardload.loader.transfer.cuda.runtime import CudaRuntime
from support import cli
from transfer_cases import Cases, copy

GB = 10**9
GPU = torch.device("cuda", 1)
UUIDS = ["6f1c0d52-0000-4000-8000-00000000000a", "6f1c0d52-0000-4000-8000-00000000000b"]


def answering(*values):
    def function(_handle, *results):
        for result, value in zip(results, values, strict=True):
            result._obj.value = value
        return pynvml.NVML_SUCCESS

    return function


class Driver:
    """libnvidia-ml. It numbers the GPUs in the opposite order to CUDA."""

    def __init__(self):
        self.free = {1: 10 * GB, 2: 70 * GB}
        self.near = {min(os.sched_getaffinity(0)), 4000}
        self.nvmlInitWithFlags = lambda flags: pynvml.NVML_SUCCESS
        self.nvmlDeviceGetMigMode = answering(0, 0)
        self.nvmlDeviceGetMaxPcieLinkGeneration = answering(4)
        self.nvmlDeviceGetCurrPcieLinkWidth = answering(16)

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"580.1"
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        known = {f"GPU-{UUIDS[1]}".encode(): 1, f"GPU-{UUIDS[0]}".encode(): 2}
        ctypes.c_void_p.from_buffer(handle._obj).value = known.get(uuid.value)
        return pynvml.NVML_SUCCESS if uuid.value in known else pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory._obj.free = self.free[ctypes.cast(handle, ctypes.c_void_p).value]
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCpuAffinity(self, handle, words, masks):
        for cpu in self.near:
            masks._obj[cpu // 64] |= 1 << cpu % 64
        return pynvml.NVML_SUCCESS


@pytest.fixture
def cuda(monkeypatch):
    """Two GPUs, as torch shows them."""

    def properties(device):
        facts = {"name": "Mock", "major": 8, "minor": 0, "total_memory": 80 * GB}
        return SimpleNamespace(uuid=UUIDS[device.index or 0], is_integrated=0, **facts)

    memory = {"memory_reserved": 0, "memory_allocated": 0, "mem_get_info": (GB, 80 * GB)}
    answers = {"is_available": True, "device_count": 2, "current_device": 1, "set_device": None}
    for name, answer in (answers | memory).items():
        function = mock.create_autospec(getattr(torch.cuda, name), return_value=answer)
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **kw: empty(*size, **kw | {"device": "cpu"}))
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "SHARDLOAD_RING_MIB"):
        monkeypatch.delenv(name, raising=False)
    return torch.cuda


@pytest.fixture
def driver(cuda, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", Driver())
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    nvml._started.cache_clear()
    yield pynvml.nvmlLib
    nvml._started.cache_clear()


def test_the_gpu_is_chosen_by_local_rank(cuda, monkeypatch):
    assert choose_device() == GPU  # The caller's current one.
    for no_launcher in ("-1", ""):
        monkeypatch.setenv("LOCAL_RANK", no_launcher)
        assert choose_device() == GPU
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert choose_device("auto") == choose_device(" CUDA") == torch.device("cuda", 0)
    assert choose_device("cuda:1") == choose_device(GPU) == GPU
    assert choose_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("rank", range(3))
def test_every_rank_refuses_more_ranks_than_gpus(cuda, monkeypatch, rank):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(CheckpointError, match=r"3 ranks .* 2 GPUs are visible; use --tp 2"):
        choose_device()


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda:2", "2 GPUs are visible"), ("gpu", "is unknown"), ("cuda:-1", "is unknown")],
)
def test_other_devices_are_refused(cuda, name, message):
    with pytest.raises(CheckpointError, match=message):
        choose_device(name)


def test_cuda_without_a_gpu_gets_one_message(cuda, llama_original):
    cuda.is_available.return_value = False
    result = cli("load", llama_original, "--device", "cuda")
    assert result.returncode == 1
    assert result.stderr.startswith("error: the device 'cuda' is not available: ")
    assert result.stderr.count("\n") == 1


def claim_gpu(group, uuids):
    properties = SimpleNamespace(uuid=uuids[group.rank])
    with mock.patch("torch.cuda.get_device_properties", return_value=properties):
        require_own_gpus(group, GPU)


def test_ranks_that_share_a_gpu_are_refused(ranks):
    assert ranks.attempt(3, claim_gpu, "abc") == [None] * 3
    assert all("ranks [0, 2] share a GPU" in str(e) for e in ranks.attempt(3, claim_gpu, "aba"))


def test_weights_that_do_not_fit_are_refused_with_a_size_that_does(driver, cuda):
    require_free_memory(torch.device("cuda", 0), 30 * GB)
    require_free_memory(GPU, 10 * GB - (256 << 20))
    fitting = mock.Mock(return_value=4)
    with pytest.raises(CheckpointError, match=r"30\.00 GB .* 10\.00 GB .* cuda:1; use --tp 4"):
        require_free_memory(GPU, 30 * GB, fitting)
    fitting.assert_called_once_with(10 * GB - (256 << 20))
    with pytest.raises(CheckpointError, match="cuda:1; free some memory"):
        require_free_memory(GPU, 10 * GB)
    cuda.memory_reserved.return_value, cuda.memory_allocated.return_value = 3 * GB, 2 * GB
    require_free_memory(GPU, 10 * GB)


@pytest.mark.parametrize(
    ("function", "behaviour"),
    [
        ("nvmlInitWithFlags", lambda *_: pynvml.NVML_ERROR_DRIVER_NOT_LOADED),
        ("nvmlDeviceGetHandleByUUID", lambda *_: pynvml.NVML_ERROR_NOT_FOUND),
        ("nvmlDeviceGetMigMode", answering(1, 1)),
        ("nvmlDeviceGetMemoryInfo", lambda *_: pynvml.NVML_ERROR_NO_PERMISSION),
        ("nvmlDeviceGetMemoryInfo", lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED),
    ],
    ids=["no driver", "MIG instance", "MIG parent", "MIG without permission", "unified memory"],
)
def test_without_an_answer_the_steps_are_skipped(driver, function, behaviour):
    setattr(driver, function, behaviour)
    require_free_memory(GPU, 1000 * GB)
    runtime = CudaRuntime(GPU)
    assert runtime.link is None
    assert affinity_after(runtime.move_thread_near) == os.sched_getaffinity(0)


def affinity_after(function):
    seen = []
    thread = threading.Thread(target=lambda: (function(), seen.append(os.sched_getaffinity(0))))
    thread.start()
    thread.join()
    return seen[0]


def test_only_our_threads_move_to_the_gpus_node(driver, cuda):
    driver.nvmlDeviceGetMigMode = lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED  # As on a GeForce.
    before, runtime = os.sched_getaffinity(0), CudaRuntime(GPU)
    with mock.patch("shardload.loader.transfer.cuda.runtime.reader_threads", return_value=2):
        assert affinity_after(runtime.move_thread_near) == {min(before)}
    with mock.patch("shardload.loader.transfer.cuda.runtime.reader_threads", return_value=16):
        assert affinity_after(runtime.move_thread_near) == before
    assert os.sched_getaffinity(0) == before
    runtime.adopt_thread()
    cuda.set_device.assert_called_with(GPU)
    assert runtime.link == "PCIe 4.0 x16 (31.5 GB/s)"


@pytest.mark.parametrize("refusal", [0, 801], ids=["pinned", "pageable"])
def test_the_runtime_calls_torch_as_its_signatures_allow(driver, monkeypatch, tmp_path, refusal):
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    stream.device = GPU
    event = mock.create_autospec(torch.cuda.Event, instance=True)
    cudart = mock.Mock(spec=["cudaHostRegister", "cudaHostUnregister"])
    cudart.cudaHostRegister.return_value = refusal
    made = {"Stream": stream, "current_stream": stream, "Event": event, "cudart": cudart}
    for name, result in (made | {"device": mock.MagicMock(), "stream": mock.MagicMock()}).items():
        function = mock.create_autospec(getattr(torch.cuda, name), return_value=result)
        monkeypatch.setattr(torch.cuda, name, function)
    cases = Cases(tmp_path / "data").add(torch.arange(600.0).view(20, 30), before=1)
    pieces = cases.pieces()
    with (
        Ring(CudaRuntime(torch.device("cpu")), without_triton(), 8192) as ring,
        RingTransfer(ring, ReadContext(), lambda _: None) as transfer,
    ):
        copy(transfer, pieces)
    assert not cases.wrong([pieces[0].tensor])
    registered = sorted(call.args[0] for call in cudart.cudaHostRegister.call_args_list)
    released = sorted(call.args[0] for call in cudart.cudaHostUnregister.call_args_list)
    assert registered and released == ([] if refusal else registered)
    assert transfer.backends["transfer"].startswith("pageable" if refusal else "pinned")


def test_the_size_of_the_ring(cuda, monkeypatch):
    assert ring_bytes() == 256 << 20
    monkeypatch.setenv("SHARDLOAD_RING_MIB", " 64 ")
    assert ring_bytes() == 64 << 20
    for wrong in ("0", "1G", "-5", "99999999"):
        monkeypatch.setenv("SHARDLOAD_RING_MIB", wrong)
        with pytest.raises(CheckpointError, match="whole number of MiB"):
            ring_bytes()


def test_doctor_lists_gpus_and_passes(driver):
    result = cli("doctor", "--device", "cpu")
    assert result.returncode == 0
    assert "NVIDIA driver: 580.1\n" in result.stdout
    assert "cuda:1: Mock, compute capability 8.0, 80.00 GB, 10.00 GB free, PCIe" in result.stdout
    assert "self-test: passed on cpu" in result.stdout


def test_doctor_finds_one_wrong_bit(monkeypatch):
    start = CpuTransfer.start

    def damaging_start(self, pieces):
        self.wait(start(self, pieces))
        pieces[0].tensor.view(torch.uint8)[5, 4] ^= 1

    monkeypatch.setattr(CpuTransfer, "start", damaging_start)
    result = cli("doctor", "--device", "cpu", "--json")
    assert result.returncode == 1 and "the self-test failed on cpu" in result.stderr
    assert "larger than the ring" in json.loads(result.stdout)["self_test"]["wrong"]
