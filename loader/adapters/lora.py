"""The dialects of PEFT, loralib and fish-speech, which differ in their names."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from shardload.loader.adapters.config_checks import check_against_config, refuse_untargeted
from shardload.loader.adapters.edits import (
    Delta,
    Edit,
    LowRank,
    NewRows,
    Replacement,
    Translation,
    Update,
)
from shardload.loader.adapters.esft import ESFT_CONFIG
from shardload.loader.adapters.peft_config import LoraConfig, lora_config
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.adapters.stacked import Pair, expert_edits, targeted_parameters
from shardload.loader.adapters.targets import BaseNames, stacks_of
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, quote_some
from shardload.loader.core.names import OUTER_WRAPPERS, is_embedding, is_head, is_table
from shardload.loader.core.report import Note
from shardload.loader.core.values import Shape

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


_LORALIB_EMBEDDING = re.compile(r"(emb(?![^.]*(proj|linear|dense|fc|out))[^.]*|wte|wpe)\.lora_A$")
# All models of transformers that have `Conv1D` layers, and the names of those.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


def is_for_embedding(down_key: str) -> bool:
    return down_key.endswith(".lora_embedding_A") or bool(_LORALIB_EMBEDDING.search(down_key))


def transposed_linears(
    base: Checkpoint, lora: LoraConfig, shapes: Mapping[str, tuple[Shape, Shape]]
) -> tuple[set[str], list[Note]]:
    """The adapted modules whose weights are stored as [in, out].

    PEFT goes by each module's class, whatever `fan_in_fan_out` says, and files record no classes.
    `shapes` has, for each adapted module, the shape of its weight and that of `up @ down`.
    """
    config = base.config or {}
    named = {module for module in shapes if module.endswith(_CONV1D_MODULES)}
    if config.get("model_type") in CONV1D_MODELS:
        return named, []
    if not lora.fan_in_fan_out:
        return set(), []
    oblong = {m: own == product[::-1] for m, (own, product) in shapes.items() if own != own[::-1]}
    turned = {module for module, is_turned in oblong.items() if is_turned}
    squares = {m for m in shapes if m not in oblong and not is_head(f"{m}.weight")}
    if config.get("model_type") and not turned:
        squares = squares & named if config.get("auto_map") else set()
    signs = {is_turned for module, is_turned in oblong.items() if not is_head(f"{module}.weight")}
    if not squares or signs == {False}:
        note = Note("skipped", "fan_in_fan_out", "the adapted layers are nn.Linear")
        return turned, [] if turned else [note]
    if signs == {True} or squares <= named:
        return turned | squares, []
    if lora.version and not signs:  # PEFT corrects the flag to the layers' class before it saves.
        reason = "'fan_in_fan_out' is followed, as PEFT saved it: these squares are transposed"
        return turned | squares, [Note("warning", lora.origin, reason)]
    raise CheckpointError(
        f"{lora.origin} sets fan_in_fan_out, but nothing tells whether the square weights of "
        f"{quote_some(sorted(squares - named), 2)} are transposed. For nn.Linear, set it to false "
        "or give the base's config; for Conv1D, merge the adapter with PEFT"
    )


_SUFFIXES: dict[str, Role] = {
    **COMMON_SUFFIXES,
    ".token_adapter.trainable_tokens_delta": "new_rows",
}
_PREFIX = re.compile(rf"^(?:(?:{'|'.join(sorted(OUTER_WRAPPERS))}|model)\.)*base_model\.model\.")
# The state dict of a live model has the adapter's name, usually "default", after these parts.
ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_\w+))"
    r"\.(?!weight$|bias$)([^.]+)"
)
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")
_OF_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")


def in_the_base(name: str) -> str:
    """What a frozen tensor of a PEFT model is called without PEFT."""
    return _WRAPPING.sub("", _PREFIX.sub("", name))


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation:
    result = Translation()
    keys = _as_saved(adapter, result.problems)
    modules, whole = group_by_module(keys, _SUFFIXES, result.problems)
    if not modules and not result.problems and adapter.config is None:
        raise CheckpointError(
            f"{adapter} is no LoRA: it has keys such as {quote_some(keys, 2)}. If it is an ESFT "
            f"adapter, put its {ESFT_CONFIG} beside it or give that file as its config"
        )
    config = lora_config(adapter)
    loralib = any(name.endswith(".lora_A") for name in keys)
    reader = _Reader(base, adapter, config, keys, result)
    modules, whole, untargeted = reader.targeted(modules, whole)
    for name in whole:
        reader.read_whole(name, loralib=loralib)
    reader.read_modules(modules)
    refuse_untargeted(result, untargeted)
    check_against_config(base, config, result)
    return result


def _as_saved(adapter: OpenAdapter, problems: list[str]) -> dict[str, str]:
    """Each key without PEFT's prefix and the adapter's name, mapped to the key as it is."""
    names = {found[2] for key in adapter.tensors if (found := ADAPTER_NAME.search(key))}
    if len(names) > 1:
        raise CheckpointError(
            f"{adapter} holds several adapters, {quote_some(sorted(names))}; save one by itself"
        )
    keys: dict[str, str] = {}
    for key in adapter.tensors:
        earlier = keys.setdefault(ADAPTER_NAME.sub(r"\1", _PREFIX.sub("", key)), key)
        if earlier != key:
            problems.append(f"{quote(key)} and {quote(earlier)} are the same tensor; keep one")
    return keys


class _Reader:
    def __init__(
        self,
        base: Checkpoint,
        adapter: OpenAdapter,
        config: LoraConfig,
        keys: dict[str, str],
        result: Translation,
    ) -> None:
        self._base, self._keys, self._result = base, keys, result
        self._tensors = {name: adapter.tensors[key] for name, key in keys.items()}
        self._config = config
        self._names = BaseNames(base)
        paths = [_WRAPPING.sub("", name) for name in keys]
        self._has_both_tables = any(map(is_embedding, paths)) and any(map(is_head, paths))

    def targeted(
        self, modules: dict[str, Roles], whole: list[str]
    ) -> tuple[dict[str, Roles], list[str], list[str]]:
        """Those of `modules` and `whole` that the config asks for, and the keys of the others."""
        dropped = {m for m, roles in modules.items() if "down" in roles and not self._is_target(m)}
        names = {name for module in dropped for name in modules[module].values()}
        names |= {f"{module}.base_layer.bias" for module in dropped}
        if self._config.lora_bias is False:
            names |= {roles["up_bias"] for roles in modules.values() if "up_bias" in roles}
        kept = {
            module: {role: name for role, name in roles.items() if name not in names}
            for module, roles in modules.items()
            if module not in dropped
        }
        others = [key for name, key in self._keys.items() if name in names]
        return kept, [name for name in whole if name not in names], others

    def _is_target(self, wrapped: str) -> bool:
        config, module = self._config, _WRAPPING.sub("", wrapped)
        weight = f"{module}.weight"
        if config.targets is None or config.selecting_parameters(weight, *stacks_of(weight)):
            return True
        stored, part = self._names.place(weight)
        if stored not in self._base and not is_table(weight):
            # What the base lacks is refused later, and stacked experts are no `target_modules`.
            is_stack = module.endswith("experts") and bool(config.parameters)
            return not is_stack or bool(targeted_parameters(module, config))
        if config.saves(module) and weight in self._keys:
            return False
        tie = find_tie(self._base) if is_table(weight) and config.keeps_ties else None
        if tie and tie.head:  # PEFT adapts the other side of the tie unasked.
            sides = (name.removesuffix(".weight") for name in tie.names)
            return any(map(config.targets.selects, (module, *sides)))
        return config.targets.selects(module, module if part else stored.removesuffix(".weight"))

    def read_whole(self, name: str, *, loralib: bool) -> None:
        """A tensor that was saved as it is: a bias, a module to save, or a resized embedding."""
        key, path = self._keys[name], _WRAPPING.sub("", name)
        if name.endswith(".trainable_tokens_original"):
            self._result.notes.append(Note("skipped", key, "PEFT's copy of rows of the base"))
            return
        if _OF_TRAINING.search(name):
            self._result.notes.append(Note("skipped", key, "only training uses it"))
            return
        if twin := self._stored_twin(path):
            self._result.notes.append(Note("skipped", key, f"it is tied to {twin}"))
            return
        if loralib and not name.endswith(".bias"):
            self._result.problems.append(
                f"{quote(key)} is a whole weight, which loralib may have merged already; "
                "save only the LoRA, with lora_state_dict"
            )
            return
        copied = name.endswith(".base_layer.weight") or is_table(path)
        frozen = ".original_module." in name or (copied and not self._is_trained(name, path))
        tied = frozen or (self._config.keeps_ties and self._has_both_tables)
        self._add(name, path, Replacement(self._tensors[name], frozen), tied=tied)

    def _stored_twin(self, path: str) -> str | None:
        """BERT's head and its decoder share a bias. PEFT saves both names, and a base has one."""
        owner = path.removesuffix(".bias").removesuffix(".decoder")
        names = {f"{owner}.bias", f"{owner}.decoder.bias"}
        if path not in names or self._names.find(path) or self._config.saves(f"{owner}.decoder"):
            return None
        (twin,) = names - {path}
        is_saved = any(_WRAPPING.sub("", name) == twin for name in self._keys)
        return twin if is_saved and self._names.find(twin) else None

    def _is_trained(self, name: str, path: str) -> bool:
        if ".modules_to_save." in name:
            return True
        saved = self._config.saved_modules
        if saved is None:  # No config says, but PEFT never copies one table alone and unadapted.
            return ".base_layer." not in name and not self._has_both_tables
        if self._config.keeps_ties and is_table(path):
            return any(is_table(f"{module}.weight") for module in saved)
        return any(f".{module}." in f".{path}" for module in saved)

    def read_modules(self, modules: dict[str, Roles]) -> None:
        experts: dict[str, list[Roles]] = {}
        tables = {m: roles for m, roles in modules.items() if is_table(f"{m}.weight")}
        # Where PEFT does tie factors, it saves them under each name. Scales stay each one's own.
        scales = [self._scale(m, roles) for m, roles in tables.items() if "down" in roles]
        tied = self._config.keeps_ties and len(scales) > 1 and len(set(scales)) == 1
        turned = self._transposed(modules)
        # Of the wrappers around one module, the innermost has the longest name.
        for wrapped in sorted(modules, key=lambda name: -name.count(".base_layer")):
            module, roles = _WRAPPING.sub("", wrapped), modules[wrapped]
            if targeted_parameters(module, self._config) and not self._is_linear(module):
                experts.setdefault(module, []).append(roles)
                continue
            if "new_rows" in roles:
                self._read_new_rows(module, roles["new_rows"])
            if "down" in roles:
                self._read_pair(module, roles, tied=tied, transposed=wrapped in turned)
            elif "up_bias" in roles:
                self._result.problems.append(f"{quote(roles['up_bias'])} has no LoRA to go with")
        for module, wrappers in experts.items():
            self._result.edits += self._expert_edits(module, wrappers)

    def _scale(self, module: str, roles: Roles) -> float:
        weight, down = f"{module}.weight", self._tensors[roles["down"]]
        path = weight if self._config.selecting_parameters(weight) else module
        return self._config.scale(path, down.shape[0] if down.shape else 0)

    def _is_linear(self, module: str) -> bool:
        """A bare `down_proj` in `target_parameters` seems to fit any module."""
        return is_head(f"{module}.weight") or bool(self._names.find(f"{module}.weight"))

    def _expert_edits(self, module: str, wrappers: list[Roles]) -> Iterator[Edit]:
        parameters = targeted_parameters(module, self._config)
        if len(parameters) != len(wrappers) or any(r.keys() != {"up", "down"} for r in wrappers):
            raise CheckpointError(
                f"{quote(module)} needs a plain LoRA for each of {quote_some(parameters)}, "
                f"which the config targets, but has {len(wrappers)}"
            )
        pairs = {
            name: Pair(self._keys[r["down"]], self._tensors[r["up"]], self._tensors[r["down"]])
            for name, r in zip(parameters, wrappers, strict=True)
        }
        return expert_edits(self._base, self._names, self._config, module, pairs)

    def _read_pair(self, module: str, roles: Roles, *, tied: bool, transposed: bool) -> None:
        config, name, weight = self._config, roles["down"], f"{module}.weight"
        down, up = self._tensors[name], self._tensors[roles["up"]]
        magnitude = self._tensors[roles["magnitude"]] if "magnitude" in roles else None
        if config.dora not in (None, magnitude is not None):
            has = "lacks its" if config.dora else "has a"
            self._result.problems.append(
                f"{quote(module)} {has} DoRA magnitude, but use_dora is {config.dora}"
            )
        scale = self._scale(module, roles)
        change = LowRank(up, down, scale, transposed, magnitude)
        self._add(name, weight, change, tied=tied and magnitude is None)
        if bias := roles.get("up_bias"):
            self._add(bias, f"{module}.bias", Delta(self._tensors[bias], scale))

    def _transposed(self, modules: dict[str, Roles]) -> set[str]:
        pairs = {module: roles for module, roles in modules.items() if "down" in roles}
        embeddings = {
            module
            for module, roles in pairs.items()
            if is_for_embedding(roles["down"]) and not self._names.find(f"{module}.bias")
        }
        shapes = {}
        for module in pairs.keys() - embeddings:
            up, down = (self._tensors[pairs[module][role]].shape for role in ("up", "down"))
            stored = self._names.find(f"{module}.weight")
            if stored and len(own := self._base[stored].shape) == 2:
                shapes[module] = own, (*up[:1], *down[1:])
        linears, notes = transposed_linears(self._base, self._config, shapes)
        self._result.notes += notes
        return embeddings | linears

    def _read_new_rows(self, module: str, name: str) -> None:
        listed, weight = self._config.token_indices, f"{module}.weight"
        own = next((ids for tail, ids in listed.items() if tail and module.endswith(tail)), None)
        shared = [ids for tail, ids in listed.items() if not tail or is_embedding(f"{tail}.weight")]
        indices = own if own is not None else next(iter(shared), None)
        if indices is None:
            self._result.problems.append(
                f"{quote(self._keys[name])} has no trainable_token_indices in the config"
            )
            return
        # A tied head follows the embedding, unless the config gives it other tokens.
        tied = not any(
            is_head(f"{tail}.weight") and shared != [ids] for tail, ids in listed.items()
        )
        self._add(name, weight, NewRows(indices, self._tensors[name]), tied=tied)

    def _add(self, name: str, path: str, change: Update, *, tied: bool = False) -> None:
        target, part = self._names.place(path)
        self._result.edits.append(Edit(self._keys[name], target, change, part, tied))


_TEXT, _AUDIO = "text_model.model.", "audio_decoder."


def translate_fish_speech(base: Checkpoint, adapter: OpenAdapter) -> Translation | None:
    """Its LoRAs have the names that its loader gives the weights. None for the files' names."""
    if any(_TEXT in key or _AUDIO in key for key in adapter.tensors):
        return None
    result = translate(base.rename(_name_in_memory), adapter)
    stored = {_name_in_memory(name): name for name in base}
    result.edits = [
        dataclasses.replace(edit, target=stored.get(edit.target, edit.target))
        for edit in result.edits
    ]
    return result


def _name_in_memory(name: str) -> str:
    if not name.startswith(_AUDIO):
        return name.removeprefix(_TEXT)
    inner = name.removeprefix(_AUDIO)
    return inner if inner.startswith("codebook_embeddings.") else f"fast_{inner}"
