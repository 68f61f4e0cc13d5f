"""Holding a LoRA's file against its PEFT config, which says what the file must have.

Where they disagree, one of them is not as training left it. PEFT mostly warns, and we refuse.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator

from shardload.loader.adapters.edits import Delta, LowRank, NewRows, Replacement, Translation
from shardload.loader.adapters.peft_config import LoraConfig
from shardload.loader.adapters.targets import (
    LANGUAGE_MODEL,
    BaseNames,
    Targets,
    as_in_memory,
    stacks_of,
)
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings, text_settings
from shardload.loader.core.errors import pattern_of, quote, quote_some
from shardload.loader.core.names import is_head, is_table
from shardload.loader.core.report import Note

_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d{1,9})\.(self_attn\.[kv]_)?")
_TRUNKS = ("model.", "transformer.")
TO_DROP_KEYS = "give the adapter as shardload.open_checkpoint(path).ignore(pattern)"


def refuse_untargeted(result: Translation, keys: Collection[str]) -> None:
    """For keys that PEFT would not load, because the config has no place for them."""
    if keys:
        result.problems.append(
            f"its config does not ask for {quote_some(keys, 2)}; give the config that it was "
            f"trained with, or to go without those keys, {TO_DROP_KEYS}"
        )


def check_against_config(
    base: Checkpoint, config: LoraConfig, result: Translation, prefix: str = ""
) -> None:
    """Add what the edits of `result` leave undone to its problems and notes.

    The edits' targets have `prefix` in front of the names of `base`.
    """
    if config.targets and result.edits and not result.problems:
        edits = [dataclasses.replace(e, target=e.target.removeprefix(prefix)) for e in result.edits]
        _Audit(base, config, dataclasses.replace(result, edits=edits)).run(config.targets)


class _Audit:
    def __init__(self, base: Checkpoint, config: LoraConfig, result: Translation) -> None:
        self._config, self._result, self._names = config, result, BaseNames(base)
        names = _built_names(base, _names_in_reach(base, config, result))
        self._shapes = {name: base.tensors[name].shape for name in names}
        self._is_for_text = any(
            LANGUAGE_MODEL in edit.target and LANGUAGE_MODEL not in edit.key
            for edit in result.edits
            if not is_table(edit.target)
        )
        if self._is_for_text:  # Training has not built the other towers.
            shapes = self._shapes.items()
            self._shapes = {n: shape for n, shape in shapes if LANGUAGE_MODEL in n or is_head(n)}
        tie = find_tie(base)
        self._is_tied = bool(tie and tie.head)
        if tie:
            self._shapes |= dict.fromkeys(tie.names, tie.stored.shape)
        self._done: dict[type, set[str]] = {LowRank: set(), Delta: set(), Replacement: set()}
        for kind, target in {(type(edit.change), edit.target) for edit in result.edits}:
            self._done.setdefault(kind, set()).update((target, self._names.essence(target)))

    def run(self, targets: Targets) -> None:
        config = self._config
        lacking = self._lacking(self._targeted(targets), LowRank)
        cure = "name them in exclude_modules, or the others in layers_to_transform"
        self._settle_lack("a LoRA", lacking, cure)
        adapted = (name for name in self._shapes if name in self._done[LowRank])
        own = [name.removesuffix("weight") + "bias" for name in adapted]
        own = [name for name in own if len(self._shapes.get(name, ())) == 1]
        every = [n for n, shape in self._shapes.items() if n.endswith(".bias") and len(shape) == 1]
        trained = {"lora_only": own, "all": every}.get(config.trained_biases, [])
        lacking = self._lacking(trained, Replacement)
        # Many releases of PEFT saved none for "lora_only". They are lost all the same.
        self._settle_lack("a trained bias", lacking, 'set bias to "none"')
        lacking = self._lacking(own if config.lora_bias else [], Delta)
        self._settle_lack("a LoRA bias", lacking, "set lora_bias to false")
        self._check_saved_modules()
        self._check_tokens()
        self._warn_if_unmatched("rank_pattern", config.ranks.unused())
        self._warn_if_unmatched("alpha_pattern", config.alphas.unused())

    def _targeted(self, targets: Targets) -> list[str]:
        """The base's tensors that the config adapts. Reports the settings that select none."""
        config, found = self._config, []
        modules, parameters = dict(targets.modules.entries), dict.fromkeys(config.parameters)
        excludes = False
        seen = set(map(pattern_of, self._done[LowRank]))
        for name, shape in self._shapes.items():
            module = name.removesuffix(".weight")
            if not config.parameters and not targets.may_name(module):
                continue
            spellings = self._spellings(module)
            excludes = excludes or any(map(targets.excluded.matching, spellings))
            if len(shape) < 2:
                continue
            if by_parameter := config.selecting_parameters(
                *self._spellings(name), *stacks_of(name)
            ):
                found.append(name)
            elif module != name and targets.selects(*spellings) and not config.saves(module):
                # A file does not say which of its matrices are linear layers.
                is_linear = module.endswith("_proj") or pattern_of(name) in seen
                found += [name] if is_linear or not targets.modules.is_all_linear else []
            for entry in by_parameter:
                parameters.pop(entry, None)
            for spelling in spellings if modules else ():
                for entry in targets.modules.matching(spelling):
                    modules.pop(entry, None)
        # The adapter's own keys may spell a module as the config does, unlike the base.
        keys = "".join({f".{edit.key}" for edit in self._result.edits})
        self._report_unmatched("target_modules", [m for m in modules if f".{m}." not in keys])
        self._warn_if_unmatched("target_parameters", parameters)
        self._warn_if_unmatched("exclude_modules", () if excludes else targets.excluded.entries)
        return found

    def _spellings(self, name: str) -> tuple[str, ...]:
        """Files may lack the prefix that the model's body has in memory."""
        if self._is_for_text:
            name = name.replace(f"{LANGUAGE_MODEL}.", "")
        if name.startswith(_TRUNKS) or is_head(name) or is_head(f"{name}.weight"):
            return (name,)
        return (name, *(trunk + name for trunk in _TRUNKS))

    def _check_saved_modules(self) -> None:
        entries: dict[str, list[str]] = {entry: [] for entry in self._config.saved_modules or ()}
        for name in self._shapes if entries else ():
            if name.endswith((".weight", ".bias")):
                for entry in self._config.saves(name.rpartition(".")[0]):
                    entries[entry].append(name)
        self._report_unmatched("modules_to_save", [e for e, names in entries.items() if not names])
        for entry, names in entries.items():
            lacking = self._lacking(names, Replacement)
            kinds = set(map(pattern_of, set(names).difference(lacking)))
            # Training may have left out names of another kind, such as a vision tower's, and may
            # have known a renamed module by either name.
            certain = (name for name in lacking if as_in_memory(name) == name)
            if any(not kinds or pattern_of(name) in kinds for name in certain):
                self._result.problems.append(
                    f"modules_to_save has {quote(entry)}, but the file lacks "
                    f"{quote_some(lacking, 2)}; save the adapter again, with all its tensors"
                )
            else:
                self._warn_of_lack("a trained copy", lacking)

    def _check_tokens(self) -> None:
        rows = [(e.target, e.change) for e in self._result.edits if isinstance(e.change, NewRows)]
        for tail, ids in self._config.token_indices.items():
            follows = not tail or (self._is_tied and is_table(f"{tail}.weight"))
            ending = self._names.essence(f"{tail}.weight")
            if ids and not any(
                change.indices == ids and (follows or self._names.essence(name).endswith(ending))
                for name, change in rows
            ):
                self._result.problems.append(
                    f"trainable_token_indices has {quote(ids)}, but the file lacks those rows of "
                    f"{quote(tail) if tail else 'the embedding'}; save the adapter again"
                )

    def _lacking(self, names: Iterable[str], kind: type) -> list[str]:
        done = self._done[kind]
        shares_tables = self._config.keeps_ties and self._is_tied and any(map(is_table, done))
        return [
            name
            for name in names
            if name not in done
            and self._names.essence(name) not in done
            and not (shares_tables and is_table(name))
        ]

    def _settle_lack(self, what: str, names: list[str], cure: str) -> None:
        """Training may never have built a whole tower, or have had its experts in stacks, which
        `target_modules` does not reach. Any other gap is something that the file has lost.
        """
        if not names:
            return
        edited = {self._names.essence(edit.target) for edit in self._result.edits}
        towers = set(map(_tower, edited))
        has_experts = self._config.parameters or any(".experts." in name for name in edited)
        lost = [
            name
            for name in names
            if is_table(name) or _tower(self._names.essence(name)) in towers
            if has_experts or ".experts." not in name
        ]
        if lost:
            self._result.problems.append(
                f"its config promises {what} for {quote_some(lost, 3)}, which its file lacks; "
                f"save the adapter again, or if those were not trained, {cure}"
            )
        self._warn_of_lack(what, names)

    def _warn_of_lack(self, what: str, names: Collection[str]) -> None:
        if names:
            self._warn(
                f"it promises {what} for {quote_some(names, 3)}, which the adapter's file lacks; "
                "the base's values stay there"
            )

    def _warn_if_unmatched(self, key: str, entries: Collection[str]) -> None:
        if entries:
            self._warn(f"nothing matches {quote_some(entries, 3)} in {key}")

    def _report_unmatched(self, key: str, entries: Collection[str]) -> None:
        """Trainers list the names of many architectures here, so PEFT does not warn."""
        if entries:
            self._result.notes.append(
                Note("skipped", key, f"nothing matches {quote_some(entries)}")
            )

    def _warn(self, reason: str) -> None:
        self._result.notes.append(Note("warning", self._config.origin, reason))


def _tower(name: str) -> str:
    """What comes before the layer's number. An encoder and its decoder are trained as one."""
    return re.sub(r"(en|de)(?=coder)|single_|\.\d+\..*", "", name)


def _names_in_reach(base: Checkpoint, config: LoraConfig, result: Translation) -> Iterable[str]:
    """Without the weights of single experts, if neither the config nor the file touches any."""
    others, experts = base.experts_apart
    if config.parameters or config.saved_modules or not config.targets:
        return base
    if any(".experts." in edit.target for edit in result.edits):
        return base
    for ending in experts:
        if ending.endswith(".bias") or config.targets.may_name(ending.removesuffix(".weight")):
            return base
    return others


def _built_names(base: Checkpoint, names: Iterable[str]) -> Iterator[str]:
    """Without what files have and transformers drops.

    Those are the layers for multi-token prediction, and K and V of layers that reuse another's.
    """
    config = Settings(text_settings(base.config or {}))
    depth = config.size("num_hidden_layers") if config.get("num_hidden_layers") else math.inf
    sharing = config.size("num_kv_shared_layers", 0, minimum=0)
    for name in names:
        layer = _LAYER.match(name)
        is_beyond = layer and int(layer[1]) >= depth - (sharing if layer[2] else 0)
        if not is_beyond and ".mtp" not in f".{name}":
            yield name
