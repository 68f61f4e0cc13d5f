"""shardload plan"""

import re
from typing import Annotated, Any

import typer

from shardload.cli import flags, output
from shardload.loader.core.errors import UsageError, quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.formats import open_checkpoint
from shardload.loader.system.launch import world_size

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


def command(
    source: flags.Source,
    tp: flags.Tp = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Plan this rank alone.")] = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(help="Name the fewest ranks whose weights fit in this much, as in 80GB."),
    ] = None,
    expert_parallel: flags.ExpertParallel = False,
    dtype: flags.Dtype = "auto",
    adapter: flags.Adapters = None,
    revision: flags.Revision = None,
    variant: flags.Variant = None,
    key: flags.Key = None,
    prefix: flags.Prefix = None,
    ignore: flags.Ignore = None,
    as_json: flags.Json = False,
) -> None:
    """Check a load from headers alone, and show what each rank would read and hold."""
    budget = None if gpu_memory is None else _parse_size(gpu_memory)
    if not output.is_first_rank():
        return
    from shardload.loader.prepare import prepare
    from shardload.parallel.dry_run import plan_every_rank

    options = flags.given(revision=revision, variant=variant, key=key, prefix=prefix, ignore=ignore)
    checkpoint = prepare(open_checkpoint(source, headers_only=True, **options), adapter or ())
    result = plan_every_rank(checkpoint, tp or world_size(), rank, dtype, expert_parallel, budget)
    if as_json:
        output.say_json(result)
    else:
        _show(result, gpu_memory)
    refuse_if(result["problems"], f"{source} does not fit the model")


def _show(result: dict[str, Any], gpu_memory: str | None) -> None:
    sizes = ("bytes_read", "bytes_held")
    output.say_table(
        ["rank", "reads", f"holds as {result['dtype']}"],
        ([r["rank"], *(output.size_text(r[size]) for size in sizes)] for r in result["ranks"]),
    )
    output.say(f"workable TP sizes: 1 to {result['tp_sizes'][-1]}")
    if gpu_memory is not None:
        fitting = result["smallest_fitting_tp"] or "none"
        output.say(f"smallest TP size whose weights fit in {gpu_memory}: {fitting}")
    output.say(f"missing tensors: {len(result['missing'])}; extra: {len(result['unexpected'])}")
    output.say_notes([Note(**note) for note in result["notes"]])
    for question in result["undecided"]:
        output.say(f"undecided until the load: {question}")


def _parse_size(text: str) -> int:
    """Bytes. A bare number is gigabytes, as GPUs are sold."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|(b))?", text.strip().lower())
    if not found:
        raise UsageError(f"--gpu-memory is {quote(text)}; give a size such as 80GB or 24GiB")
    power = 0 if found[4] else _UNITS[found[2] or "g"]
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
