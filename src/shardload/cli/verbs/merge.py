"""shardload merge"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from shardload.cli import flags, output, signals
from shardload.loader.core.errors import pattern_of
from shardload.loader.core.interpreter import kept_for_good

if TYPE_CHECKING:
    from shardload.loader.tools.merge_validation import TensorChange


def command(
    base: flags.Source,
    folder: flags.Output,
    adapter: flags.Adapters = None,
    lora_alpha: Annotated[
        float | None, typer.Option(metavar="ALPHA", help="LoRA's alpha, for every adapter given.")
    ] = None,
    lora_config: Annotated[
        str | None,
        typer.Option(
            metavar="CONFIG", help="A YAML or JSON config, or a name such as r_8_alpha_16."
        ),
    ] = None,
    revision: flags.Revision = None,
    config: flags.Config = None,
    variant: flags.Variant = None,
    key: flags.Key = None,
    cache: flags.Cache = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model with adapters merged in, in its own format.

    The result is read back and compared with the base. --json has the change of each tensor.
    """
    from shardload.loader.adapters.source import Adapter

    given = flags.given(alpha=lora_alpha, config=lora_config)
    adapters = [dataclasses.replace(Adapter.of(each), **given) for each in adapter or ()]
    if not output.is_first_rank():
        return
    with kept_for_good():
        from shardload.loader.tools.merge import merge
        from shardload.parallel.models.layout import in_model_layout

    options = flags.given(revision=revision, config=config, variant=variant, key=key)
    options["layout"] = in_model_layout
    with signals.cleaning_up_first(), output.progress_bar("Merging") as progress:
        report = merge(base, adapters, folder, overwrite=overwrite, progress=progress, **options)
    output.log_warnings(report.notes)
    if as_json:
        notes = [note._asdict() for note in report.notes]
        output.say_json({"output": folder, **dataclasses.asdict(report), "notes": notes})
        return
    _show(report.changes)
    output.say_notes(report.notes)
    changed = sum(bool(change.changed) for change in report.changes)
    output.say(f"{changed:,} of {len(report.changes):,} targeted tensors changed")
    output.say(f"other tensors, all bit-identical to the base: {report.untouched:,}")
    output.say(f"Wrote {output.counted(len(report.files), 'file')} to {folder}")


def _show(changes: Sequence["TensorChange"]) -> None:
    """One line for all layers, with the share of elements that changed and the largest changes."""
    kinds = defaultdict(list)
    for change in changes:
        kinds[pattern_of(change.name)].append(change)
    rows = []
    for pattern, alike in kinds.items():
        changed = sum(change.changed for change in alike)
        # Rows that an adapter removes count as changed, but are not in the shape.
        elements = max(sum(math.prod(change.shape) for change in alike), changed, 1)
        relative = [change.relative for change in alike if change.relative is not None]
        rows.append(
            [
                *(pattern if len(alike) > 1 else alike[0].name, len(alike)),
                f"{100 * changed / elements:.3g}%",
                f"{max(change.largest for change in alike):.3g}",
                f"{max(relative):.3g}" if relative else "-",
            ]
        )
    output.say_table(["tensor", "count", "changed", "largest", "relative"], rows)
