"""shardload inspect"""

import math
import re
from collections import Counter
from typing import Annotated, Any

import typer

from shardload.cli import flags, output
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import architecture_of
from shardload.loader.core.dtypes import FP4_PAIR
from shardload.loader.core.errors import pattern_of, printable, quote
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.formats.components import Pipeline, exports_in
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.quant.methods import quantization_method


def command(
    source: flags.Source,
    every: Annotated[
        bool, typer.Option("--all", help="List every tensor, not one line for all layers.")
    ] = False,
    *,
    opening: flags.Opening,
    as_json: flags.Json = False,
) -> None:
    """Show what a checkpoint holds, from its headers."""
    if not output.is_first_rank():
        return
    checkpoint = open_checkpoint(source, headers_only=True, **opening.options)
    summary = _summarise(checkpoint)
    output.log_warnings(checkpoint.notes)
    if as_json:
        output.say_json(summary)
        return
    # A packed word holds several parameters, and a scale is not one. Exports come unpacked.
    method = summary["quantization"]
    counted = "stored values" if method and not exports_in(checkpoint) else "parameters"
    counted += f" ({method})" if method else ""
    output.say(printable(f"{source}: {summary['model_type'] or 'no model type'}"))
    output.say(
        printable(
            f"{output.counted(len(checkpoint), 'tensor')}, {summary['parameters']:,} {counted}, "
            f"{output.size_text(summary['bytes'])} "
            f"in {output.counted(len(checkpoint.files), 'file')}"
        )
    )
    lines = Counter(
        (
            name if every else pattern_of(name),
            value.element.name,
            _shape(value),
            value.stored_bytes(),
        )
        for name, value in sorted(checkpoint.items())
    )
    output.say_table(
        ["name", "dtype", "shape", "count", "size"],
        (
            [name, dtype, list(shape), count, output.size_text(size * count)]
            for (name, dtype, shape, size), count in lines.items()
        ),
    )
    output.say_notes(checkpoint.notes)


def _quantization(checkpoint: Checkpoint) -> str | None:
    configs = [checkpoint.config]
    if isinstance(checkpoint, Pipeline):
        configs += checkpoint.configs.values()
    methods = {quantization_method(config or {}) for config in configs}
    methods |= {export.quantization for export in exports_in(checkpoint)}
    return ", ".join(sorted(filter(None, methods))) or None


def _model_type(config: dict[str, Any]) -> str | None:
    """Anything but a plain name is quoted, so that a stray space or a wrong type shows."""
    kind = architecture_of(config)
    is_plain = isinstance(kind, str) and re.fullmatch(r"[\w.-]{1,100}", kind)
    return kind if kind is None or is_plain else quote(kind)


def _shape(value: LazyTensor) -> Shape:
    """As a header has it, where torch counts pairs."""
    return (*value.shape[:-1], 2 * value.shape[-1]) if value.element is FP4_PAIR else value.shape


def _summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config or {}
    return {
        "source": checkpoint.source,
        "model_type": _model_type(config),
        "quantization": _quantization(checkpoint),
        "parameters": sum(math.prod(_shape(value)) for value in checkpoint.values()),
        "bytes": sum(value.stored_bytes() for value in checkpoint.values()),
        "files": [{"path": str(file), "bytes": file.size} for file in checkpoint.files],
        "metadata": dict(checkpoint.metadata),
        "tensors": {
            name: {"dtype": value.element.name, "shape": _shape(value)}
            for name, value in checkpoint.items()
        },
        "notes": [note._asdict() for note in checkpoint.notes],
    }
