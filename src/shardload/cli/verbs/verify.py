"""shardload verify"""

import dataclasses
import os

from shardload.cli import flags, output
from shardload.cli.loading import open_with_progress
from shardload.loader.core.errors import printable
from shardload.loader.core.report import warning_lines


def command(
    source: flags.Source,
    *,
    opening: flags.Opening,
    as_json: flags.Json = False,
) -> None:
    """Check that a checkpoint is whole.

    It checks the structure and the digests, and looks for NaN and infinity.
    """
    if not output.is_first_rank():
        return
    from shardload.loader.tools.verify import verify_with_schemes

    checkpoint = open_with_progress(source, **opening.options)
    with output.progress_bar("Verifying") as progress:
        verdict = verify_with_schemes(checkpoint, progress)
    verdict.warnings[:0] = warning_lines(checkpoint.notes)
    for text in verdict.warnings:
        output.log(printable(f"warning: {text}"))
    if as_json:
        output.say_json({"ok": not verdict.problems, **dataclasses.asdict(verdict)})
    else:
        words = {True: "matches ", False: "DIFFERS from ", None: "none known"}
        output.say_table(
            ["file", "size", "digest"],
            (
                [
                    os.path.relpath(file.path, checkpoint.folder.path or str(checkpoint.folder)),
                    output.size_text(file.bytes),
                    words[file.matches] + " and ".join(file.digests),
                ]
                for file in verdict.files
            ),
        )
        output.say(f"tensors scanned for NaN and infinity: {verdict.tensors_scanned:,}")
        for text in verdict.unchecked:
            output.say(printable(f"not checked: {text}"))
        output.say(f"problems found: {len(verdict.problems):,}")
    verdict.require_whole()
