"""An adapter as the user names it and once it is opened, and what is mistaken for one."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import (
    MAX_QUOTED_CHARACTERS,
    CheckpointError,
    UsageError,
    quote,
    quote_some,
    redacted,
)
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.companions import PEFT_CONFIG as PEFT_CONFIG
from shardload.loader.formats.companions import has_tokenizer
from shardload.loader.formats.components import source_of
from shardload.loader.formats.families import holds_lora
from shardload.loader.storage.sources import read_optional_json

PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def files_with_suffix(folder: Folder, suffixes: tuple[str, ...]) -> list[str]:
    return [n for n in folder.names() if n.lower().endswith(suffixes) and not n.startswith(".")]


_SAVED_BY_PEFT = re.compile(r"base_model\.model\..*\.lora_(A\.weight|embedding_A)")


def refuse_adapter_as_model(base: Checkpoint) -> None:
    """It still opens, since `inspect` and `Adapter` take it."""
    is_pefts = all(name.startswith("base_model.") for name in base)
    if is_pefts and any(map(_SAVED_BY_PEFT.fullmatch, base)):
        raise CheckpointError(
            f"{base.source} is a LoRA adapter, not a model; load its base with it, as in "
            + _command(base.folder, base.source)
        )


HELD_LORA = "the LoRA that was saved with these weights is merged into them"
"""The reason of a note."""


def refuse_lora_twice(base: Checkpoint, adapters: Sequence["OpenAdapter"]) -> None:
    """A whole state is safe as an adapter, since it brings the weights from before its LoRA."""
    others = [each for each in adapters if not holds_lora(each.tensors)]
    if others and any(note.reason == HELD_LORA for note in base.notes):
        raise CheckpointError(
            f"{base.source} has a LoRA in it, which a load merges, and {others[0]} may be the same "
            "one. Leave it out, or to add another, write the model with `shardload convert` first"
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


def refuse_unapplied_adapter(base: Checkpoint, applied: Sequence[Folder]) -> None:
    """transformers applies an adapter that lies in a model's folder, merged into it or not."""
    ignored = (note.name for note in base.notes if note.kind == "ignored_file")
    for component, _, name in (path.rpartition("/") for path in ignored):
        if name not in PEFT_FILES:
            continue
        folder, source = base.folder, base.source
        if component and any(tensor.startswith(f"{component}.") for tensor in base):
            folder, source = folder.subfolder(component), source_of(source, component)
        if {name, PEFT_CONFIG} <= {*folder.names()} and _place(folder) not in map(_place, applied):
            raise CheckpointError(
                f"{source} holds a model and also the adapter {quote(name)}, and nothing says "
                "whether the weights have it merged already. To apply it, add --adapter "
                f"{shell_word(source)} (adapters= in Python). To load the weights as they are, "
                "give the path of their file or index (hf://OWNER/NAME/FILE on the Hub), or move "
                "the adapter out of the folder"
            )


def _place(folder: Folder) -> str:
    return os.path.realpath(folder.path) if folder.path else str(folder)


def _command(folder: Folder, adapter: str) -> str:
    named = (read_optional_json(folder, PEFT_CONFIG) or {}).get("base_model_name_or_path")
    is_usable = isinstance(named, str) and 0 < len(named) <= MAX_QUOTED_CHARACTERS
    base = shell_word(str(named)) if is_usable else "BASE"
    return f"`shardload generate {base} --adapter {shell_word(adapter)}` (adapters= in Python)"


def shell_word(text: str) -> str:
    """Pasted into a shell, it stays one argument, and is no flag."""
    return shlex.quote(f"./{text}" if text.startswith("-") else text).replace("\n", "\\n")


@dataclass(frozen=True)
class Adapter:
    """An adapter, with what its files do not say."""

    source: str | os.PathLike[str] | Checkpoint
    """A folder, a file, a Hub id, or `owner/repository/path` for a part of a repository."""
    scale: float = 1.0
    """Multiplies what the adapter adds. Tensors that it replaces are taken as they are."""
    _: KW_ONLY
    alpha: float | None = None
    """LoRA's alpha, where the files have none. It overrides the `lora_alpha` of a config."""
    config: str | os.PathLike[str] | None = None
    """A config kept elsewhere: PEFT's, ESFT's, or a YAML file or name such as `r_8_alpha_16`."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | Checkpoint):
            raise UsageError(f"{quote(self.source)} is no adapter; give a path or a Hub id")
        for name, value in ("scale", self.scale), ("alpha", self.alpha):
            if name == "alpha" and value is None:
                continue
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise UsageError(f"the {name} of {self} is {quote(value)}; give a finite number")

    def __str__(self) -> str:
        source = self.source
        return source.source if isinstance(source, Checkpoint) else redacted(os.fspath(source))

    def __repr__(self) -> str:
        return redacted(f"Adapter({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})")

    @classmethod
    def of(cls, given: "AdapterLike") -> "Adapter":
        """A string may be `PATH:SCALE`, unless a file has that very name."""
        if isinstance(given, Adapter):
            return given
        if not isinstance(given, str) or ":" not in given or os.path.lexists(given):
            return cls(given)
        if re.fullmatch(r"(?i)\s*https?://[^/]*", given):  # The number is a port.
            return cls(given)
        path, _, suffix = given.strip().rpartition(":")
        try:
            scale = float(suffix)
        except ValueError:
            if os.path.lexists(path):
                raise UsageError(
                    f"{quote(suffix)} in {quote(given)} is no scale; write a number such as 0.5"
                ) from None
            return cls(given)
        return cls(path, scale)


AdapterLike = str | os.PathLike[str] | Checkpoint | Adapter


@dataclass(frozen=True)
class OpenAdapter:
    """The headers and the config of an adapter, as they are now."""

    request: Adapter
    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str]
    folder: Folder
    files: tuple[ByteSource, ...]
    config: JsonObject | None
    """The content of its JSON file, if there is one."""
    config_name: str | None
    """What the dialect of `config` calls that file."""
    has_own_folder: bool
    """Whether an adapter's config lies in `folder`, so that its other files are the adapter's."""

    def __str__(self) -> str:
        return str(self.request)


def tokenizer_folder(base: Checkpoint, adapters: Sequence[OpenAdapter]) -> Folder:
    """Training may add tokens or a chat template, so a tokenizer saved with an adapter wins."""
    refuse_adapter_as_model(base)  # The cause, where its tokenizer would be missed.
    for adapter in reversed(adapters):
        if adapter.has_own_folder and has_tokenizer(adapter.folder):
            return adapter.folder
    return base.folder
