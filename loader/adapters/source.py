"""An adapter as the user names it, and as it is once opened."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from shardload.loader.adapters.misplaced import refuse_adapter_as_model
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.redaction import redacted
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.tokenizer_files import has_tokenizer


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
