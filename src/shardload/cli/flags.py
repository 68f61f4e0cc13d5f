"""The arguments that several verbs share."""

from typing import Annotated, Any

import typer

from shardload.loader.core.limits import MAX_RANKS

Source = Annotated[str, typer.Argument(help="A folder, a file or a Hub id.", show_default=False)]
Tp = Annotated[int | None, typer.Option("--tp", min=1, max=MAX_RANKS, help="The number of ranks.")]
Device = Annotated[str, typer.Option("--device", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, typer.Option("--dtype", help="auto, bfloat16, float16 or float32.")]
ExpertParallel = Annotated[
    bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")
]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="PATH[:SCALE]", help="An adapter to apply. Repeatable."),
]
Revision = Annotated[
    str | None, typer.Option("--revision", help="A branch, tag or commit on the Hub.")
]
Variant = Annotated[str | None, typer.Option("--variant", help="Which files to take, as in fp16.")]
Key = Annotated[
    str | None, typer.Option("--key", help="The entry of a torch file that holds the weights.")
]
Prefix = Annotated[
    str | None, typer.Option("--prefix", help="Take only the sub-model with this prefix.")
]
Ignore = Annotated[
    list[str] | None, typer.Option("--ignore", help="A prefix or glob to leave out. Repeatable.")
]
AllowValues = Annotated[
    list[str] | None,
    typer.Option("--allow-values", help="A prefix or glob that may hold any value. Repeatable."),
]
Verify = Annotated[
    bool, typer.Option("--verify", help="Check the files' digests and values first.")
]
Output = Annotated[str, typer.Option("--output", help="The new folder.", show_default=False)]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a checkpoint that is at the output.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, as keywords for `open_checkpoint`."""
    return {name: value for name, value in options.items() if value is not None}
