"""The other loaders. Each yields whole tensors, on the device unless it maps the file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

Tensors = Iterator[tuple[str, torch.Tensor]]


def plain_loop(files: list[str], device: torch.device, warm: bool) -> Tensors:
    from safetensors import safe_open

    for path in files:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def safetensors(files: list[str], device: torch.device, warm: bool) -> Tensors:
    from safetensors.torch import load_file

    for path in files:
        yield from load_file(path, str(device)).items()


def fastsafetensors(files: list[str], device: torch.device, warm: bool) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, str(device), nogds=True)
    loader.add_filenames({0: files})
    buffers = loader.copy_files_to_device()
    _KEPT.append((loader, buffers))  # Its tensors are views of these, which spares it a copy.
    yield from ((name, buffers.get_tensor(name)) for name in loader.get_keys())


def runai(files: list[str], device: torch.device, warm: bool) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files, device=str(device))
        yield from streamer.get_tensors()


def instanttensor(files: list[str], device: torch.device, warm: bool) -> Tensors:
    from instanttensor import Backend, safe_open

    backend = Backend.MMAP if warm else None
    with safe_open(files, framework="pt", device=device, copy=True, backend=backend) as opened:
        yield from opened.tensors()


_KEPT: list[object] = []


@dataclass(frozen=True)
class Peer:
    tensors: Callable[[list[str], torch.device, bool], Tensors]
    module: str
    when_warm: Mapping[str, str] = field(default_factory=dict)
    """The variables that keep it from reading past the page cache."""


PLAIN = "plain loop"
PEERS = {
    PLAIN: Peer(plain_loop, "safetensors"),
    "safetensors": Peer(safetensors, "safetensors.torch"),
    "fastsafetensors": Peer(fastsafetensors, "fastsafetensors", {"FASTSAFETENSORS_ODIRECT": "0"}),
    "Run:ai": Peer(runai, "runai_model_streamer", {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"}),
    "InstantTensor": Peer(instanttensor, "instanttensor"),
}
