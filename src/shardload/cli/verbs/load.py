"""shardload load"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from shardload.cli import flags, output
from shardload.cli.loading import load_with_progress, open_on_all_ranks
from shardload.cli.ranks import start_ranks
from shardload.loader.core import trace
from shardload.loader.core.errors import UsageError, redacted
from shardload.loader.core.interpreter import kept_for_good
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.storage.paths import path_to_write


def command(
    source: flags.Source,
    *,
    loading: flags.Loading,
    opening: flags.Opening,
    trace_file: Annotated[
        Path | None,
        typer.Option(
            "--trace",
            metavar="FILE",
            dir_okay=False,
            help="Write a Perfetto timeline of every rank.",
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Load a model, and print the report of each rank."""
    trace_file = trace_file and path_to_write(trace_file, "--trace")
    if trace_file and output.is_first_rank() and not os.path.isdir(trace_file.parent):
        raise UsageError(f"{trace_file} cannot be written: its folder does not exist")
    start_ranks(loading.tp, source, not loading.adapter, **opening.options)
    with trace.recording(trace_file is not None) as events:
        with (before := LoadReport()).timing("start"):
            checkpoint = open_on_all_ranks(source, opening, loading)
        with kept_for_good():  # Building the model may import transformers.
            model = load_with_progress(checkpoint, loading, loading.adapter or ())
    model.load_report.seconds = before.seconds | model.load_report.seconds
    from shardload.loader.ranks.agreement import Agreement
    from shardload.parallel.group import ParallelGroup

    with Agreement(ParallelGroup.from_env(loading.device)) as agreement:
        reports = agreement.exchange(model.load_report.to_dict())
        timelines = agreement.exchange(events)
    if not output.is_first_rank():
        return
    if trace_file:
        try:
            trace_file.write_text(json.dumps(trace.timeline(timelines)))
        except OSError as error:
            raise UsageError(f"{trace_file} cannot be written: {error.strerror}") from None
    if as_json:
        output.say_json({"source": redacted(source), "ranks": reports})
        return
    _show(reports)


def _show(reports: Sequence[dict[str, Any]]) -> None:
    times = [report["seconds"] for report in reports]
    # The start is mostly the import of torch, which would hide the speed of a small load.
    totals = [sum(seconds.values()) - seconds["start"] for seconds in times]
    output.say_table(
        ["rank", "device", "read", "held", "seconds", "rate"],
        (
            [
                *(report["rank"], report["device"]),
                *(output.size_text(report[size]) for size in ("bytes_read", "bytes_held")),
                *(f"{total:.3f}", _rate(report["bytes_read"], total)),
            ]
            for report, total in zip(reports, totals, strict=True)
        ),
    )
    output.say("")
    columns = {"seconds": max} if len(reports) == 1 else {"fastest rank": min, "slowest rank": max}
    output.say_table(
        ["phase", *columns],
        (
            [phase, *(f"{pick(t.get(phase, 0) for t in times):.3f}" for pick in columns.values())]
            for phase in dict.fromkeys(phase for seconds in times for phase in seconds)
        ),
    )
    output.say("")
    if len(reports) > 1:
        output.say_splits(reports)
    for job, name in dict.fromkeys(item for r in reports for item in r["backends"].items()):
        output.say(f"{job}: {name}")
    output.say_notes(list(dict.fromkeys(Note(**note) for r in reports for note in r["notes"])))
    read, start = sum(r["bytes_read"] for r in reports), max(t["start"] for t in times)
    output.say(
        f"Loaded {output.size_text(read)} on {output.counted(len(reports), 'rank')} in "
        f"{max(totals):.2f} s ({_rate(read, max(totals))}), after {start:.2f} s to start"
    )


def _rate(count: int, seconds: float) -> str:
    return f"{output.size_text(count / seconds)}/s"
