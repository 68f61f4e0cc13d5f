"""The arguments that several verbs share."""

import functools
import inspect
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from decimal import Decimal
from typing import Annotated, Any

import typer

from shardload.loader.core.errors import MAX_RANKS, UsageError, quote
from shardload.loader.core.files import CACHE_VARIABLE

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|(b))?")


def _use_cache(folder: str | None) -> None:
    """Through the environment, which also reaches ranks, adapters and reloads."""
    if folder is not None:
        os.environ[CACHE_VARIABLE] = folder


Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help="A folder, a file, a Hub id or a URL.", show_default=False
    ),
]
Tp = Annotated[
    int | None, typer.Option("--tp", metavar="N", min=1, max=MAX_RANKS, help="The number of ranks.")
]
Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")
]
Dtype = Annotated[
    str, typer.Option("--dtype", metavar="DTYPE", help="auto, bfloat16, float16 or float32.")
]
ExpertParallel = Annotated[
    bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")
]
GenerationConfig = Annotated[
    bool | None,
    typer.Option(
        "--generation-config/--no-generation-config",
        help="The model's generation_config.json applies. Add transformers' defaults, or drop it.",
    ),
]
Quantized = Annotated[
    str,
    typer.Option(
        "--quantized", metavar="HOW", help="For quantized weights: auto, packed or dequantize."
    ),
]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="PATH[:SCALE]", help="An adapter to apply. Repeatable."),
]
Revision = Annotated[
    str | None,
    typer.Option("--revision", metavar="NAME", help="A branch, tag or commit on the Hub."),
]
Config = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="SOURCE", help="Another folder or Hub id for config and tokenizer."
    ),
]
Cache = Annotated[
    str | None,
    typer.Option(
        "--cache", metavar="FOLDER", callback=_use_cache, help="Keep fetched bytes in this folder."
    ),
]
Variant = Annotated[
    str | None, typer.Option("--variant", metavar="NAME", help="Which files to take, as in fp16.")
]
Key = Annotated[
    str | None,
    typer.Option("--key", metavar="KEY", help="The entry of a saved state with the weights."),
]
Prefix = Annotated[
    str | None,
    typer.Option("--prefix", metavar="PREFIX", help="Take only the sub-model with this prefix."),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="PATTERN", help="A prefix or glob to leave out. Repeatable."),
]
AllowValues = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-values",
        metavar="PATTERN",
        help="A prefix or glob that may hold any value. Repeatable.",
    ),
]
Verify = Annotated[
    bool, typer.Option("--verify", help="Check the files' digests and values first.")
]
Output = Annotated[
    str,
    typer.Option(
        "--output",
        metavar="FOLDER",
        help="The new folder, here or in a bucket.",
        show_default=False,
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a checkpoint that is at the output.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class Opening:
    revision: Revision = None
    config: Config = None
    variant: Variant = None
    key: Key = None
    prefix: Prefix = None
    ignore: Ignore = None
    cache: Cache = None

    @property
    def options(self) -> dict[str, Any]:
        """As keywords for `open_checkpoint`."""
        return given(**vars(self) | {"cache": None})


@dataclass(frozen=True)
class Loading:
    tp: Tp = None
    expert_parallel: ExpertParallel = False
    quantized: Quantized = "auto"
    device: Device = "auto"
    dtype: Dtype = "auto"
    adapter: Adapters = None
    allow_values: AllowValues = None
    verify: Verify = False


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For typer, a command whose dataclass arguments are replaced by their fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    flat = [each for name, p in own.items() for each in fields.get(name, {name: p}).values()]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    return run


def parse_size(text: str, flag: str, bare_unit: int = 1) -> int:
    """The bytes in `500MB`, `2 GiB` or `80g`. A number alone counts `bare_unit`s."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found:
        raise UsageError(f"{flag} is {quote(text)}; give a size such as 80GB, 500MB or 24GiB")
    number, prefix, binary, byte = found.groups()
    unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return math.ceil(Decimal(number) * (unit if prefix or byte else bare_unit))
