"""Filling the disk cache ahead of a load."""

from collections.abc import Callable, Iterator

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError, UsageError
from shardload.loader.core.files import Folder
from shardload.loader.core.views import files_of
from shardload.loader.storage.fetch_budget import FetchBudget, host_bytes
from shardload.loader.storage.fetcher import Fetcher
from shardload.loader.storage.ranges import remote_needs
from shardload.loader.storage.remote_file import BLOCK_BYTES, Need, RemoteFile, is_remote
from shardload.loader.storage.sources import is_description, subfolders_of


def fill_cache(checkpoint: Checkpoint, progress: Callable[[int, int], None]) -> tuple[int, int]:
    """With its tensors, configs and tokenizer. Returns the bytes fetched now, and those it has."""
    tensors = list(checkpoint.tensors.values())
    archives = {file.whole_file for file in files_of(tensors) if not is_remote(file)}
    needs = remote_needs(*tensors) + [(f, 0, f.size) for f in archives if is_remote(f)]
    if not needs:
        raise UsageError(f"{checkpoint.source} is read from this machine, and needs no cache")
    for file, _, _ in needs:
        if isinstance(file, RemoteFile) and not file.pin().etag:
            raise CheckpointError(f"{file} cannot be cached, because its server gives no ETag")
    is_pipeline = "model_index.json" in checkpoint.folder.names()
    inner = subfolders_of(checkpoint.folder) if is_pipeline else []
    for folder in map(checkpoint.folder.subfolder, ["", *inner]):
        needs += _descriptions(folder)
    with Fetcher(needs, FetchBudget.of(host_bytes())) as fetcher:
        spans = fetcher.everything()
        fetcher.plan([span] for span in spans)
        total, done = sum(stop - start for _, start, stop in spans), 0
        for number, (file, start, stop) in enumerate(spans):
            if not fetcher.caches_all():
                break
            fetcher.reach(number, [(file, start, stop)], lambda: None)
            progress(done := done + stop - start, total)
        if not fetcher.has_cached_all():
            raise CheckpointError(f"the cache cannot take all of {checkpoint.source}")
    return fetcher.bytes_fetched, total


def _descriptions(folder: Folder) -> Iterator[Need]:
    """Every load fetches the first block of each, for its version."""
    folder.fetch(names := list(filter(is_description, folder.names())))
    for file in map(folder.file, names):
        if is_remote(file) and BLOCK_BYTES < file.size <= MAX_INDEX_BYTES:
            yield file, 0, file.size
