"""shardload merge"""

import dataclasses
from typing import Annotated

import typer

from shardload.cli import flags, output


def command(
    base: flags.Source,
    folder: flags.Output,
    adapter: flags.Adapters = None,
    lora_alpha: Annotated[
        float | None, typer.Option(help="LoRA's alpha, for every adapter given.")
    ] = None,
    lora_config: Annotated[
        str | None,
        typer.Option(help="A YAML or JSON config, or a name such as r_8_alpha_16."),
    ] = None,
    revision: flags.Revision = None,
    variant: flags.Variant = None,
    key: flags.Key = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model with adapters merged in, in its own format, and validate it."""
    from shardload.loader.adapters import Adapter

    given = flags.given(alpha=lora_alpha, config=lora_config)
    adapters = [dataclasses.replace(Adapter.of(each), **given) for each in adapter or ()]
    if not output.is_first_rank():
        return
    from shardload.loader.writing.merging import merge

    options = flags.given(revision=revision, variant=variant, key=key)
    with output.progress_bar("Merging") as progress:
        report = merge(base, adapters, folder, overwrite=overwrite, progress=progress, **options)
    for note in report.notes:
        if note.kind == "warning":
            output.log(f"warning: {note.name}: {note.reason}")
    if as_json:
        notes = [note._asdict() for note in report.notes]
        output.say_json({"output": folder, **dataclasses.asdict(report), "notes": notes})
        return
    output.say_table(
        ["tensor", "shape", "elements changed", "largest change", "relative change"],
        (
            [
                *(change.name, list(change.shape), f"{change.changed:,}", f"{change.largest:.3g}"),
                "-" if change.relative is None else f"{change.relative:.3g}",
            ]
            for change in report.changes
        ),
    )
    output.say_notes([note for note in report.notes if note.kind != "warning"])
    changed = sum(bool(change.changed) for change in report.changes)
    output.say(
        f"Wrote {len(report.files)} files to {folder}: {changed} of {len(report.changes)} targeted "
        f"tensors changed, and the other {report.untouched} are bit-identical to the base"
    )
