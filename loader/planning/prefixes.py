"""What wrappers and task heads put around the names of a model."""

import itertools
from collections.abc import Collection

from shardload.loader.core.errors import quote_some
from shardload.loader.core.names import without_wrappers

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
