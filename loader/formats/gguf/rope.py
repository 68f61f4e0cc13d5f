"""The rotary embedding of a GGUF model, as the `rope_scaling` of transformers."""

import math
import struct
from collections.abc import Sequence

from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.settings import Settings
from shardload.loader.formats.gguf.header import TensorInfo

TABLE = "rope_freqs.weight"
"""A divisor for each frequency. It is all that a file keeps of Llama 3's scaling."""

_TYPE, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_LENGTH = "rope.scaling.original_context_length"
_BETAS = {f"rope.scaling.yarn_{name}": name for name in ("beta_fast", "beta_slow")}
SCALING_KEYS = (_TYPE, _FACTOR, _OLD_FACTOR, _LENGTH, *_BETAS)

_LLAMA3_RAMP = (8192, 1.0, 4.0)
_TOLERANCE = 1e-4

_Ramp = tuple[int, float, float]
"""The original length, and the turns within it between which scaling fades out."""


def read_scaling(
    header: Settings, table: TensorInfo | None, head_size: int, theta: float, length: int
) -> JsonObject | None:
    stated = _stated_scaling(header, length)
    if table is None or header.problems:
        return stated
    if table.type != "F32" or table.shape != (head_size // 2,):
        header.problems.append(
            f"'{TABLE}' is {table.type} {list(table.shape)}; it must be F32 [{head_size // 2}]"
        )
        return None
    data = table.stored.file.read(table.stored.offset, table.stored.nbytes)
    divisors = [divisor for (divisor,) in struct.iter_unpack("<f", data)]
    if set(divisors) == {1}:
        return stated
    if stated or (scaling := _llama3_scaling(divisors, theta)) is None:
        header.problems.append(
            f"'{TABLE}' scales the rotary frequencies; that is supported only as Llama 3 does it"
        )
        return None
    return scaling


def _stated_scaling(header: Settings, length: int) -> JsonObject | None:
    kind = header.choice(_TYPE, ("none", "linear", "yarn"), "linear")
    key = _FACTOR if _FACTOR in header.values else _OLD_FACTOR
    if kind == "none" or header.get(key, 0) in (0, 1):  # llama.cpp reads 0 as "not scaled".
        return None
    scaling = {"rope_type": kind, "factor": header.number(key)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = header.size(_LENGTH, length)
        scaling |= {name: header.number(key) for key, name in _BETAS.items() if header.get(key)}
    return scaling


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
