"""What the verbs print. Text from a checkpoint is never markup, and never controls a terminal."""

import io
import itertools
import json
import operator
import os
import re
import shutil
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from rich.cells import cell_len, set_cell_size

from shardload.loader.core import trace
from shardload.loader.core.errors import pattern_of, printable, redacted
from shardload.loader.core.host import local_rank
from shardload.loader.core.report import Note, warning_lines

# Controls but tab and newline, line separators, and changes of direction. `printable` escapes more:
# also the wide and no-break spaces and the joiners, which belong to ordinary text in many scripts.
_ACTIVE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
_PROGRESS_SECONDS = 5.0


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def configure() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _show_warning
    # torch warns of each failed call to a lost store, with its C++ frames. We name the cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if is_first_rank():
        log(f"warning: {message}")


def log_warnings(notes: Iterable[Note]) -> None:
    """On standard error, so also with --json. A load gives its own, as Python warnings."""
    for line in warning_lines(notes):
        _show_warning(line)


def log(text: str) -> None:
    # In one write, since another thread may log too.
    print(f"{_as_text(redacted(text))}\n", end="", file=sys.stderr, flush=True)


def say(text: str) -> None:
    print(_as_text(text), flush=True)


def _as_text(text: str) -> str:
    return _ACTIVE.sub(lambda found: printable(found[0]), text.replace("\r\n", "\n"))


def say_json(value: dict[str, Any]) -> None:
    print(json.dumps(value), flush=True)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """No name is cut or folded, so each can be copied and searched for.

    A first cell that would push its row past the terminal's edge gets a line of its own.
    """
    lines = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - sum(len(_GAP) + width for width in widths[1:])
        widths[0] = min(widths[0], max(room, len(headings[0])))
    lines.insert(1, ["-" * width for width in widths])
    shown = []
    for first, *others in lines:
        if cell_len(first) > widths[0]:
            shown.append(first)
            first = ""
        shown.append(_GAP.join(map(set_cell_size, (first, *others), widths)).rstrip())
    say("\n".join(shown))


def say_splits(ranks: Sequence[dict[str, Any]]) -> None:
    """How the weights of the rank that holds the most are split."""
    fullest = max(ranks, key=lambda rank: rank["bytes_held"])
    sizes = (f"{size_text(size)} {kind}" for kind, size in fullest["bytes_by_split"].items())
    say(f"weights of rank {fullest['rank']}: {', '.join(sizes)}")


_ZEROS = str.maketrans("123456789", "0" * 9)


def say_notes(notes: Sequence[Note]) -> None:
    """One line for each kind of note: most repeat in every layer. Warnings are logged instead."""
    firsts: dict[tuple[str, str, str], Note] = {}
    counts: Counter[object] = Counter()
    for (what, reason), run in itertools.groupby(notes, operator.itemgetter(0, 2)):
        # There may be one for each of half a million experts. Most are equal once digits are 0.
        names = [*map(operator.itemgetter(1), run)]
        zeroed = "\0".join(names).translate(_ZEROS).split("\0")
        zeroed, position = zeroed if len(zeroed) == len(names) else names, 0
        for name, count in Counter(zeroed).items():
            kind, position = (
                (what, pattern_of(name), pattern_of(reason)),
                zeroed.index(name, position),
            )
            firsts.setdefault(kind, Note(what, names[position], reason))
            counts[kind] += count
    for kind, note in firsts.items():
        if note.kind != "warning":
            more = f" (and {counts[kind] - 1} more like it)" if counts[kind] > 1 else ""
            say(printable(f"{note.kind.replace('_', ' ')}: {note.name}: {note.reason}{more}"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


@contextmanager
def progress_lines(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """For a log that is no terminal, on each host: a line every few seconds, also in a stall."""
    if sys.stderr.isatty() or local_rank():
        yield None
        return
    start, over, counts = time.monotonic(), threading.Event(), [0, 0]
    before = trace.bytes_received

    def update(done: int, total: int) -> None:
        counts[:] = done, total

    def report() -> None:
        with suppress(OSError):  # A closed log must not fail the job.
            while not over.wait(_PROGRESS_SECONDS):
                (done, total), seconds = counts, time.monotonic() - start
                received = trace.bytes_received - before
                network = f", {size_text(received)} received" if received else ""
                if total:
                    share = f"{size_text(done)} of {size_text(total)} ({done / total:.0%})"
                    log(f"{label}: {share} after {seconds:.0f} s{network}")
                elif seconds > 2 * _PROGRESS_SECONDS:  # Imports alone may take as long as one.
                    log(f"{label}: {seconds:.0f} s so far{network}")

    with suppress(RuntimeError):  # At the limit on threads, the job matters more.
        threading.Thread(target=report, name="progress", daemon=True).start()
    try:
        yield update
    finally:
        over.set()


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function of (bytes done, bytes in all): a bar on a terminal, and lines elsewhere."""
    if not (is_first_rank() and sys.stderr.isatty()):
        with progress_lines(label) as write_lines:
            yield write_lines
        return
    from rich import progress
    from rich.console import Console

    columns = (
        label,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # Not sooner: a download draws its own bars first.

    try:
        yield update
    finally:
        bar.stop()
