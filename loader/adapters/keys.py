"""Reading an adapter's keys by a table of suffixes, and the LoRA that a module's keys make up."""

from collections.abc import Iterable, Mapping
from typing import Literal

from shardload.loader.core.errors import quote

Role = Literal[
    "down", "up", "alpha", "magnitude", "up_bias", "delta", "bias_delta", "new_rows"
]  # fmt: skip
Roles = dict[Role, str]
"""The key that plays each role for one module."""

COMMON_SUFFIXES: dict[str, Role] = {
    ".lora_A.weight": "down",  # PEFT, diffusers, BFL
    ".lora_B.weight": "up",
    ".lora_B.bias": "up_bias",
    ".lora_embedding_A": "down",
    ".lora_embedding_B": "up",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
    ".lora_A": "down",  # loralib, mflux
    ".lora_B": "up",
}
_NEEDS: dict[Role, Role] = {"down": "up", "up": "down", "magnitude": "up", "alpha": "up"}


def group_by_module(
    keys: Iterable[str], suffixes: Mapping[str, Role], problems: list[str]
) -> tuple[dict[str, Roles], list[str]]:
    """The keys of each module, and the keys that end in none of `suffixes`.

    A module with half a pair, or with two keys in one role, is left out and added to `problems`.
    """
    longest_first = sorted(suffixes, key=len, reverse=True)
    modules: dict[str, Roles] = {}
    others = []
    for key in keys:
        suffix = next((suffix for suffix in longest_first if key.endswith(suffix)), None)
        if suffix is None:
            others.append(key)
            continue
        earlier = modules.setdefault(key.removesuffix(suffix), {}).setdefault(suffixes[suffix], key)
        if earlier != key:
            problems.append(f"{quote(key)} and {quote(earlier)} are the same matrix; keep one")
    for module, roles in list(modules.items()):
        if lone := next((r for r in roles if r in _NEEDS and _NEEDS[r] not in roles), None):
            problems.append(f"{quote(roles[lone])} has no {_NEEDS[lone]} matrix to go with it")
            del modules[module]
    return modules, others
