"""Loading from MinIO behind a slow link, beside Run:ai's streamer and beside downloading first."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import checkpoints, machine
from benchmarks.case import OURS, ROOT, Case, Contender, Files, Target
from benchmarks.cases.common import (
    Tensors,
    Weights,
    copying,
    load_weights,
    ours,
    streamed_by_runai,
    timed,
)
from benchmarks.run import Run, in_forks
from benchmarks.slow_link import slow_link

LATENCY_SECONDS, CONNECTION_RATE, RANGE_BYTES = 0.05, 85e6, 8 << 20


class Bucket(NamedTuple):
    name: str
    store: Callable[[], Any]
    sent: Callable[[], int]
    cache: Path
    """It lasts for all runs of a case."""


@contextlib.contextmanager
def slow_bucket(folders: list[Path]) -> Iterator[Bucket]:
    """Each folder lies under its name."""
    import obstore

    with mock.patch("sys.path", [*sys.path, str(ROOT / "tests/support")]):
        from minio_server import minio
        from mock_store import BUCKET, CLOUD_VARIABLES, KEY, SECRET, s3_environment

    def store(endpoint: str) -> Any:
        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        options = {"allow_http": True}
        return obstore.store.S3Store(BUCKET, endpoint=endpoint, client_options=options, **keys)

    def upload() -> None:
        for path in (path for folder in folders for path in folder.glob("[!.]*")):
            obstore.put(store(direct), f"{path.parent.name}/{path.name}", path)

    environment = {k: v for k, v in os.environ.items() if not k.startswith(CLOUD_VARIABLES)}
    environment["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    with (
        tempfile.TemporaryDirectory(dir=folders[0].parent) as scratch,
        minio(Path(scratch)) as direct,
        slow_link(direct, LATENCY_SECONDS, CONNECTION_RATE) as (endpoint, sent),
        mock.patch.dict(os.environ, environment | s3_environment(endpoint), clear=True),
    ):
        in_forks([upload])  # The threads of obstore must not start in the process that forks.
        yield Bucket(BUCKET, partial(store, endpoint), sent, Path(scratch, "cache"))


def url(run: Run) -> str:
    return f"s3://{run.service.name}/{run.folder.name}"


def from_the_bucket(run: Run) -> Weights:
    os.environ["SHARDLOAD_FETCH_MB"] = str(run.setting or "")
    return load_weights(run, source=url(run))


def first_start(run: Run) -> Weights:
    os.environ["SHARDLOAD_CACHE"] = str(run.scratch)
    return from_the_bucket(run)


def later_start(run: Run) -> Weights:
    """It asks the store for the versions, which takes a few round trips."""
    os.environ["SHARDLOAD_CACHE"] = str(run.service.cache)
    from_the_bucket(run)
    if run.case.state == "cold":
        machine.evict(list(run.service.cache.rglob("*.blocks")))
    with run.timed():
        return from_the_bucket(run)


def runai(run: Run, distributed: bool = False) -> Tensors:
    """As vLLM calls it. The shapes are known to it without fetching the config."""
    from runai_model_streamer import list_safetensors

    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = str(run.setting)
    os.environ["RUNAI_STREAMER_DIST"] = str(int(distributed))
    return streamed_by_runai(list_safetensors(url(run)), is_distributed=distributed)


def after_boto3(run: Run) -> Weights:
    """The first rank downloads all files at once, as `aws s3 cp --recursive` does."""
    import boto3.s3.transfer
    from botocore.config import Config

    def download(key: str) -> None:
        client.download_file(bucket, key, str(run.scratch / Path(key).name), Config=config)

    if run.rank == 0:
        client = boto3.client("s3", config=Config(max_pool_connections=2 * run.setting))
        config = boto3.s3.transfer.TransferConfig(
            max_concurrency=run.setting, multipart_chunksize=RANGE_BYTES
        )
        bucket = run.service.name
        listed = client.list_objects_v2(Bucket=bucket, Prefix=f"{run.folder.name}/")["Contents"]
        with ThreadPoolExecutor(len(listed)) as pool:
            list(pool.map(download, [entry["Key"] for entry in listed]))
    run.barrier()
    return load_weights(run, source=run.scratch)


def after_obstore(run: Run) -> Weights:
    """All ranks download a share of the ranges, with the client that shardload uses."""
    import obstore

    def download(part: tuple[str, int, int]) -> None:
        key, offset, stop = part
        descriptor = os.open(run.scratch / Path(key).name, os.O_WRONLY | os.O_CREAT)
        for chunk in obstore.get(store, key, options={"range": (offset, stop)}).stream(1 << 20):
            offset += os.pwrite(descriptor, chunk, offset)
        os.close(descriptor)

    store = run.service.store()
    ranges = [
        (entry["path"], start, min(start + RANGE_BYTES, entry["size"]))
        for entry in obstore.list(store, run.folder.name).collect()
        for start in range(0, entry["size"], RANGE_BYTES)
    ]
    with ThreadPoolExecutor(run.setting // run.size) as pool:
        list(pool.map(download, ranges[run.rank :: run.size]))
    run.barrier()
    return load_weights(run, source=run.scratch)


def client(name: str, load: Callable[[Run], Weights], module: str, *settings: int) -> Contender:
    def counted(run: Run) -> Weights:
        run.barrier()
        before, weights = run.service.sent(), load(run)
        run.figures["fetched_share"] = (run.service.sent() - before) / run.file_bytes
        return weights

    peer = name not in (OURS, _NO_CACHE)
    return Contender(name, counted, needs=[module], settings=settings or [None], peer=peer)


def case(name: str, size: int, *contenders: Contender, **fields: Any) -> Case:
    source = Files("dense", checkpoints.DENSE | {"num_hidden_layers": 6})
    fields = {"size": size, "ranks": size, "state": "as it is", "around": slow_bucket} | fields
    fields["installed"] = {"build/conda/minio-server/.installed": "make test-s3"}
    return Case(f"{name}, TP {size}", source, contenders, **fields)


_NO_CACHE, _LOCAL, _OTHER_BUFFER = "no cache", "a local folder", "shardload, another buffer"
_RUNAI = "runai_model_streamer_s3"
_OURS = client(OURS, timed(from_the_bucket), "obstore")
_OTHER = client(_OTHER_BUFFER, timed(from_the_bucket), "obstore", 128, 256, 1024)
_BEST_BUFFER = Target(_OTHER_BUFFER, at_most=1.05)
CASES = [
    case(
        "object_storage",
        1,
        _OURS,
        _OTHER,
        client("Run:ai", copying(runai), _RUNAI, 1, 2, 4, 8, 16),
        targets=[_BEST_BUFFER],
    ),
    case(
        "object_storage",
        4,
        _OURS,
        _OTHER,
        client("Run:ai", copying(runai), _RUNAI, 1, 4),
        client("Run:ai, distributed", copying(partial(runai, distributed=True)), _RUNAI, 1, 4, 8),
        client("boto3, then a load", timed(after_boto3), "boto3", 16, 32),
        client("obstore, then a load", timed(after_obstore), "obstore", 16, 32, 64),
        targets=[Target("obstore, then a load", at_most=1), _BEST_BUFFER],
    ),
    case("object_storage", 8, _OURS),
    case(
        "disk_cache, first start",
        2,
        client(OURS, timed(first_start), "obstore"),
        client(_NO_CACHE, timed(from_the_bucket), "obstore"),
        targets=[Target(_NO_CACHE, at_most=1.1)],
        spare=1.25,  # For the page cache.
    ),
    *(
        case(
            f"disk_cache, later start, {state}",
            2,
            Contender(OURS, later_start, needs=["obstore"]),
            ours(_LOCAL),
            targets=[Target(_LOCAL, at_most=1.2)],
            state=state,
        )
        for state in ("cold", "warm")
    ),
]
