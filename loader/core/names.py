"""Names of tensors: patterns for them, what they tell, and the prefixes of wrappers."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable

from shardload.loader.core.errors import quote_some


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern is the name, a prefix of whole dotted parts, or a glob that matches."""
    return any(
        f"{name}.".startswith(dotted(pattern)) or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
    )


def dotted(prefix: str) -> str:
    return prefix.removesuffix(".") + "."


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    """A lone string is one pattern, not one for each of its characters."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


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


def is_mask_or_bound(name: str) -> bool:
    """Such a tensor may well be infinite, as Pythia's `masked_bias` is."""
    return bool(re.search(r"mask(ed_bias|_value)?$|(^|[._])(min|max)(_val)?$", name))


def any_contains(names: Iterable[str], *words: str) -> bool:
    """One search of all the text, as there may be half a million names."""
    text = "\n".join(names)
    return any(word in text for word in words)


def without_wrappers(names: Collection[str]) -> dict[str, str]:
    if not any_contains(names, *WRAPPERS):
        return dict(zip(names, names, strict=True))
    return {name: without_wrapper(name) for name in names}


def without_wrapper(name: str) -> str:
    return _WRAPPER.sub("", name) if "_mod" in name else name  # Each wrapper has that.


def unwrapped(name: str) -> str:
    """Without what wrappers around the whole model put in front."""
    return _WRAPPER_PREFIX.sub("", name)


_MAX_PREFIX_PARTS = 8


def shared_prefixes(names: Collection[str]) -> list[str]:
    """From "" to the longest that all of `names` have, in whole dotted parts."""
    # What the first and the last name share, all share.
    first, last = (pick(names, default="").split(".")[:-1] for pick in (min, max))
    pairs = zip(first, last, strict=False)
    shared = [a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)][:_MAX_PREFIX_PARTS]
    return ["".join(f"{part}." for part in shared[:n]) for n in range(len(shared) + 1)]


def respelled(
    names: Collection[str], known: Collection[str], trunk: str, problems: list[str]
) -> dict[str, str]:
    """Each name without wrappers. If none is `known` even then, all get another prefix."""
    cleaned = without_wrappers(names)
    removed, added = _choose_prefix(cleaned.values(), known, trunk, problems)
    if not (removed or added):
        return cleaned
    return {name: added + clean.removeprefix(removed) for name, clean in cleaned.items()}


def _choose_prefix(
    names: Collection[str], known: Collection[str], trunk: str, problems: list[str]
) -> tuple[str, str]:
    """What to take from the front of every name, and what to put there."""
    if not names or any(name in known for name in names):
        return "", ""
    removals = shared_prefixes(names)
    # Checkpoints of a model without its head lack the name that the model has inside the head's.
    for added in ("", f"{trunk}.") if trunk else ("",):
        scores = {
            removed: sum(added + name.removeprefix(removed) in known for name in names)
            for removed in removals
        }
        best = [removed for removed, score in scores.items() if score == max(scores.values()) > 0]
        if len(best) == 1:
            return best[0], added
        if best:
            problems.append(f"the names fit without any of {quote_some(best)}; give one as prefix")
            break
    return "", ""
