"""What the name of a tensor tells: whether it has a row for each token, and what wrapped it."""

import re
from collections.abc import Collection

EMBEDDINGS = ("embed_tokens", "wte", "shared", "word_embeddings", "embed_in", "backbone.embeddings")
HEADS = ("lm_head", "embed_out")
_AMBIGUOUS = ("embeddings", "tok_embeddings", "output")
"""The embedding or the head in some models. Others have such modules for other purposes."""

WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""What torch's wrappers put into names, at any depth. Names are compared without them."""
DATA_PARALLEL = "module"
"""Only at the start of a name. Further in, it may be the model's own word."""
OUTER_WRAPPERS = WRAPPERS | {DATA_PARALLEL}

_OF_EMBEDDINGS = tuple(f".{module}.weight" for module in EMBEDDINGS)
_OF_HEADS = tuple(f".{module}.{kind}" for module in HEADS for kind in ("weight", "bias"))
_OF_TABLES = _OF_EMBEDDINGS + _OF_HEADS
_OF_POSSIBLE_TABLES = tuple(
    f".{module}.{kind}" for module in EMBEDDINGS + HEADS + _AMBIGUOUS for kind in ("weight", "bias")
)
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})\.")
_WRAPPER_PREFIX = re.compile(rf"^(?:(?:{'|'.join(sorted(OUTER_WRAPPERS))})\.)+")


def is_embedding(name: str) -> bool:
    return f".{name}".endswith(_OF_EMBEDDINGS)


def is_head(name: str) -> bool:
    return f".{name}".endswith(_OF_HEADS)


def is_table(name: str) -> bool:
    """Whether it belongs to the embedding or the head."""
    return f".{name}".endswith(_OF_TABLES)


def may_be_table(name: str) -> bool:
    """Wider than `is_table`, for callers that go on to compare the numbers of rows."""
    return f".{name}".endswith(_OF_POSSIBLE_TABLES)


def without_wrappers(names: Collection[str]) -> dict[str, str]:
    if not any(wrapper in "\n".join(names) for wrapper in WRAPPERS):
        return dict(zip(names, names, strict=True))
    return {name: _WRAPPER.sub("", name) for name in names}


def unwrapped(name: str) -> str:
    """Without what wrappers around the whole model put in front."""
    return _WRAPPER_PREFIX.sub("", name)
