"""The rotary embeddings of a GGUF model, which its settings and up to three tensors describe."""

import math
from collections.abc import Sequence

from shardload.loader.core.config import JsonObject
from shardload.loader.formats.gguf.settings import HeaderSettings

_TABLE = "rope_freqs.weight"
"""A divisor for each frequency. It is all that a file keeps of Llama 3's scaling."""
_LONG_TABLES = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}
_NO_TURN = 1e20  # A divisor from which a pair does not rotate.

THETA, ROTARY_SIZE = "rope.freq_base", "rope.dimension_count"
LENGTH = "rope.scaling.original_context_length"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_TYPE, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_ATTENTION_FACTOR = "rope.scaling.attn_factor"
_BETAS = {f"rope.scaling.yarn_{name}": name for name in ("beta_fast", "beta_slow")}
_TRUNCATE = "rope.scaling.yarn_truncate"

_LLAMA3_RAMP = (8192, 1.0, 4.0)
_TOLERANCE = 1e-4

_Ramp = tuple[int, float, float]
"""The original length, and the turns within it between which scaling fades out."""


def read_scaling(header: HeaderSettings, size: int, theta: float, length: int) -> JsonObject | None:
    """For the first `size` values of each head, in a model with a context of `length`."""
    original = header.size(LENGTH, minimum=0, default=0) or length
    tables = {key: header.table(name, size // 2) for key, name in _LONG_TABLES.items()}
    divisors = header.table(_TABLE, size // 2)
    found = [_stated_scaling(header, original, any(tables.values()))]
    if any(tables.values()):
        if not all(table and min(table) > 0 for table in tables.values()):
            header.problems.append(f"{' and '.join(_LONG_TABLES.values())} must both be positive")
        limits = {"factor": length / original, "original_max_position_embeddings": original}
        found.append({"rope_type": "longrope", **limits, **tables})
    if divisors and set(divisors) != {1} and not header.problems:
        found.append(_llama3_scaling(divisors, theta) or _proportional_scaling(divisors))
        if not found[-1]:
            header.problems.append(
                f"'{_TABLE}' scales the rotary frequencies; supported are the way of Llama 3 and "
                "that of Gemma 4"
            )
    scaling = next(filter(None, found), None)
    if sum(map(bool, found)) > 1:
        header.problems.append("both a tensor and the settings scale the rotary frequencies")
    factor = header.number(_ATTENTION_FACTOR, 1)
    if scaling and scaling["rope_type"] == "longrope":
        scaling["attention_factor"] = factor
    elif factor != 1:
        header.reject(_ATTENTION_FACTOR, "it is supported only with LongRoPE")
    return scaling


def share_of(size: int, whole: int) -> float:
    """The `partial_rotary_factor`, from which transformers rounds down to the size."""
    share = size / whole
    return share if int(whole * share) == size else math.nextafter(share, 1)


def _stated_scaling(header: HeaderSettings, original: int, has_tables: bool) -> JsonObject | None:
    kind = header.choice(_TYPE, ("none", "linear", "yarn", *["longrope"] * has_tables), "linear")
    key = _FACTOR if _FACTOR in header.values else _OLD_FACTOR
    if header.get(key, 0) in (0, 1) or kind == "none":  # llama.cpp reads 0 as "not scaled".
        return None
    scaling = {"rope_type": kind, "factor": header.number(key)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = original
        scaling |= {name: header.number(key) for key, name in _BETAS.items() if header.get(key)}
        if not header.flag(_TRUNCATE, True):
            scaling["truncate"] = False
    return scaling


def _proportional_scaling(divisors: Sequence[float]) -> JsonObject | None:
    """The fastest pairs rotate as usual, and the others not at all."""
    turning = divisors.count(1)
    if not turning or min(divisors[turning:]) < _NO_TURN:
        return None
    return {"rope_type": "proportional", "partial_rotary_factor": share_of(turning, len(divisors))}


def _llama3_scaling(divisors: Sequence[float], theta: float) -> JsonObject | None:
    """The settings that give this table, if there are any."""
    factor = divisors[-1]
    if theta <= 1 or factor <= 1 or not all(1 <= divisor < math.inf for divisor in divisors):
        return None
    rates = [theta ** (-pair / len(divisors)) / math.tau for pair in range(len(divisors))]
    # The share of each frequency that is left unscaled. Along the ramp it is linear in the rate.
    kept = [(factor / divisor - 1) / (factor - 1) for divisor in divisors]
    points = zip(rates, kept, strict=True)
    ramp = [(rate, share) for rate, share in points if _TOLERANCE < share < 1 - _TOLERANCE]
    for length, low, high in (_LLAMA3_RAMP, *_ramps_through(ramp)):
        shares = (min(max((length * rate - low) / (high - low), 0), 1) for rate in rates)
        rebuilt = (factor / (1 + share * (factor - 1)) for share in shares)
        pairs = zip(rebuilt, divisors, strict=True)
        if all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": length,
            }
    return None


def _ramps_through(points: Sequence[tuple[float, float]]) -> list[_Ramp]:
    """A table fixes only the ratios of the three, so the length is chosen to make `low` about 1."""
    if len(points) < 2:
        return []
    (fast, most), (slow, least) = points[0], points[-1]
    if most <= least:
        return []
    width = (fast - slow) / (most - least)
    start = slow - least * width
    if not 2**-30 < start < 1:
        return []
    length = round(1 / start)
    low, high = round(length * start, 5), round(length * (start + width), 5)
    return [(length, low, high)] if low < high else []
