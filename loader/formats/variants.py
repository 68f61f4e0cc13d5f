"""Variants: copies of one model in one folder, such as model.fp16.safetensors beside the plain."""

import re
from collections.abc import Sequence

from shardload.loader.core.errors import CheckpointError, quote, quote_some

MODEL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")

_NUMBERING = r"(?:-\d+-of-\d+)?"
_VARIANT = r"(?P<variant>(?!safetensors\b)[A-Za-z]\w*)"
_FORMS = [
    re.compile(rf"(?P<stem>.+?){_NUMBERING}\.{_VARIANT}{_NUMBERING}\.(safetensors|bin)"),
    re.compile(rf"(?P<stem>.+)\.(safetensors|bin)\.index\.{_VARIANT}\.json"),
    re.compile(rf"(?P<stem>.+)\.{_VARIANT}\.(safetensors|bin)\.index\.json"),
]
# Other files have dots in their names for other reasons.
_USUAL_VARIANT = re.compile(r"(fp|bf|int)\d+\w*|(non?_)?ema")


def variant_of(name: str, asked: str | None = None) -> str | None:
    """The variant that a file of weights, or an index, belongs to."""
    for form in _FORMS:
        if found := form.fullmatch(name):
            variant = found["variant"]
            if (
                variant == asked
                or found["stem"] in MODEL_STEMS
                or _USUAL_VARIANT.fullmatch(variant)
            ):
                return variant
    return None


def plain_name(name: str, variant: str | None) -> str:
    """What the file would be called if it were no variant."""
    return name if variant is None else "".join(name.rsplit(f".{variant}", 1))


def choose_variant(folder: object, models: Sequence[str], asked: str | None) -> str | None:
    """The variant asked for, else the plain files (None), else the only variant in `models`."""
    present = list(dict.fromkeys(variant_of(name, asked) for name in models))
    if asked in present or not present:
        return asked
    if asked is None and len(present) == 1:
        return present[0]
    variants = quote_some([variant for variant in present if variant])
    if asked is None:
        raise CheckpointError(f"{folder} has the variants {variants}; choose one with --variant")
    found = f"it has {variants}" if variants else "it has only plain files, so leave it out"
    raise CheckpointError(f"{folder} has no variant {quote(asked)}; {found}")
