"""Loading from MinIO behind a slow link, beside Run:ai's streamer and beside downloading first."""

import argparse
import gc
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import boto3
import obstore
import runai_model_streamer
import torch
import torch.distributed as dist
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

import shardload.parallel.models.decoder
import shardload.parallel.pretrained  # noqa: F401 - the forks inherit these imports
from benchmarks import checkpoints, machine
from benchmarks.forks import Fork, ForkFailed
from benchmarks.loading import contenders
from benchmarks.loading.slices import Layout, digest
from benchmarks.slow_link import slow_link

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from minio_server import minio
from mock_store import BUCKET, CLOUD_VARIABLES, KEY, SECRET, s3_environment

RANGE_BYTES = 8 << 20
TINY = {"hidden_size": 64, "vocab_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


class Run(NamedTuple):
    prefix: str
    layout: Layout
    rank: int
    size: int
    setting: int
    scratch: Path


def ours(run: Run) -> contenders.Weights:
    os.environ["SHARDLOAD_FETCH_MB"] = str(run.setting)
    return contenders.ours(f"s3://{BUCKET}/{run.prefix}", run.layout, run.rank, run.size)


def runai(run: Run, distributed: bool = False) -> contenders.Weights:
    """As vLLM calls it. The shapes are known to it without fetching the config."""
    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = str(run.setting)
    os.environ["RUNAI_STREAMER_DIST"] = str(int(distributed))
    parameters, slices = run.layout.allocate(run.rank, run.size)
    files = runai_model_streamer.list_safetensors(f"s3://{BUCKET}/{run.prefix}")
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(files, is_distributed=distributed)
        for name, tensor in streamer.get_tensors():
            slices[name].destination.copy_(slices[name].of(tensor))
    return parameters


def after_boto3(run: Run) -> contenders.Weights:
    """The first rank downloads all files at once, as `aws s3 cp --recursive` does."""
    if run.rank == 0:
        client = boto3.client("s3", config=Config(max_pool_connections=2 * run.setting))
        listed = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{run.prefix}/")["Contents"]
        config = TransferConfig(max_concurrency=run.setting, multipart_chunksize=RANGE_BYTES)

        def download(key: str) -> None:
            client.download_file(BUCKET, key, str(run.scratch / key), Config=config)

        with ThreadPoolExecutor(len(listed)) as pool:
            list(pool.map(download, [entry["Key"] for entry in listed]))
    return _load_the_download(run)


def after_obstore(run: Run) -> contenders.Weights:
    """All ranks download a share of the ranges, with the client that shardload uses."""
    store = _store(os.environ["AWS_ENDPOINT_URL"])
    ranges = [
        (entry["path"], start, min(start + RANGE_BYTES, entry["size"]))
        for entry in obstore.list(store, run.prefix).collect()
        for start in range(0, entry["size"], RANGE_BYTES)
    ]

    def download(part: tuple[str, int, int]) -> None:
        key, offset, stop = part
        descriptor = os.open(run.scratch / key, os.O_WRONLY | os.O_CREAT)
        for chunk in obstore.get(store, key, options={"range": (offset, stop)}).stream(1 << 20):
            offset += os.pwrite(descriptor, chunk, offset)
        os.close(descriptor)

    with ThreadPoolExecutor(run.setting // run.size) as pool:
        list(pool.map(download, ranges[run.rank :: run.size]))
    return _load_the_download(run)


def _load_the_download(run: Run) -> contenders.Weights:
    """From the page cache: nothing waits for the disk."""
    _barrier()
    return contenders.ours(run.scratch / run.prefix, run.layout, run.rank, run.size)


class Contender(NamedTuple):
    name: str
    load: Callable[[Run], contenders.Weights]
    setting: str
    choices: tuple[int, ...]


OURS = Contender("shardload", ours, "MB", (512, 128, 256, 1024))
AS_SHIPPED = OURS._replace(name="shardload, default", choices=(512,))
RUNAI = Contender("Run:ai", runai, "clients", (1, 2, 4, 8, 16))
CASES = {
    1: [OURS, RUNAI],
    4: [
        OURS,
        RUNAI._replace(choices=(1, 4)),
        Contender("Run:ai, distributed", lambda run: runai(run, True), "clients", (1, 4, 8)),
        Contender("boto3, then load", after_boto3, "requests", (16, 32)),
        Contender("obstore, then load", after_obstore, "requests", (16, 32, 64)),
    ],
    8: [AS_SHIPPED],
}


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    fetched: int
    extra_bytes: int
    digests: tuple[int, ...]


def _store(endpoint: str) -> obstore.store.S3Store:
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    options = {"allow_http": True}
    return obstore.store.S3Store(BUCKET, endpoint=endpoint, client_options=options, **keys)


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def _prepare(root: Path, endpoint: str, layers: int) -> dict[str, Layout]:
    layouts = {}
    for name, changes in {"tiny": TINY, "model": {"num_hidden_layers": layers}}.items():
        folder = checkpoints.write_checkpoint(root / name, checkpoints.DENSE | changes)
        layouts[name] = Layout(folder)
        for path in folder.iterdir():
            obstore.put(_store(endpoint), f"{name}/{path.name}", path)
    return layouts


def _be_rank(contender: Contender, run: Run, tiny: Layout, sent: Callable[[], int]) -> tuple:
    torch.set_num_threads(max(1, machine.CORES // run.size))
    if run.size > 1:
        os.environ |= {"LOCAL_WORLD_SIZE": str(run.size), "GLOO_SOCKET_IFNAME": "lo"}
        meeting = f"file://{run.scratch}/store"
        dist.init_process_group("gloo", meeting, rank=run.rank, world_size=run.size)
    contender.load(run._replace(prefix="tiny", layout=tiny))  # For the imports of a first call.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = machine.process_counter("status", "VmRSS")
    _barrier()
    before, start, cpu = sent(), time.perf_counter(), time.process_time()
    weights = contender.load(run)
    end, cpu = time.perf_counter(), time.process_time() - cpu
    peak = (machine.process_counter("status", "VmHWM") - resident) * 1024
    _barrier()
    extra = peak - sum(weight.nbytes for weight in weights)
    return start, end, cpu, sent() - before, extra, digest(weights)


def _measure(
    contender: Contender,
    setting: int,
    size: int,
    root: Path,
    layouts: dict[str, Layout],
    sent: Callable[[], int],
) -> Result:
    scratch = Path(tempfile.mkdtemp(dir=root))
    for name in layouts:
        (scratch / name).mkdir()
    runs = [Run("model", layouts["model"], rank, size, setting, scratch) for rank in range(size)]
    forks = [Fork(_be_rank, contender, run, layouts["tiny"], sent) for run in runs]
    try:
        starts, ends, cpu, fetched, extra, digests = zip(*(f.result() for f in forks), strict=True)
    except ForkFailed as error:
        for fork in forks:
            fork.kill()
        sys.exit(f"{contender.name} failed on {size} ranks: {error}")
    shutil.rmtree(scratch)
    return Result(max(ends) - min(starts), sum(cpu), max(fetched), max(extra), digests)


def _compare(size: int, nbytes: int, repeats: int, measure: Callable[..., Result]) -> None:
    """Each setting is tried once. Then the contenders take turns, each at its best."""
    print(f"\n{size} rank{'s' * (size > 1)}")
    best, results = {}, {}
    for contender in CASES[size]:
        tried = {choice: measure(contender, choice, size) for choice in contender.choices}
        best[contender] = min(tried, key=lambda choice: tried[choice].seconds)
        times = (f"{choice}: {tried[choice].seconds:.2f} s" for choice in sorted(tried))
        print(f"  {contender.name}, by {contender.setting}: {', '.join(times)}", flush=True)
        results[contender] = [tried[best[contender]]]
    for _ in range(repeats - 1 if len(best) > 1 else 0):
        for contender, choice in best.items():
            results[contender].append(measure(contender, choice, size))
    if len({result.digests for runs in results.values() for result in runs}) > 1:
        sys.exit("the contenders loaded different weights")
    for contender, runs in results.items():
        seconds, cpu, fetched, extra = (statistics.median(r[n] for r in runs) for n in range(4))
        print(
            f"  {contender.name:22}{best[contender]:5} {contender.setting:9}{seconds:6.2f} s"
            f"{fetched / nbytes:6.2f}x the model fetched{cpu / nbytes * 1e9:6.2f} CPU s/GB"
            f"{extra / 1e6:6.0f} MB beside the weights",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="6 make a model of 1 GB")
    parser.add_argument("--ranks", type=int, nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--latency", type=float, default=50, help="ms to the first byte")
    parser.add_argument("--cap", type=float, default=85, help="MB/s of one connection")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
        del os.environ[name]
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    with (
        tempfile.TemporaryDirectory() as folder,
        minio(root := Path(folder)) as direct,
        slow_link(direct, arguments.latency / 1e3, arguments.cap * 1e6) as (endpoint, sent),
    ):
        os.environ |= s3_environment(endpoint)
        # In a fork: the threads of torch and obstore must not start before the ranks are forked.
        layouts = Fork(_prepare, root, direct, arguments.layers).result()
        nbytes = sum(map(os.path.getsize, layouts["model"].files))
        print(
            f"{nbytes / 1e9:.2f} GB, {arguments.latency:.0f} ms to the first byte, "
            f"{arguments.cap:.0f} MB/s for each connection"
        )
        for size in arguments.ranks:
            _compare(
                size, nbytes, arguments.repeats, lambda *run: _measure(*run, root, layouts, sent)
            )


if __name__ == "__main__":
    main()
