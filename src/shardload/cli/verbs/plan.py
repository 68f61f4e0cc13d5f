"""shardload plan"""

from typing import Annotated, Any

import typer

from shardload.cli import flags, output
from shardload.loader.core.errors import refuse_if
from shardload.loader.core.host import world_size
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.formats.opening import open_checkpoint

_GIGABYTE = 10**9


@gc_paused()
def command(
    source: flags.Source,
    tp: flags.Tp = None,
    rank: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Plan this rank alone.")
    ] = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Name the fewest ranks whose weights fit in this much, as in 80GB."
        ),
    ] = None,
    expert_parallel: flags.ExpertParallel = False,
    dtype: flags.Dtype = "auto",
    adapter: flags.Adapters = None,
    *,
    opening: flags.Opening,
    as_json: flags.Json = False,
) -> None:
    """Tell from headers alone whether a model will load.

    It also shows what each rank would read and hold.
    """
    # A bare number is gigabytes, as GPUs are sold.
    budget = None if gpu_memory is None else flags.parse_size(gpu_memory, "--gpu-memory", _GIGABYTE)
    if not output.is_first_rank():
        return
    from shardload.loader.pipeline import LoadRequest
    from shardload.parallel.dry_run import plan_every_rank

    base = open_checkpoint(source, headers_only=True, **opening.options)
    request = LoadRequest(base, adapter or ())
    result = plan_every_rank(request, tp or world_size(), rank, dtype, expert_parallel, budget)
    output.log_warnings(result["notes"])
    if as_json:
        output.say_json(result | {"notes": [note._asdict() for note in result["notes"]]})
    else:
        _show(result, gpu_memory)
        output.say(f"verdict: {_verdict(result, budget)}")
    refuse_if(result["problems"], f"{source} does not fit the model")


def _show(result: dict[str, Any], gpu_memory: str | None) -> None:
    sizes = {"bytes_read": "reads", "bytes_held": f"holds as {result['dtype']}"}
    if all("bytes_packed" in rank for rank in result["ranks"]):
        sizes["bytes_packed"] = "holds packed"
    output.say_table(
        ["rank", *sizes.values()],
        ([r["rank"], *(output.size_text(r[size]) for size in sizes)] for r in result["ranks"]),
    )
    if result["tp"] > 1:
        output.say_splits(result["ranks"])
    output.say(f"workable TP sizes: 1 to {result['tp_sizes'][-1]}")
    if gpu_memory is not None:
        fitting = result["smallest_fitting_tp"] or "none"
        output.say(f"smallest TP size whose weights fit in {gpu_memory}: {fitting}")
    output.say(f"missing tensors: {len(result['missing'])}; extra: {len(result['unexpected'])}")
    output.say_notes(result["notes"])
    for question in result["undecided"]:
        output.say(f"undecided until the load: {question}")


def _verdict(result: dict[str, Any], budget: int | None) -> str:
    from shardload.loader.transfer.packed import bytes_to_run

    if problems := result["problems"]:
        return f"it will not load, because of {output.counted(len(problems), 'problem')}"
    ranks, size = result["ranks"], result["tp"]
    held = max(rank["bytes_held"] for rank in ranks)
    packed = max(rank.get("bytes_packed", rank["bytes_held"]) for rank in ranks)
    weights = f"{output.size_text(held)} of weights"
    if budget is not None and packed < held and packed <= budget < bytes_to_run(held):
        return f"it will load, packed, with at most {output.size_text(packed)} on a rank"
    if budget is not None and held > budget:
        fitting = result["smallest_fitting_tp"]
        cure = f"use --tp {fitting}" if fitting else "no TP size helps"
        return f"{weights} on a rank do not fit in {output.size_text(budget)}; {cure}"
    if len(ranks) < size:
        return f"rank {ranks[0]['rank']} of {size} will load, with {weights}"
    if size == 1:
        return f"it will load on 1 rank, with {weights}"
    return f"it will load on {size} ranks, with at most {weights} on each"
