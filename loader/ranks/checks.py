"""What the ranks check together: the same model, a GPU for each, and enough host memory."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardload._engine import ReadPath
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.files import ByteSource, floats_in
from shardload.loader.core.host import MACHINE, machine_id, memory_pools
from shardload.loader.core.report import Note
from shardload.loader.core.values import Joined, LazyTensor, Stored
from shardload.loader.core.views import Stack, files_of
from shardload.loader.ranks.agreement import (
    Agreement,
    Ranks,
    SharedFailure,
    differences,
    plain,
    refuse_differences,
    versions,
)
from shardload.loader.storage.job import gather
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.remote_file import RemoteFile
from shardload.loader.storage.sources import is_description

SAMPLES_PER_FILE = 64
SAMPLE_BYTES = 4096


class HostTopology(NamedTuple):
    local_world_size: int
    """The ranks on this machine, this one included."""
    fetch_together: bool = False
    """Whether there are several ranks, and any of them has a remote file."""


def require_same_model(
    terms: Mapping[str, object], checkpoint: Checkpoint, agreement: Agreement
) -> tuple[HostTopology, list[Note]]:
    """All but the tensors. The same exchange tells which ranks share a machine."""
    (ours, libraries), machine = versions(), machine_id()
    remote = any(isinstance(file, RemoteFile) for file in checkpoint.files)
    answers = agreement.exchange([plain({"shardload": ours, **terms}), libraries, remote, machine])
    by_rank, installed, remotes, machines = zip(*answers, strict=True)
    refuse_differences(by_rank)
    shared = [{k: v for k, v in own.items() if all(k in f for f in installed)} for own in installed]
    warnings = [
        Note("warning", "ranks", f"{line}, and versions may differ in what they compute")
        for line in differences(shared)
    ]
    return HostTopology(machines.count(machine), any(remotes)), warnings


def require_same_checkpoint(
    checkpoint: Checkpoint, agreement: Agreement, also: Any
) -> Sequence[Any]:
    """Returns each rank's `also`, which travels in the same exchange."""
    own = fingerprint(checkpoint, by_inode=True) if agreement.connected else None
    seen, gathered = zip(*agreement.exchange([own, also]), strict=True)
    if len(set(seen)) > 1:  # They may be copies.
        seen = tuple(agreement.exchange(fingerprint(checkpoint)))
    if others := [rank for rank, digest in enumerate(seen) if digest != seen[0]]:
        raise SharedFailure(
            f"ranks {others} see a different checkpoint at {checkpoint.source} than rank 0; "
            "give every rank the same files, adapters and scales, and in a store the same ETags"
        )
    return gathered


def fingerprint(checkpoint: Checkpoint, by_inode: bool = False) -> str:
    """Covers the config, names, shapes, dtypes, scales, and the ETag or samples of each file.

    `by_inode` reads no local file, and so tells the copies of one apart.
    """
    # Keys such as `_name_or_path` say where a copy came from, not what it is.
    config = {k: v for k, v in (checkpoint.config or {}).items() if not k.startswith("_")}
    forms: dict[Hashable, str] = {}
    tensors = []
    for name, t in checkpoint.tensors.items():
        if (form := forms.get(kind := t.kind)) is None:
            form = forms[kind] = f"{t.shape}{t.element.code}{_scales(t)}"
        tensors.append(name + form)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    digest.update("\0".join(sorted(tensors)).encode(errors="backslashreplace"))
    for file in _files_in_use(checkpoint):
        if isinstance(file, RemoteFile) and file.pin().etag:
            digest.update(repr(file.pin()).encode())
            continue
        if isinstance(file, LocalFile) and by_inode:
            digest.update(repr((machine_id(), file.identity)).encode())
            continue
        spacing = max(file.size // SAMPLES_PER_FILE // SAMPLE_BYTES, 1) * SAMPLE_BYTES
        offsets = range(0, file.size, spacing)
        samples = [(offset, 0, 1, min(SAMPLE_BYTES, file.size - offset)) for offset in offsets]
        # Directly: a lone page in the cache would keep the load from reading a huge one there.
        digest.update(gather(file, samples, ReadPath.DIRECT))
    return digest.hexdigest()


def _files_in_use(checkpoint: Checkpoint) -> list[ByteSource]:
    """A shard whose tensors are all ignored may be in the cache of one machine only."""
    used = files_of(checkpoint.tensors.values())
    direct = used.issubset(checkpoint.files)  # Else tensors lie within archives.
    return [f for f in checkpoint.files if f in used or not direct or is_description(str(f))]


def _scales(value: LazyTensor) -> list[float]:
    """An adapter's scale and alpha need not come from any file."""
    if isinstance(value, Stack):  # Its members differ only in where they lie.
        return _scales(value.members[0]) * len(value.members)
    if isinstance(value, Joined):
        return [scale for part in value.parts for scale in _scales(part)]
    return [] if isinstance(value, Stored) else list(floats_in(value.key()))


def require_own_gpus(ranks: Ranks, device: torch.device) -> None:
    """Refuse ranks that share a GPU, on which NCCL fails or hangs. All ranks make this call."""
    with Agreement(ranks) as agreement:
        gpus = agreement.exchange(str(torch.cuda.get_device_properties(device).uuid))
        if sharing := [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]:
            raise SharedFailure(
                f"ranks {sharing} share a GPU, but NCCL needs one for each; "
                "name the device cuda, with no number, or use fewer ranks"
            )


CHECK_VARIABLE = "SHARDLOAD_MEMORY_CHECK"

Cure = Callable[[int, int], str]
"""Gets the bytes that are needed and those that are available."""


class Shortage(NamedTuple):
    text: str
    needed: int
    available: int


def require_host_memory(needed: int, agreement: Agreement, job: str, cure: Cure) -> None:
    if shortage := host_shortage(needed, agreement, job):
        raise SharedFailure(
            f"{shortage.text}; {cure(shortage.needed, shortage.available)}. "
            f"If the system understates its memory, set {CHECK_VARIABLE}=0"
        )


def host_shortage(needed: int, agreement: Agreement, job: str) -> Shortage | None:
    """All ranks make this call. The needs of those in one machine, or one container, add up."""
    checked = os.environ.get(CHECK_VARIABLE, "").strip() != "0"
    ranks = agreement.exchange([needed, memory_pools() if checked and needed else {}])
    totals: Counter[str] = Counter()
    for count, pools in ranks:
        totals.update(dict.fromkeys(pools, count))
    for rank, (_, pools) in enumerate(ranks):
        if short := [pool for pool, available in pools.items() if totals[pool] > available]:
            pool = min(short, key=pools.get)
            where = f" on the machine of rank {rank}" if len(ranks) > 1 else ""
            limit = "" if pool.startswith(MACHINE) else " within the limit of the container or job"
            text = (
                f"{job} needs {totals[pool] / 1e6:,.0f} MB of host memory{where}, and "
                f"{pools[pool] / 1e6:,.0f} MB are available{limit}"
            )
            return Shortage(text, totals[pool], pools[pool])
    return None
