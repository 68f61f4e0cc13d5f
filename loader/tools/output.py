"""An output folder that appears whole or not at all."""

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from shardload._engine import exchange_paths
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.paths import is_in_bucket, path_to_write
from shardload.loader.storage.remote_folder import open_bucket
from shardload.loader.tools.replacing import is_model_folder, plan_replacement, replace_files
from shardload.loader.tools.writers import OutputPath

if TYPE_CHECKING:
    from shardload.loader.tools.bucket_output import Draft

_MAX_STEM = 48  # In UTF-8, a draft's name then fits the 255 bytes that file systems allow.


@contextmanager
def atomic_folder(
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    inputs: Iterable[ByteSource] = (),
    needed_bytes: int = 0,
    notes: list[Note],
) -> Iterator[OutputPath]:
    """A hidden folder to fill, which takes the name `output` once all of it is on the disk.

    `overwrite` replaces an earlier checkpoint there, but never one that holds one of `inputs`.
    The folder's other files stay. Warnings about those are added to `notes`.
    For an address in a bucket, see bucket_output.py.
    """
    if is_in_bucket(output):
        bucket, key = open_bucket(str(output).strip())
        from shardload.loader.tools.bucket_output import bucket_folder

        with bucket_folder(bucket, key, overwrite=overwrite, inputs=inputs) as remote:
            yield remote
        return
    target = Path(os.path.realpath(path_to_write(output, "the output")))
    try:
        check_output(target, overwrite=overwrite, inputs=inputs)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_beside(target) as draft:
            _require_room(draft, needed_bytes)
            yield draft
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            check_output(target, overwrite=overwrite)  # Writing can take minutes.
            notes += _publish(draft, target, overwrite)
        _sync(target.parent)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "free some space or choose" if full else "choose"
        raise CheckpointError(
            f"{target} cannot be written: {error.strerror or error}; {cure} another output"
        ) from None


def read_back(target: OutputPath) -> Checkpoint:
    """Open a folder or a file of an output that is still being written."""
    if isinstance(target, Path):
        return open_checkpoint(target)
    draft = cast("Draft", target)
    if draft.inside in draft.files:
        return open_folder(draft.parent, draft.name, str(draft))
    return open_folder(draft, None, str(draft))


def files_under(folder: OutputPath) -> list[str]:
    if not isinstance(folder, Path):
        return sorted(cast("Draft", folder).files)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def check_output(target: Path, *, overwrite: bool, inputs: Iterable[ByteSource] = ()) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise UsageError(f"{target} is a file; give the path of a new folder as the output")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise UsageError(f"{target} is in use and cannot be replaced; give a new folder inside it")
    if not any(target.iterdir()):
        return
    if not overwrite:
        raise UsageError(f"{target} exists; give a new folder, or replace it with --overwrite")
    for path in (file.path for file in inputs if isinstance(file, LocalFile)):
        places = (path.parent.resolve(), path.resolve())  # It may be a link, as in the Hub cache.
        if any(place.is_relative_to(target) for place in places):
            raise UsageError(f"{target} holds the input {path.name}; give another output")
    if not is_model_folder(os.listdir(target)):
        raise UsageError(f"{target} holds no checkpoint, so it is not replaced; give a new folder")


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """A writer locks its draft. One that can be locked was left by a killed writer."""
    stem = f".{target.name[:_MAX_STEM]}.partial-"
    for other in target.parent.iterdir():
        if re.fullmatch(re.escape(stem) + "[0-9a-f]{16}", other.name):
            with suppress(OSError), _opened(other) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    draft = target.with_name(stem + secrets.token_hex(8))
    draft.mkdir()
    try:
        with _opened(draft) as descriptor:
            with suppress(OSError):  # Where nobody can lock, nobody removes drafts either.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_room(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:  # Some network file systems report no sizes.
        raise OSError(errno.ENOSPC, f"it needs {needed:,} bytes, and {usage.free:,} are free")


def _publish(draft: Path, target: Path, overwrite: bool) -> list[Note]:
    """Afterwards, whatever was replaced is in `draft`."""
    if not (overwrite and target.exists()):
        draft.rename(target)  # The kernel refuses if `target` has content by now.
        return []
    # Not named as a draft: after a kill between the renames, nothing may clear it away.
    earlier = draft.with_name(".replaced-".join(draft.name.rsplit(".partial-", 1)))
    plan = plan_replacement(draft, target)
    if plan.kept:  # Those files are never moved, so no accident can lose one.
        replace_files(plan, draft, target, earlier)
        for folder in {target / path.parent for path in plan.added}:
            _sync(folder)
        earlier.rename(draft / earlier.name)
    elif not exchange_paths(draft, target):
        target.rename(earlier)
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(draft)
    return plan.notes


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
                raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
