"""A LoRA's settings: from PEFT's JSON, from a YAML file, or from a name such as r_8_alpha_16."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardload.loader.adapters.source import PEFT_CONFIG, OpenAdapter
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import read_whole
from shardload.loader.core.settings import Settings
from shardload.loader.sources.local import LocalFile

MAX_YAML_BYTES = 64_000
MAX_PATTERN_CHARACTERS = 10_000
MAX_PATTERN_SECONDS = 1.0

_READ = """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern fan_in_fan_out use_dora
    modules_to_save trainable_token_indices ensure_weight_tying target_parameters
    init_lora_weights task_type peft_version"""
# Settings of training only, or ones whose effect shows in the adapter's keys.
_HARMLESS = """target_modules exclude_modules layers_to_transform layers_pattern bias lora_bias
    lora_dropout inference_mode auto_mapping base_model_name_or_path revision runtime_config
    megatron_config megatron_core qalora_group_size eva_config corda_config astra_config
    lora_ga_config loftq_config modules_to_tie target_modules_to_tie merge_weights _target_"""
_KNOWN = frozenset(f"{_READ} {_HARMLESS}".split())
_NOT_A_MERGE = {
    "alora_invocation_tokens": "an activated LoRA applies only after certain tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
    "layer_replication": "it changes the model's layers",
    "use_qalora": "QA-LoRA pools its input",
    "use_bdlora": "block-diagonal factors are stored in another layout",
    "kasa_config": "KaSA truncates the base's weights",
}
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CONFIG_NAME = re.compile(r"r_(\d{1,9})_alpha_(\d{1,9}(?:\.\d+)?)(?:_\w+)?")
_PLAIN_PATTERN = re.compile(r"[\w.]+")


@dataclass(frozen=True)
class LoraConfig:
    origin: str
    alpha: float
    rank: int | None = None
    """None if only alpha was given, so that any rank goes."""
    rslora: bool = False
    ranks: Mapping[str, int] = field(default_factory=dict)
    alphas: Mapping[str, float] = field(default_factory=dict)
    dora: bool | None = None
    fan_in_fan_out: bool = False
    keeps_ties: bool = False
    saved_modules: Sequence[str] | None = None
    """None where there is no config to say."""
    parameters: Sequence[str] = ()
    token_indices: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the end of a module's name. "" stands for the embedding."""
    version: tuple[int, ...] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> "LoraConfig":
        """From the content of an adapter_config.json. What no merge can follow is refused."""
        settings = Settings(values)
        settings.choice("peft_type", ["LORA"], "LORA")
        settings.check(origin)  # Another method's settings would only bury that message.
        _reject_unmergeable(settings)
        ranks, alphas = (
            Settings(settings.section(key), settings.problems)
            for key in ("rank_pattern", "alpha_pattern")
        )
        version = re.findall(r"\d{1,6}", str(settings.get("peft_version", "")))
        config = cls(
            origin,
            alpha=settings.number("lora_alpha", 8, positive=False),
            rank=settings.size("r", 8),
            rslora=settings.flag("use_rslora"),
            ranks={pattern: ranks.size(pattern) for pattern in ranks.values},
            alphas={pattern: alphas.number(pattern, positive=False) for pattern in alphas.values},
            dora=settings.flag("use_dora"),
            fan_in_fan_out=settings.flag("fan_in_fan_out"),
            keeps_ties=settings.flag("ensure_weight_tying"),
            saved_modules=_names(settings, "modules_to_save"),
            parameters=_names(settings, "target_parameters"),
            token_indices=_token_indices(settings),
            version=tuple(map(int, version[:2])),
        )
        settings.check(origin)
        return config

    def scale(self, path: str, rank: int) -> float:
        """The factor of `up @ down` for a module, whose matrices must have the rank set for it."""
        expected = self._override(self.ranks, path, self.rank)
        if expected not in (None, rank):
            raise CheckpointError(
                f"{quote(path)} has a LoRA of rank {rank}, but {self.origin} says {expected}; "
                "give the config that it was trained with"
            )
        alpha: float = self._override(self.alphas, path, self.alpha)
        return alpha / max(math.sqrt(rank) if self.rslora else rank, 1)

    def _override(self, patterns: Mapping[str, Any], path: str, default: Any) -> Any:
        """As in PEFT, the first pattern wins that matches the path, or its tail after a dot."""
        matching = (value for key, value in patterns.items() if self._matches(key, path))
        return next(matching, default)

    def _matches(self, pattern: str, path: str) -> bool:
        # Some adapters list every module by name, and most such patterns are ruled out at once.
        if _PLAIN_PATTERN.fullmatch(pattern) and not all(p in path for p in pattern.split(".")):
            return False
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it can stop a runaway match.

        try:
            # Compiling unrolls counted repeats, which no time limit covers.
            repeats = math.prod(max(int(n[:9]), 1) for n in re.findall(r"\{\s*(\d+)", pattern))
            if len(pattern) * repeats > MAX_PATTERN_CHARACTERS:
                raise TimeoutError
            return bool(regex.match(rf"(.*\.)?({pattern})$", path, timeout=MAX_PATTERN_SECONDS))
        except (regex.error, RecursionError):
            fault = "is not a valid regular expression"
        except TimeoutError:
            fault = "takes too long to match; simplify it"
        raise CheckpointError(f"the pattern {quote(pattern)} in {self.origin} {fault}")


def lora_config(adapter: OpenAdapter) -> LoraConfig:
    """The adapter's settings, with the user's alpha. Guessing alpha would scale it wrongly."""
    request = adapter.request
    if adapter.config is not None:
        config = LoraConfig.parse(adapter.config, f"the config of {adapter}")
    elif request.config is not None:
        config = _named_or_yaml(os.fspath(request.config))
    elif request.alpha is not None:
        return LoraConfig("the given alpha", request.alpha)
    else:
        raise CheckpointError(
            f"{adapter} has no {PEFT_CONFIG}, and a LoRA's alpha is not in its weights; give "
            "--lora-alpha or --lora-config (a YAML file, or a name such as r_8_alpha_16) to "
            "`shardload merge`, or alpha= or config= to shardload.Adapter"
        )
    return config if request.alpha is None else dataclasses.replace(config, alpha=request.alpha)


def _reject_unmergeable(settings: Settings) -> None:
    for key, value in settings.values.items():
        if value and key in _NOT_A_MERGE:
            settings.reject(key, f"that cannot be merged into weights: {_NOT_A_MERGE[key]}")
        elif value and key not in _KNOWN:
            settings.reject(key, "its effect on a merge is unknown; remove it if it has none")
    init = settings.get("init_lora_weights", True)
    if not isinstance(init, bool) and str(init).lower() not in _PLAIN_INITS:
        settings.reject(
            "init_lora_weights",
            "such an adapter was trained on a rewritten base; convert it to a plain LoRA with "
            "PEFT, or set this to true if your base is the rewritten one",
        )


def _names(settings: Settings, key: str) -> list[str]:
    value = settings.get(key, [])
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    settings.reject(key, "it must be a list of names")
    return []


def _token_indices(settings: Settings) -> dict[str, list[int]]:
    value = settings.get("trainable_token_indices", {})
    by_module = value if isinstance(value, dict) else {"": value}
    if all(
        isinstance(ids, list) and all(type(i) is int for i in ids) for ids in by_module.values()
    ):
        return by_module
    settings.reject("trainable_token_indices", "it must be a list of ids, or one for each module")
    return {}


def _named_or_yaml(given: str) -> LoraConfig:
    path = Path(os.path.expanduser(given))
    if os.path.lexists(path):
        settings = Settings(_read_yaml(LocalFile.at(path)))
        settings.size("r")  # PEFT's defaults are not those of other trainers.
        settings.number("lora_alpha", positive=False)
        settings.check(given)
        return dataclasses.replace(LoraConfig.parse(settings.values, given), dora=None)
    if named := _CONFIG_NAME.fullmatch(given.strip()):
        return LoraConfig(quote(given), alpha=float(named[2]), rank=int(named[1]))
    raise CheckpointError(
        f"the LoRA config {quote(given)} is neither a file nor a name such as r_8_alpha_16"
    )


def _read_yaml(file: LocalFile) -> dict[str, Any]:
    import yaml

    data = read_whole(file, MAX_YAML_BYTES)
    text = data.decode(json.detect_encoding(data), errors="replace").strip("\ufeff\0\x1a")
    text = text.expandtabs(2).replace("\u00a0", " ")
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise CheckpointError(f"{file} uses YAML aliases; write the values out")
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is not valid YAML: {quote(str(error))}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise CheckpointError(f"{file} must give r and lora_alpha, as in `r: 8`")
    return documents[0]
