"""LoRAs for FLUX.1, as diffusers, PEFT, kohya, XLabs, ComfyUI, BFL and mflux write them.

Trainers mix the dialects, so a key is read in three independent parts: a prefix for the
component, a module's name (both in flux_names.py), and a suffix for the tensor's role.
"""

import dataclasses
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping

from shardload.loader.adapters.config_checks import (
    TO_DROP_KEYS,
    check_against_config,
    refuse_untargeted,
)
from shardload.loader.adapters.edits import Delta, Edit, LowRank, Replacement, Translation, Update
from shardload.loader.adapters.flux_names import PREFIXES, FusedPart, places_by_name, underscored
from shardload.loader.adapters.lora import COMMON_SUFFIXES, Role, Roles, group_by_module
from shardload.loader.adapters.peft_config import LoraConfig, lora_config
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import parse_object
from shardload.loader.core.errors import CheckpointError, NameFinder, quote, quote_some
from shardload.loader.core.report import Note
from shardload.loader.core.values import Joined, LazyTensor, Stored
from shardload.loader.formats.components import Pipeline
from shardload.loader.formats.families import flux_component

_CLIP_PROJECTION = ("text_encoder", "text_projection")
_GUIDANCE = re.compile(r"(guidance_in|time_text_embed_guidance_embedder)_")


class UnmatchedKeys:
    def __init__(self) -> None:
        self._matched: set[str] = set()
        """The components in which some key has found its module."""
        self._strays: dict[str, dict[str, str]] = {}
        """For each component, its other keys, with the modules that they name."""

    def add(self, component: str, module: str, keys: Iterable[str], *, found: bool) -> None:
        if found:
            self._matched.add(component)
        else:
            self._strays.setdefault(component, {}).update(dict.fromkeys(keys, module))

    def settle(
        self, result: Translation, adapter: str, base: str, modules: Mapping[str, Iterable[str]]
    ) -> None:
        """Turn all into notes and problems. `modules` has those of each loaded component."""

        def skip(keys: Iterable[str], reason: str, warning: str | None) -> None:
            result.notes += [Note("skipped", key, reason) for key in keys]
            result.notes += [Note("warning", adapter, warning)] if warning else []

        for component, strays in self._strays.items():
            if component not in modules:
                warning = f"its keys for the {component} are skipped: {base} has none"
                skip(strays, f"for the {component}, which is not loaded", warning)
                continue
            unused = [k for k, m in strays.items() if (component, m) == _CLIP_PROJECTION]
            skip(unused, "FLUX.1 does not use CLIP's projection", None)
            if guidance := [key for key, module in strays.items() if _GUIDANCE.match(module)]:
                warning = f"its keys for guidance are skipped: {base} takes none, like schnell"
                skip(guidance, "the base takes no guidance", warning)
            if not (rest := [key for key in strays if key not in unused + guidance]):
                continue
            nearest = NameFinder(modules[component]).nearest(strays[rest[0]])
            fault = f"{quote_some(rest, 1)} matches nothing in the {component}"
            fault += f"; the nearest module there is {quote(nearest)}" if nearest else ""
            cure = f", or to go without such keys, {TO_DROP_KEYS}" * (component in self._matched)
            result.problems.append(f"{fault}; the adapter is for another model. Load that{cure}")
        if not result.edits and not result.problems:
            parts = quote_some([name for name in self._strays if name not in modules])
            result.problems.append(
                f"it changes only {parts or 'unused parts'}, and so nothing that is loaded"
            )


_SUFFIXES: dict[str, Role] = {
    **COMMON_SUFFIXES,
    ".lora.down.weight": "down",  # diffusers before PEFT
    ".lora.up.weight": "up",
    ".lora_linear_layer.down.weight": "down",
    ".lora_linear_layer.up.weight": "up",
    ".lora_down.weight": "down",  # kohya, ComfyUI
    ".lora_up.weight": "up",
    ".alpha": "alpha",
    ".dora_scale": "magnitude",
    ".diff": "delta",
    ".diff_b": "bias_delta",
    ".down.weight": "down",  # XLabs
    ".up.weight": "up",
}
_WHOLE_SUFFIXES = {"weight": "weight", "bias": "bias", "scale": "weight"}  # `scale` is BFL's.
_PEFT_PARTS = re.compile(r"\bbase_model\.model\.|\bbase_layer\.|\.default(?=\.weight$|\.bias$|$)")
_LYCORIS = re.compile(r"\.(hada|lokr|oft)_\w+$")
_PEFT_PREFIX = "base_model.model."
_CONFIG_METADATA = "lora_adapter_metadata"


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation | None:
    """None unless `base` is a pipeline, or the component of one that `adapter` is for."""
    if isinstance(base, Pipeline):
        return _Reader(base, base.components(), adapter).read()
    component = flux_component(base)
    # T5 and CLIP are also models in their own right, whose adapters name no component.
    if component == "transformer" or (
        component and any(key.startswith(tuple(PREFIXES)) for key in adapter.tensors)
    ):
        return _Reader(base, {component: base}, adapter).read()
    return None


class _Reader:
    def __init__(
        self, base: Checkpoint, components: dict[str, Checkpoint], adapter: OpenAdapter
    ) -> None:
        self._base, self._adapter, self._result = base, adapter, Translation()
        self._places = {name: places_by_name(part) for name, part in components.items()}
        self._configs = _configs(adapter, list(components))
        self._claims: dict[tuple[str, str], str] = {}
        self._passengers = UnmatchedKeys()
        self._untargeted: list[str] = []
        # diffusers goes by a file's keys, but PEFT by its config.
        self._is_pefts = adapter.config is not None and all(
            key.startswith(_PEFT_PREFIX) for key in adapter.tensors
        )
        self._keys: dict[str, str] = {}  # From the form that is matched to the key as it is.
        for key in adapter.tensors:
            if (earlier := self._keys.setdefault(_PEFT_PARTS.sub("", key), key)) != key:
                self._refuse(key, f"and {quote(earlier)} are the same tensor; keep one")

    def read(self) -> Translation:
        result, adapter = self._result, self._adapter
        if other := next(filter(_LYCORIS.search, self._keys), None):
            raise CheckpointError(
                f"{adapter} is a LyCORIS adapter (it has {quote(other)}); only LoRA is supported"
            )
        modules, whole = group_by_module(self._keys, _SUFFIXES, result.problems)
        if not modules and not result.problems:
            raise CheckpointError(f"{adapter} is no LoRA: its keys are {quote_some(whole, 2)}")
        for module, roles in modules.items():
            self._read_module(module, roles)
        for name in whole:
            self._read_whole(name, modules)
        refuse_untargeted(result, self._untargeted)
        self._passengers.settle(result, str(adapter), self._base.source, self._places)
        if self._is_pefts and (config := self._configs.get("transformer")):
            check_against_config(
                self._base.select(self._start("transformer")),
                config,
                result,
                self._start("transformer"),
            )
        if adapter.request.alpha is not None and any("alpha" in r for r in modules.values()):
            reason = "the given alpha does not apply to the modules that have one in the file"
            result.notes.append(Note("warning", str(adapter), reason))
        return result

    def _read_module(self, module: str, roles: Roles) -> None:
        component, path = _split(module)
        places = self._find(component, path.removesuffix(".scale"), list(roles.values()))
        if not places:
            return
        config = self._configs.get(component) if self._is_pefts else None
        if config and config.targets and not config.targets.selects(path):
            self._untargeted += [self._keys[name] for name in roles.values()]
            return
        for name, attribute, change in self._changes(component, path, roles):
            self._add(name, component, places, attribute, change)

    def _changes(
        self, component: str, path: str, roles: Roles
    ) -> Iterator[tuple[str, str, Update]]:
        """The key, the attribute of the module, and what happens to it."""
        tensors = {role: self._tensor(name) for role, name in roles.items()}
        scale = 1.0
        if "down" in roles:
            down, magnitude = tensors["down"], tensors.get("magnitude")
            scale = self._scale(component, path, roles, down.shape[0] if down.shape else 0)
            embeds = roles["down"].endswith("embedding_A")
            per_input = (
                magnitude is not None and magnitude.shape[:1] == (1,) and magnitude.numel() > 1
            )
            # PEFT's convolutions have a length for each output in [1, out, 1, 1].
            per_input &= roles.get("magnitude", "").endswith(".dora_scale")
            yield (
                roles["up"],
                "weight",
                LowRank(tensors["up"], down, scale, embeds, magnitude, per_input),
            )
        if "up_bias" in roles and "down" not in roles:
            self._refuse(roles["up_bias"], "has no LoRA to go with")
        elif "up_bias" in roles:
            yield roles["up_bias"], "bias", Delta(tensors["up_bias"], scale)
        if "delta" in roles:
            yield roles["delta"], "weight", Delta(tensors["delta"])
        if "bias_delta" in roles:
            yield roles["bias_delta"], "bias", Delta(tensors["bias_delta"])

    def _read_whole(self, name: str, adapted: Container[str]) -> None:
        """Control LoRAs bring their own norms, and PEFT saves biases and `modules_to_save`."""
        module, _, suffix = name.rpartition(".")
        owner = module.rpartition(".")[0] if suffix in _WHOLE_SUFFIXES else module
        if owner in adapted:
            self._refuse(name, "belongs to no known LoRA format, but may change its module's LoRA")
            return
        if suffix not in _WHOLE_SUFFIXES:
            cure = f"to go without it, as for a trained embedding, {TO_DROP_KEYS}"
            self._refuse(name, f"belongs to no known LoRA format; {cure}")
            return
        component, path = _split(module)
        if places := self._find(component, path, [name]):
            change = Replacement(self._tensor(name))
            self._add(name, component, places, _WHOLE_SUFFIXES[suffix], change)

    def _find(self, component: str, path: str, names: list[str]) -> list[FusedPart]:
        """Where a module is in the base. If nowhere, its keys are unmatched."""
        name = underscored(path)
        places = self._places.get(component, {}).get(name, [])
        self._passengers.add(component, name, [self._keys[n] for n in names], found=bool(places))
        return places

    def _start(self, component: str) -> str:
        """What the base's names have in front of a component's own."""
        return f"{component}." if isinstance(self._base, Pipeline) else ""

    def _add(
        self, name: str, component: str, places: list[FusedPart], attribute: str, change: Update
    ) -> None:
        height = max(rows.stop for place in places for rows in place.rows)
        is_cut = len(places) > 1 or len(places[0].rows) > 1
        if is_cut and any(value.shape[:1] != (height,) for value in _by_row(change).values()):
            self._refuse(name, f"does not have the module's {height} rows; it is for another base")
            return
        if len(places) > 1 and isinstance(change, LowRank) and change.per_input:
            self._refuse(name, "is DoRA along the inputs of a fused module, which is unsupported")
            return
        for place in places:
            target = f"{self._start(component)}{place.module}.{attribute}"
            # Some files hold one LoRA in two dialects. Adding both would double it.
            claim = target, "up_bias" if name.endswith("lora_B.bias") else type(change).__name__
            if (earlier := self._claims.setdefault(claim, name)) != name:
                self._refuse(name, f"and {quote(self._keys[earlier])} both change {quote(target)}")
            elif place.module == "x_embedder" and _widens(change, self._base[target]):
                self._refuse(name, "takes a control image too, which FluxPipeline cannot give it")
            else:
                own = _for_rows(change, place.rows) if is_cut else change
                self._result.edits.append(Edit(self._keys[name], target, own, tied=True))

    def _scale(self, component: str, path: str, roles: Roles, rank: int) -> float:
        if "alpha" not in roles:
            config = self._configs.get(component)
            return config.scale(path, rank) if config else 1.0
        alpha = _number(self._tensor(roles["alpha"]))
        if not math.isfinite(alpha):
            self._refuse(roles["alpha"], "must be one finite number")
        return alpha / max(rank, 1)

    def _tensor(self, name: str) -> LazyTensor:
        return self._adapter.tensors[self._keys[name]]

    def _refuse(self, name: str, predicate: str) -> None:
        self._result.problems.append(f"{quote(self._keys.get(name, name))} {predicate}")


def _split(module: str) -> tuple[str, str]:
    """The component, and the module's name within it."""
    prefix = next((prefix for prefix in PREFIXES if module.startswith(prefix)), "")
    return PREFIXES.get(prefix, "transformer"), module.removeprefix(prefix)


def _configs(adapter: OpenAdapter, components: list[str]) -> dict[str, LoraConfig]:
    """What scales each component's modules that have no `.alpha`. Without any, the scale is 1."""
    request = adapter.request
    if adapter.config is not None or request.config is not None:
        return dict.fromkeys(components, lora_config(adapter))
    origin = f"the {_CONFIG_METADATA} of {adapter}"
    saved = parse_object(adapter.metadata.get(_CONFIG_METADATA, "{}"), origin)
    # A pipeline saves the settings under each component's name, and a model saves them bare.
    sections: dict[str, dict[str, object]] = {}
    for key, value in saved.items():
        component, setting = _split(key)
        sections.setdefault(component, {})[setting] = value
    configs = {name: LoraConfig.parse(values, origin) for name, values in sections.items()}
    if request.alpha is None:
        return configs
    given = lora_config(adapter)
    return {n: dataclasses.replace(configs.get(n, given), alpha=given.alpha) for n in components}


def _number(value: LazyTensor) -> float:
    """NaN unless it is a single real number. A LoRA has hundreds, so they bypass the engine."""
    import torch

    if value.numel() != 1 or value.element.bits % 8 or value.dtype.is_complex:
        return math.nan
    if not isinstance(value, Stored):
        return float(value.read())
    data = bytearray(value.file.read(value.offset, value.nbytes))
    return float(torch.frombuffer(data, dtype=value.dtype))


def _by_row(change: Update) -> dict[str, LazyTensor]:
    """The fields of a change that have a row for each row of the weight."""
    names = ("up",) if getattr(change, "per_input", False) else ("up", "magnitude", "value")
    fields = ((name, getattr(change, name, None)) for name in names)
    return {name: value for name, value in fields if value is not None}


def _for_rows(change: Update, rows: tuple[range, ...]) -> Update:
    """The part of a change that is for `rows`, in their order. `down` serves all parts."""

    def taken(value: LazyTensor) -> LazyTensor:
        parts = tuple(value.narrow(0, part.start, len(part)) for part in rows)
        shape = (sum(map(len, rows)), *value.shape[1:])
        return parts[0] if len(parts) == 1 else Joined(parts, 0, shape, value.element)

    fields = {name: taken(value) for name, value in _by_row(change).items()}
    return dataclasses.replace(change, **fields)  # type: ignore[arg-type]


def _widens(change: Update, weight: LazyTensor) -> bool:
    return isinstance(change, LowRank) and change.down.shape[1:] > weight.shape[1:]
