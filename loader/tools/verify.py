"""Whether a checkpoint is whole: its digests, its values and its scales."""

import dataclasses
import functools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import BY_CODE, FLOAT32, PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, printable, quote, quote_some, refuse_if
from shardload.loader.core.files import ByteSource
from shardload.loader.core.formulas import EXPONENTS
from shardload.loader.core.host import usable_cores
from shardload.loader.core.names import is_mask_or_bound, is_table
from shardload.loader.core.values import Computed, LazyTensor, Stored
from shardload.loader.core.waiting import polling
from shardload.loader.formats.components import INDEX, Pipeline, per_component
from shardload.loader.formats.families import bare_pipelines
from shardload.loader.quant.methods import is_activation_scale, read_method, stated_in
from shardload.loader.quant.recipe import Dequantize
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.ranges import ReadRanges, read_ranges
from shardload.loader.storage.sources import is_description
from shardload.loader.tools import scan
from shardload.loader.tools.digests import SUMS_NAME, Digest, Tree, hub_digest, path_key, read_sums
from shardload.loader.tools.scan import (
    CHECKSUM_ORIGIN,
    Member,
    Named,
    ValueScanner,
    checked_members,
    compare_checksums,
)

_MAX_THREADS = 16
_TASK_BYTES = 32 << 20
# A task fetches ahead of itself, so few and long ones make the largest requests.
_REMOTE_THREADS, _REMOTE_TASK_BYTES = 4, 1 << 30
_POLL_SECONDS = 0.1
_SUSPECT_ZEROS = 4096  # A failed copy leaves whole blocks of the file system unwritten.


@dataclass
class FileVerdict:
    path: str
    bytes: int
    digests: list[str]
    """Where the digests come from that it is compared with."""
    matches: bool | None = None
    """None if it was not hashed."""


@dataclass
class Verdict:
    source: str
    files: list[FileVerdict] = field(default_factory=list)
    tensors_scanned: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What is suspect, but may be meant."""
    unchecked: list[str] = field(default_factory=list)

    def require_whole(self) -> None:
        refuse_if(self.problems, f"{self.source} is damaged")


def verify(
    checkpoint: Checkpoint,
    progress: Callable[[int, int], None] | None = None,
    share: tuple[int, int] = (0, 1),
    *,
    judge_zeros: bool = True,
) -> Verdict:
    """Check one `share` of the work, given as (which, of how many), on this process's cores.

    `progress` gets the bytes read and the bytes to read, many times a second. It may raise.
    """
    check = _Check(checkpoint)
    check.run(*share, progress or (lambda done, total: None))
    if judge_zeros:
        check.judge_zeros(checkpoint)
    return check.verdict


def require_whole(
    checkpoint: Checkpoint, poll: Callable[[], None], share: tuple[int, int] = (0, 1)
) -> None:
    """`verify` before a load: refuse a damaged checkpoint, and warn of what stays unknown."""
    # The load checks zeros itself, and knows which tensors it uses and which are exempt.
    verdict = verify(checkpoint, lambda done, total: poll(), share, judge_zeros=False)
    verdict.require_whole()
    for text in (*verdict.warnings, *(f"not checked: {text}" for text in verdict.unchecked)):
        warnings.warn(printable(text), stacklevel=2)


_Counts = Generator[int, None, None]
_Task = Callable[[ReadRanges], _Counts]
"""Yields the bytes that it has read since it last did, and can be stopped there."""


class _Check:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.verdict = Verdict(checkpoint.source)
        self._is_local = checkpoint.folder.path is not None
        self._hashes: list[tuple[int, _Task]] = []
        self._scans: list[tuple[int, _Task]] = []
        self._not_finite: list[tuple[str, int]] = []
        self._chunks: dict[ByteSource, list[Named]] = {}
        self._zeros: dict[ByteSource, list[int]] = {}  # Only for files that have no digest.
        self._find_values(checkpoint)
        self._plan_hashes(checkpoint)
        self._plan_scans()

    def run(self, part: int, parts: int, progress: Callable[[int, int], None]) -> None:
        # A file is hashed from end to end by one thread, so those tasks begin first.
        tasks = [*self._hashes[part::parts], *self._scans[part::parts]]
        total, done = sum(size for size, _ in tasks), [0] * len(tasks)
        stop = threading.Event()

        def unless_stopped() -> None:
            if stop.is_set():
                raise InterruptedError

        cores = min(max(usable_cores() // parts, 2), _MAX_THREADS)
        threads = cores if self._is_local else max(1, min(len(tasks), _REMOTE_THREADS))
        read = functools.partial(read_ranges, poll=unless_stopped, streams=threads)

        def work(index: int) -> None:
            # A read from a server may wait for long.
            with polling(unless_stopped), closing(tasks[index][1](read)) as counts:
                for count in counts:
                    done[index] += count
                    unless_stopped()

        pool = ThreadPoolExecutor(threads)
        try:
            pending = {pool.submit(work, index) for index in range(len(tasks))}
            while pending:
                finished, pending = wait(pending, _POLL_SECONDS)
                for future in finished:
                    future.result()
                progress(sum(done), total)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
        counts: Counter[str] = Counter()
        for name, count in self._not_finite:
            counts[name] += count
        self.verdict.problems.sort()
        self.verdict.problems += [
            f"{quote(name)} is NaN or infinite in {count:,} of its values"
            for name, count in sorted(counts.items())
        ]

    def _plan_hashes(self, checkpoint: Checkpoint) -> None:
        verdict, tree = self.verdict, Tree(checkpoint.folder)
        if tree.is_local and not all(isinstance(file, LocalFile) for file in checkpoint.files):
            raise CheckpointError(f"{checkpoint.source} was opened with headers_only")
        checkpoint.folder.fetch([SUMS_NAME])
        root, files = tree.root, {tree.path_of(file): file for file in checkpoint.files}
        folders = list(dict.fromkeys([root, *(path.parent for path in files)]))
        if isinstance(checkpoint, Pipeline):
            folders += [root / name for name in checkpoint.weightless]
        sums = [*(read_sums(tree, folder) for folder in folders), _sums_of_its_pipeline(tree)]
        others = [path for f in folders for path in tree.paths_in(f) if is_description(path.name)]
        unknown = []
        for path in dict.fromkeys([*files, *others]):
            stated = [
                hub_digest(tree, path),
                *(listed.pop(path_key(path), None) for listed in sums),
            ]
            if digests := list(dict.fromkeys(filter(None, stated))):
                file = files.get(path) or tree.file(path)
                entry = FileVerdict(str(file), file.size, [digest.origin for digest in digests])
                self._add_hash(file, file.size, functools.partial(self._hash, file, digests, entry))
                verdict.files.append(entry)
            elif path in files and (members := checked_members(files[path])):
                self._plan_checksums(files[path], members)
            elif path in files:
                unknown.append(os.path.relpath(path, root))
                verdict.files.append(FileVerdict(str(files[path]), files[path].size, []))
                self._zeros[files[path]] = []
        if unknown:
            verdict.unchecked.append(
                f"no digest is known for {quote_some(unknown)}, so a changed value that is still "
                f"a number cannot be seen; put a {SUMS_NAME} file beside the weights"
            )
        unused = [os.path.relpath(p, root) for listed in sums for p in listed]
        if unused := [name for name in unused if name != SUMS_NAME]:
            verdict.unchecked.append(
                f"{SUMS_NAME} also lists files that are absent or not part of the checkpoint: "
                + quote_some(unused)
            )

    def _plan_checksums(self, file: ByteSource, members: Sequence[Member]) -> None:
        entry = FileVerdict(str(file), file.size, [CHECKSUM_ORIGIN])
        self.verdict.files.append(entry)

        def compare(read: ReadRanges) -> _Counts:
            problems: list[str] = []
            yield from compare_checksums(file, members, problems, read)
            entry.matches = not problems
            self.verdict.problems += problems

        self._add_hash(file, sum(member.size for member in members), compare)

    def _add_hash(self, file: ByteSource, size: int, task: _Task) -> None:
        """The values of a remote file are scanned on the way, or it would be fetched twice."""
        chunks = [] if self._is_local else self._chunks.pop(file, [])

        def with_scan(read: ReadRanges) -> _Counts:
            scanner = ValueScanner(file, chunks, read, self._look)
            yield from task(scanner.read)
            if unseen := scanner.unseen():
                yield from (0 for _ in self._scan(unseen, read))

        self._hashes.append((size, with_scan if chunks else task))

    def judge_zeros(self, checkpoint: Checkpoint) -> None:
        """By the rules of a load."""
        for file, offsets in self._zeros.items():
            tail = max(file.size - _SUSPECT_ZEROS, 0)
            has_tail = file.read(tail, _SUSPECT_ZEROS) == bytes(_SUSPECT_ZEROS)
            if not (offsets or has_tail):
                continue
            from shardload.loader.transfer.value_checks import damaged_runs  # It needs torch.

            parts = ((name, p) for name, value in checkpoint.items() for p in value.stored_parts())
            layout = [(n, p) for n, p in parts if p.file is file and p.span and p.element.bits > 7]
            for run, names in damaged_runs(file, offsets + [tail] * has_tail, layout.copy):
                has_tail &= run.stop < file.size
                # Released models have junk in the rows of no token. It keeps to no page.
                is_stray = run.stop < file.size and run.stop % _SUSPECT_ZEROS >= 8
                may_be_junk = is_stray and all(map(is_table, names))
                (self.verdict.warnings if may_be_junk else self.verdict.problems).append(
                    f"{file} has {len(run):,} zero bytes, as after a failed copy, from offset "
                    f"{run.start:,} on, in {quote_some(names, 3)}; download or copy it again"
                )
            if has_tail:
                self.verdict.warnings.append(
                    f"{file} ends in at least {_SUSPECT_ZEROS:,} zero bytes, as after a failed "
                    "copy; compare it with its source"
                )

    def _hash(
        self, file: ByteSource, digests: Sequence[Digest], entry: FileVerdict, read: ReadRanges
    ) -> _Counts:
        hashes = {len(digest.value): digest.new_hash(file.size) for digest in digests}
        with closing(read(file, scan.ranges(0, file.size))) as chunks:
            for data in chunks:
                for running in hashes.values():
                    running.update(data)
                yield len(data)
        differing = [d for d in digests if hashes[len(d.value)].hexdigest() != d.value]
        entry.matches = not differing
        self.verdict.problems += [
            f"{file} does not have the digest that {digest.origin} gives it; {digest.cure}"
            for digest in differing
        ]

    def _find_values(self, checkpoint: Checkpoint) -> None:
        views: dict[tuple[object, ...], Named] = {}
        scanned, unscanned = set(), {}
        for name, value in checkpoint.items():
            for part in scan.stored_values(value):
                if scan.can_scan(part):
                    scanned.add(name)
                    views.setdefault(part.identity, (name, part))  # Tied ones once.
                else:
                    unscanned[name] = part.element.name
        self.verdict.tensors_scanned = len(scanned)
        if unscanned:
            self.verdict.unchecked.append(
                f"the values of {len(unscanned):,} tensors of "
                f"{', '.join(sorted(set(unscanned.values())))}, in which NaN is not looked for"
            )
        for name, view in sorted(views.values(), key=lambda named: named[1].offset):
            self._chunks.setdefault(view.file, []).extend((name, c) for c in scan.chunks(view))

    def _plan_scans(self) -> None:
        task_bytes = _TASK_BYTES if self._is_local else _REMOTE_TASK_BYTES
        for file in sorted(self._chunks, key=str):
            for size, batch in _batches(self._chunks[file], task_bytes):
                self._scans.append((size, functools.partial(self._scan, batch)))

    def _scan(self, chunks: Sequence[Named], read: ReadRanges) -> _Counts:
        ranges = [(chunk.offset, chunk.span) for _, chunk in chunks]
        with closing(read(chunks[0][1].file, ranges)) as arrivals:
            for (name, chunk), data in zip(chunks, arrivals, strict=True):
                self._look(name, chunk, data)
                yield chunk.span

    def _look(self, name: str, chunk: Stored, data: bytes) -> None:
        if count := scan.count_not_finite(chunk, data, only_nan=is_mask_or_bound(name)):
            self._not_finite.append((name, count))
        if chunk.file in self._zeros:
            self._zeros[chunk.file].extend(scan.zero_runs(chunk, data))


def _sums_of_its_pipeline(tree: Tree) -> dict[str, Digest]:
    """If its root is a component, what the list in the pipeline's root says of its files."""
    folder = tree.root
    has_usual_name = any(folder.name in pipeline.index for pipeline in bare_pipelines())
    if not tree.is_local or not (has_usual_name or tree.has(folder.parent / INDEX)):
        return {}
    inside = path_key(folder) + os.sep
    return {
        key: value
        for key, value in read_sums(tree, folder.parent).items()
        if key.startswith(inside)
    }


def _batches(chunks: Sequence[Named], task_bytes: int) -> Iterator[tuple[int, list[Named]]]:
    """Runs of chunks that are each worth a task, with their sizes."""
    size, batch = 0, []
    for name, chunk in chunks:
        size += chunk.span
        batch.append((name, chunk))
        if size >= task_bytes:
            yield size, batch
            size, batch = 0, []
    if batch:
        yield size, batch


def verify_with_schemes(
    checkpoint: Checkpoint, progress: Callable[[int, int], None] | None = None
) -> Verdict:
    """Not for a load: it checks the schemes itself, or an engine reads them by its own rules."""
    problems: list[str] = []
    unchecked: list[str] = []
    relabelled = per_component(checkpoint, lambda model: _examined(model, problems, unchecked))
    verdict = verify(relabelled, progress)
    verdict.problems += problems
    verdict.unchecked += unchecked
    return verdict


def _examined(checkpoint: Checkpoint, problems: list[str], unchecked: list[str]) -> Checkpoint:
    """Adds to the lists. In the result, scales that are stored as bytes have their true type.

    A layout that we cannot read is not damage: another program may well read it.
    """
    config, tensors = checkpoint.config or {}, checkpoint.tensors
    if (stated := stated_in(config)) is None:
        return checkpoint
    try:
        method = read_method(stated, checkpoint.source)
    except CheckpointError as error:
        unchecked.append(f"whether the scales fit the weights: {error}")
        return checkpoint
    weights, failed, exponents = method.weights(tensors), {}, set()
    for weight in weights:
        try:
            value, _ = method.decode(weight, FLOAT32, config)
        except CheckpointError as error:
            failed[weight.name] = " ".join(str(error).split())
        else:
            exponents |= set(map(id, _exponents_of(value)))
    known = {weight.name_of(part) for weight in weights for part in weight.parts}
    with_strange_parts = {
        _module_of(name)
        for name in tensors.keys() - known
        if not (name.endswith("bias") or is_activation_scale(name))
    }
    unread: list[str] = []
    for name, text in failed.items():
        is_floats = name in tensors and tensors[name].element in PLAIN_FLOATS
        (unread if is_floats or _module_of(name) in with_strange_parts else problems).append(text)
    if unread:
        unchecked.append(f"the scales of {len(unread):,} weights in an unknown layout: {unread[0]}")
    relabelled = {
        name: Stored(value.file, value.offset, value.shape, value.strides, BY_CODE["F8_E8M0"])
        for name, value in tensors.items()
        if id(value) in exponents and isinstance(value, Stored)
    }
    return dataclasses.replace(checkpoint, tensors={**tensors, **relabelled})


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _exponents_of(value: LazyTensor) -> Iterator[LazyTensor]:
    if isinstance(value, Computed) and isinstance(recipe := value.recipe, Dequantize):
        scale = recipe.decoder.scale
        if scale and scale.coding is EXPONENTS:
            yield recipe.sources[scale.source]
