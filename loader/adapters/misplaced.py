"""An adapter where a model is expected, and other things where an adapter is."""

import os
import re
import shlex
from collections.abc import Iterable

from shardload.loader.adapters.filenames import PEFT_CONFIG, PEFT_FILES
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import MAX_QUOTED_CHARACTERS, CheckpointError, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.sources.folder import read_optional_json

_SAVED_BY_PEFT = re.compile(r"base_model\.model\..*\.lora_(A\.weight|embedding_A)")


def refuse_adapter_as_model(base: Checkpoint) -> None:
    """It still opens, since `inspect` and `Adapter` take it."""
    is_pefts = all(name.startswith("base_model.") for name in base)
    if is_pefts and any(map(_SAVED_BY_PEFT.fullmatch, base)):
        raise CheckpointError(
            f"{base.source} is a LoRA adapter, not a model; load its base with it, as in "
            + _command(base.folder, base.source)
        )


def refuse_run_folder(folder: Folder) -> None:
    """For a folder without weights, whose subfolders may be a trainer's checkpoints."""
    configs = folder.path.glob(f"*/{PEFT_CONFIG}") if folder.path else ()
    # Shorter first, so that checkpoint-1000 follows checkpoint-500.
    names = sorted((path.parent.name for path in configs), key=lambda name: (len(name), name))
    if names:
        last = folder.subfolder(names[-1])
        raise CheckpointError(
            f"{folder} is not one adapter, but a run's folder with the adapters "
            f"{quote_some(names)}; give one of them, as in {_command(last, str(last))}"
        )


def unapplied_adapter(base: Checkpoint, applied: Iterable[Folder]) -> list[Note]:
    """transformers applies an adapter that lies in a model's folder, merged into it or not."""
    ignored = (note.name for note in base.notes if note.kind == "ignored_file")
    name = next((name for name in ignored if name in PEFT_FILES), None)
    if name is None or PEFT_CONFIG not in base.folder.names():
        return []
    if _place(base.folder) in map(_place, applied):
        return []
    reason = (
        "this adapter lies beside the model and is not applied, since the weights may have it "
        f"merged already; to apply it, give --adapter {_shell_word(base.source)} (adapters= in "
        "Python)"
    )
    note = Note("warning", name, reason)
    return [] if note in base.notes else [note]


def _place(folder: Folder) -> str:
    return os.path.realpath(folder.path) if folder.path else str(folder)


def _command(folder: Folder, adapter: str) -> str:
    named = (read_optional_json(folder, PEFT_CONFIG) or {}).get("base_model_name_or_path")
    is_usable = isinstance(named, str) and 0 < len(named) <= MAX_QUOTED_CHARACTERS
    base = _shell_word(str(named)) if is_usable else "BASE"
    return f"`shardload generate {base} --adapter {_shell_word(adapter)}` (adapters= in Python)"


def _shell_word(text: str) -> str:
    """Pasted into a shell, it stays one argument, and is no flag."""
    return shlex.quote(f"./{text}" if text.startswith("-") else text).replace("\n", "\\n")
