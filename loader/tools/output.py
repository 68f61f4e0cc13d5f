"""An output folder that appears whole or not at all."""

import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from shardload._engine import exchange_paths
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.core.waiting import wait_until
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.paths import is_in_bucket, path_to_write
from shardload.loader.storage.remote_folder import open_bucket
from shardload.loader.tools.replacing import (
    inherit_access,
    is_model_folder,
    plan_replacement,
    replace_files,
    restore,
)
from shardload.loader.tools.writers import OutputPath

if TYPE_CHECKING:
    from shardload.loader.tools.bucket_output import Draft

_MAX_STEM = 48  # In UTF-8, a draft's name then fits the 255 bytes that file systems allow.
_LOCK_SECONDS = 5.0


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

        with bucket_folder(bucket, key, overwrite=overwrite, inputs=inputs, notes=notes) as remote:
            yield remote
        return
    target = Path(os.path.realpath(path_to_write(output, "the output")))
    try:
        _require_replaceable(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with _locked(target):
                _check_content(target, overwrite, inputs)
                draft, held = stack.enter_context(_draft_beside(target))
            usual_mode = _make_private(draft)
            _require_free_space(draft, needed_bytes)
            yield draft
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            with _locked(target):  # Writing can take minutes, so all is checked again.
                _require_replaceable(target)
                _check_content(target, overwrite, ())
                if not _is_at(draft, held):  # Over NFS, a folder's lock holds on one machine only.
                    raise _busy(target)
                notes += _publish(draft, target, usual_mode)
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


def _require_replaceable(target: Path) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise UsageError(f"{target} is a file; give the path of a new folder as the output")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise UsageError(f"{target} is in use and cannot be replaced; give a new folder inside it")


def _check_content(target: Path, overwrite: bool, inputs: Iterable[ByteSource]) -> None:
    if not (target.exists() and any(target.iterdir())):
        return
    if not overwrite:
        raise UsageError(f"{target} exists; give a new folder, or replace it with --overwrite")
    for path in (file.path for file in inputs if isinstance(file, LocalFile)):
        places = (path.parent.resolve(), path.resolve())  # It may be a link, as in the Hub cache.
        if any(place.is_relative_to(target) for place in places):
            raise UsageError(f"{target} holds the input {path.name}; give another output")
    if not is_model_folder(os.listdir(target)):
        cure = "give a new folder"
        for earlier in _hidden_folders(target, "replaced"):
            cure += f". An overwrite was cut short, and the earlier model's files are in {earlier}"
        raise UsageError(f"{target} holds no checkpoint, so it is not replaced; {cure}")


def _beside(target: Path, ending: str) -> Path:
    name = target.name
    if len(name) > _MAX_STEM:
        name = name[: _MAX_STEM - 8] + hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
    return target.with_name(f".{name}.{ending}")


def _hidden_folders(target: Path, kind: str) -> list[Path]:
    pattern = re.escape(_beside(target, kind).name) + "-[0-9a-f]{16}"
    return [path for path in target.parent.iterdir() if re.fullmatch(pattern, path.name)]


def _earlier(draft: Path) -> Path:
    """Where the old model's files go. It is not named as a draft, which would be cleared away."""
    return draft.with_name(".replaced-".join(draft.name.rsplit(".partial-", 1)))


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """One writer at a time changes `target`. It first undoes what a killed one had begun."""
    path = _beside(target, "lock")
    with ExitStack() as stack:

        def take() -> bool:
            is_new = not os.path.lexists(path)
            with ExitStack() as attempt:
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW  # NFS locks only what is writable.
                descriptor = attempt.enter_context(_opened(path, flags))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:  # Where there are no locks, the file itself is one.
                    if isinstance(error, BlockingIOError) or not is_new:
                        return False
                if not _is_at(path, descriptor):
                    return False
                stack.enter_context(attempt.pop_all())
                stack.callback(path.unlink, missing_ok=True)
                return True

        if not wait_until(take, _LOCK_SECONDS):
            raise _busy(target, f", or if there is none, delete {path}")
        for draft in _hidden_folders(target, "partial"):
            restore(draft, target, _earlier(draft))
        yield


def _busy(target: Path, more: str = "") -> CheckpointError:
    return CheckpointError(f"another process is writing to {target}; give another output{more}")


def _is_at(path: Path, descriptor: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


@contextmanager
def _draft_beside(target: Path) -> Iterator[tuple[Path, int]]:
    """A writer locks its draft. One that can be locked was left by a killed writer."""
    for other in _hidden_folders(target, "partial"):
        with suppress(OSError), _opened(other) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    draft = _beside(target, f"partial-{secrets.token_hex(8)}")
    draft.mkdir()
    try:
        with _opened(draft) as descriptor:
            with suppress(OSError):  # Where nobody can lock, nobody removes drafts either.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield draft, descriptor
    finally:
        if not _earlier(draft).exists():  # Else the next run needs it, to put the old model back.
            shutil.rmtree(draft, ignore_errors=True)


def _make_private(draft: Path) -> int:
    """Returns the mode that it had."""
    mode = stat.S_IMODE(draft.stat().st_mode)
    with suppress(OSError):  # Some file systems have one mode for all.
        draft.chmod(mode & ~0o77 | 0o700)
    return mode


def _require_free_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:  # Some network file systems report no sizes.
        raise OSError(errno.ENOSPC, f"it needs {needed:,} bytes, and {usage.free:,} are free")


def _publish(draft: Path, target: Path, usual_mode: int) -> list[Note]:
    """Afterwards, whatever was replaced is in `draft`."""
    if not target.exists():
        with suppress(OSError):
            draft.chmod(usual_mode)
        draft.rename(target)  # The kernel refuses if `target` has content by now.
        return []
    plan = plan_replacement(draft, target)
    inherit_access(plan, draft, target)
    if not any(target.iterdir()):
        draft.rename(target)
        return []
    is_swapped = not plan.kept and exchange_paths(draft, target)
    _make_private(draft)
    if not is_swapped:  # Other files are never moved, so no accident can lose one.
        replace_files(plan, draft, target, _earlier(draft))
        for folder in {target / path.parent for path in plan.added}:
            _sync(folder)
    return plan.notes


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
                raise


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
