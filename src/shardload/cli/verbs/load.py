"""shardload load"""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardload.cli import flags, output
from shardload.cli.loading import load_with_progress, open_on_all_ranks
from shardload.cli.ranks import start_ranks
from shardload.loader.core import trace
from shardload.loader.core.errors import UsageError
from shardload.loader.core.report import LoadReport, Note


def command(
    source: flags.Source,
    tp: flags.Tp = None,
    expert_parallel: flags.ExpertParallel = False,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    adapter: flags.Adapters = None,
    revision: flags.Revision = None,
    variant: flags.Variant = None,
    key: flags.Key = None,
    prefix: flags.Prefix = None,
    ignore: flags.Ignore = None,
    allow_values: flags.AllowValues = None,
    verify: flags.Verify = False,
    trace_file: Annotated[
        Path | None,
        typer.Option("--trace", dir_okay=False, help="Write a Perfetto timeline of every rank."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Load a model, and print the report of each rank."""
    if trace_file and output.is_first_rank() and not trace_file.expanduser().parent.is_dir():
        raise UsageError(f"{trace_file} cannot be written: its folder does not exist")
    options = flags.given(revision=revision, variant=variant, key=key, prefix=prefix, ignore=ignore)
    start_ranks(tp, source, not adapter, **options)
    with trace.recording(trace_file is not None) as events:
        with (before := LoadReport()).timing("start"):
            checkpoint = open_on_all_ranks(source, device, verify, not adapter, **options)
        model = load_with_progress(
            checkpoint, device, dtype, adapter, expert_parallel, allow_values
        )
    model.load_report.seconds = before.seconds | model.load_report.seconds
    from shardload.loader.ranks.agreement import Agreement
    from shardload.parallel.group import ParallelGroup

    with Agreement(ParallelGroup.from_env(device)) as agreement:
        reports = agreement.exchange(model.load_report.to_dict())
        timelines = agreement.exchange(events)
    if not output.is_first_rank():
        return
    if trace_file:
        try:
            trace_file.expanduser().write_text(json.dumps(trace.timeline(timelines)))
        except OSError as error:
            raise UsageError(f"{trace_file} cannot be written: {error.strerror}") from None
    if as_json:
        output.say_json({"source": source, "ranks": reports})
        return
    phases = list(reports[0]["seconds"])
    output.say_table(
        ["rank", "device", "read", "held", *(f"{phase} s" for phase in phases)],
        (
            [
                *(report["rank"], report["device"]),
                *(output.size_text(report[size]) for size in ("bytes_read", "bytes_held")),
                *(f"{report['seconds'][phase]:.3f}" for phase in phases),
            ]
            for report in reports
        ),
    )
    for job, name in dict.fromkeys(item for r in reports for item in r["backends"].items()):
        output.say(f"{job}: {name}")
    output.say_notes(list(dict.fromkeys(Note(**note) for r in reports for note in r["notes"])))
