"""shardload convert"""

from dataclasses import replace
from typing import Annotated

import typer

from shardload.cli import flags, output, signals
from shardload.cli.loading import open_with_progress
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.interpreter import kept_for_good
from shardload.loader.core.names import dotted, matches, without_wrappers
from shardload.loader.formats.families import PERHAPS_PARTS
from shardload.loader.formats.opening import open_checkpoint


def command(
    source: flags.Source,
    folder: flags.Output,
    dtype: Annotated[
        str,
        typer.Option(
            "--dtype",
            metavar="DTYPE",
            help="bfloat16, float16 or float32; auto keeps what is stored.",
        ),
    ] = "auto",
    revision: flags.Revision = None,
    variant: flags.Variant = None,
    key: flags.Key = None,
    prefix: flags.Prefix = None,
    ignore: flags.Ignore = None,
    cache: flags.Cache = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename a tensor or a prefix. Repeatable."),
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Cut or pad the embedding and head to so many rows."),
    ] = None,
    vocab_fill: Annotated[
        str,
        typer.Option(metavar="FILL", help="What new rows hold: mean, of the old rows, or zeros."),
    ] = "mean",
    base: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="Lay the source over this model, whose config is kept."
        ),
    ] = None,
    allow_new: Annotated[
        bool, typer.Option("--allow-new", help="The source may have tensors that the base lacks.")
    ] = False,
    config: flags.Config = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Such as 500MB or 2GiB.")
    ] = "5GB",
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write a checkpoint, or a part of it, as safetensors."""
    renaming = _parse_renaming(rename or [])
    if not (max_shard_bytes := flags.parse_size(max_shard_size, "--max-shard-size")):
        raise UsageError("--max-shard-size is zero; give a size such as 500MB")
    options = flags.given(revision=revision, variant=variant, key=key, prefix=prefix, ignore=ignore)
    checkpoint = open_with_progress(source, config=None if base else config, **options)
    _refuse_idle_patterns(checkpoint, ignore or [], prefix or "")
    checkpoint = _shown_whole(checkpoint.rename(renaming), config or base)
    if checkpoint.sharded_as:  # transformers would find none of the names that have a wrapper.
        checkpoint = checkpoint.rename(without_wrappers(checkpoint.tensors).get)
    result = checkpoint if base is None else open_with_progress(base)
    result = open_checkpoint(result, config=config)  # As it is, whatever opening made of it.
    if vocab_size is not None:
        result = result.resize_vocab(vocab_size, fill=vocab_fill)
    if base is not None:
        result = result.overlay(checkpoint, allow_new=allow_new)
    if not output.is_first_rank():  # Under torchrun, one writer is enough.
        return
    with kept_for_good():
        from shardload.loader.tools.convert import save

    with signals.cleaning_up_first(), output.progress_bar("Writing") as progress:
        files, notes = save(result, folder, dtype, max_shard_bytes, overwrite, progress)
    output.log_warnings(notes)
    if as_json:
        output.say_json({"output": folder, "files": files, "notes": [n._asdict() for n in notes]})
        return
    output.say_notes(notes)
    output.say(f"Wrote {output.counted(len(files), 'file')} to {folder}")


def _refuse_idle_patterns(checkpoint: Checkpoint, patterns: list[str], prefix: str) -> None:
    """A load would refuse what a mistyped pattern lets through. Here it would just be written."""
    skipped = [note.name for note in checkpoint.notes if note.kind == "skipped"]
    stored = dotted(prefix)
    names = [form for name in skipped for form in (name, stored + name, name.removeprefix(stored))]
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise UsageError(f"--ignore {quote(pattern)} matches no tensor; correct or remove it")


def _parse_renaming(pairs: list[str]) -> dict[str, str]:
    renaming: dict[str, str] = {}
    for pair in pairs:
        old, equals, new = (part.strip() for part in pair.partition("="))
        if not equals or renaming.setdefault(old, new) != new:
            raise UsageError(f"--rename is {quote(pair)}; give OLD=NEW, once for each OLD")
    return renaming


def _shown_whole(checkpoint: Checkpoint, config: str | None) -> Checkpoint:
    """Tensors that may be only parts are whole if they fill the model. Else writing is refused."""
    others = tuple(note for note in checkpoint.notes if note.reason != PERHAPS_PARTS)
    if len(others) == len(checkpoint.notes):
        return checkpoint
    from shardload.loader.pipeline import LoadRequest
    from shardload.parallel.dry_run import plan_every_rank

    try:
        request = LoadRequest(open_checkpoint(checkpoint, config=config))
        plan = plan_every_rank(request, 1, None, "auto", False, None)
    except CheckpointError:  # No config, or none of a model that can be built.
        return checkpoint
    is_whole = len(plan["problems"]) == len(plan["unexpected"])
    return replace(checkpoint, notes=others) if is_whole else checkpoint
