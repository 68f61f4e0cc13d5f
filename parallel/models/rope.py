"""Rotary position embeddings, of every type that transformers has."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from shardload.loader.core.config import Fields, Settings

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_LENGTH = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": (),
    "dynamic": (),
    "proportional": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}
ROPE_FIELDS = {
    kind: Fields(
        # A factor and a length are often left behind when scaling is switched off.
        honoured={*_COMMON_KEYS, "factor", _LENGTH, *keys},
        # The three axes of multimodal rope have the same positions in text.
        harmless={"finetuned", "mrope_section", "mrope_interleaved", "max_position_embeddings"},
        warned={
            **{
                key: f"it belongs to another type than {kind} rope, so it has no effect"
                for others in _KEYS.values()
                for key in others
                if key not in keys
            },
            "attn_factor": "it is ignored, as in transformers; "
            "to scale the attention, state attention_factor",
        },
        neutral=dict.fromkeys(("attn_factor", "extrapolation_factor", "apply_yarn_scaling"), (1,)),
        unknown="no type of rope has this setting; correct it, or remove it",
    )
    for kind, keys in _KEYS.items()
}


@dataclass(frozen=True)
class Rope:
    """Frequencies are divided by `factor`: all of them, or the low ones (llama3 and YaRN)."""

    head_size: int
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_length: float = 0.0
    ramp: tuple[float, float] = (0.0, 0.0)
    """Turns within the original length below which, and above which, scaling is whole or none."""
    truncate: bool = True
    amplitude: float = 1.0
    divisors: tuple[float, ...] = ()
    """One more for each frequency (longrope)."""
    turning_share: float = 1.0
    """The frequencies after this share are zero (proportional)."""
    limit: int | None = None
    """In a longer sequence all tokens would get other frequencies, which a KV cache rules out."""
    _on_device: dict[torch.device, torch.Tensor] = field(default_factory=dict, compare=False)

    @property
    def reach(self) -> int:
        """The context that YaRN gives. Qwen's users add it and leave the stated length as it is."""
        return int(min(self.original_length * self.factor, 2**30)) if self.kind == "yarn" else 0

    def angles(self, positions: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        """Cosines and sines, as (tokens, 1, head size)."""
        half = positions[:, None, None].float() * self._frequencies_on(positions.device)
        angle = torch.cat((half, half), dim=-1)
        return tuple((part * self.amplitude).to(dtype) for part in (angle.cos(), angle.sin()))

    def _frequencies_on(self, device: torch.device) -> torch.Tensor:
        if torch.compiler.is_compiling():  # Filling the cache would have the next call recompile.
            return self._frequencies().to(device)
        if device not in self._on_device:
            self._on_device[device] = self._frequencies().to(device)
        return self._on_device[device]

    def _frequencies(self) -> torch.Tensor:
        pairs = torch.arange(self.head_size // 2, dtype=torch.float32, device="cpu")
        plain = 1.0 / self.theta ** (2 * pairs / self.head_size)
        slow, fast = self.ramp
        if self.kind == "llama3":
            turns = self.original_length * plain / (2 * math.pi)
            kept = ((turns - slow) / (fast - slow)).clamp(0, 1)
        elif self.kind == "yarn":
            low, high = self._pair_that_turns(fast), self._pair_that_turns(slow)
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, self.head_size - 1)
            kept = 1 - ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
        else:
            if self.divisors:
                plain = plain / torch.tensor(self.divisors, dtype=torch.float32, device="cpu")
            return plain / self.factor * (pairs < self.turning_share * self.head_size // 2)
        return plain * kept + plain / self.factor * (1 - kept)

    def _pair_that_turns(self, turns: float) -> float:
        wavelength = self.original_length / (turns * 2 * math.pi)
        return self.head_size * math.log(wavelength) / (2 * math.log(self.theta))


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin


def read_rope(config: Settings, layer_type: str, head_size: int, length: int, theta: float) -> Rope:
    """From `rope_theta` and `rope_scaling` (transformers 4) or `rope_parameters` (5)."""
    stated = config.section("rope_scaling") or config.section("rope_parameters")
    if any(key.endswith("_attention") for key in stated):
        stated = config.within(stated).section(layer_type)
    values: dict[str, Any] = {
        "rope_theta": config.get("rope_theta", theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        **{key: value for key, value in stated.items() if value is not None},
    }
    rope = config.within(values)
    kind = rope.choice("rope_type" if "rope_type" in values else "type", _KEYS, "default")
    rope.review(ROPE_FIELDS[kind])
    share = rope.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and kind != "proportional"):
        rope.reject("partial_rotary_factor", "only whole heads are rotated")
    if (theta := rope.number("rope_theta")) <= 1:
        rope.reject("rope_theta", "it must be more than 1")
    hidden = config.section("rope_parameters") if config.section("rope_scaling") else {}
    if hidden.get("rope_theta") not in (None, theta):
        # transformers would drop the stated theta, and run a model that nobody trained.
        config.reject("rope_scaling", "it hides rope_parameters and its rope_theta; merge the two")
    if kind == "default":
        return Rope(head_size, theta)
    if kind == "linear":
        return Rope(head_size, theta, kind, rope.number("factor"))
    if kind == "proportional":
        return Rope(head_size, theta, kind, rope.number("factor", 1), turning_share=share)
    if kind == "dynamic":
        return Rope(head_size, theta, kind, limit=length)
    original = config.size(_LENGTH, rope.size(_LENGTH, length))
    if kind == "llama3":
        ramp = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if ramp[0] >= ramp[1]:
            rope.reject("high_freq_factor", "it must be more than low_freq_factor")
        return Rope(head_size, theta, kind, rope.number("factor"), original, ramp)
    factor = rope.number("factor", length / original)
    if kind == "longrope":
        short, long = (_divisors(rope, key, head_size) for key in ("short_factor", "long_factor"))
        growth = math.log(max(factor, 1)) / math.log(max(original, 2))
        amplitude = rope.number("attention_factor", math.sqrt(1 + growth))
        limit = None if short == long else original
        return Rope(head_size, theta, kind, amplitude=amplitude, divisors=short, limit=limit)
    ramp = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))
    return Rope(
        head_size, theta, kind, factor, original, ramp, rope.flag("truncate", True), amplitude
    )


def _divisors(rope: Settings, key: str, head_size: int) -> tuple[float, ...]:
    values = rope.get(key)
    if (
        isinstance(values, list)
        and len(values) == head_size // 2
        and all(type(value) in (int, float) and 0 < value < 1e300 for value in values)
    ):
        return tuple(map(float, values))
    rope.reject(key, f"it must list {head_size // 2} positive numbers")
    return ()


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
