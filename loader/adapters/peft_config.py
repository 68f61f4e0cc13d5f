"""A LoRA's settings: from PEFT's JSON, from a YAML file, or from a name such as r_8_alpha_16."""

import dataclasses
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardload.loader.adapters.source import PEFT_CONFIG, OpenAdapter
from shardload.loader.adapters.targets import Overrides, Targets, listed_names, tails, whole_numbers
from shardload.loader.core.config import Fields, Settings, decoded
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource, read_whole
from shardload.loader.storage.paths import is_address
from shardload.loader.storage.sources import file_at

KEY = "lora_B_layout"
RANK_MAJOR, BY_EXPERT = "rank_major", "grouped_by_expert"


@dataclass(frozen=True)
class ExpertLayouts:
    """Which columns of `lora_B` belong to which of the stacked experts.

    PEFT takes one column for each expert in turn. Unsloth used to give each a run of columns.
    The shapes are the same, so only the config can tell, and Unsloth's older configs do not.
    """

    default: str | None = RANK_MAJOR
    """None if it may be either."""
    by_parameter: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def parse(cls, settings: Settings) -> "ExpertLayouts":
        mapping = settings.get("auto_mapping")
        is_unsloths = isinstance(mapping, dict) and mapping.get("unsloth_fixed")
        record = settings.within(settings.section("unsloth_fused_expert_lora"))
        record.choice("lora_A_layout", [BY_EXPERT], BY_EXPERT)
        default = _stated(record, _stated(settings, None if is_unsloths else RANK_MAJOR))
        parameters = record.within(record.section("parameters"))
        sections = {name: record.within(parameters.section(name)) for name in parameters.values}
        return cls(default, {name: _stated(each, default) for name, each in sections.items()})

    def of(self, parameter: str) -> str | None:
        return self.by_parameter.get(parameter, self.default)


def _stated(settings: Settings, default: str | None) -> str | None:
    if settings.get(KEY) is None:
        return default
    return settings.choice(KEY, [RANK_MAJOR, BY_EXPERT], RANK_MAJOR)


_HONOURED = """peft_type peft_version r lora_alpha use_rslora rank_pattern alpha_pattern use_dora
    target_modules exclude_modules layers_to_transform layers_pattern target_parameters bias
    lora_bias fan_in_fan_out modules_to_save trainable_token_indices ensure_weight_tying
    init_lora_weights auto_mapping lora_B_layout unsloth_fused_expert_lora"""
_OF_TRAINING = """task_type lora_dropout inference_mode base_model_name_or_path revision
    runtime_config megatron_config megatron_core qalora_group_size eva_config corda_config
    astra_config lora_ga_config loftq_config velora_config monteclora_config modules_to_tie
    target_modules_to_tie merge_weights"""
_OF_TRAINERS = """_target_ unsloth_training_method lora_dtype lorap_lr_ratio lorap_emb_lr
    loraplus_lr_ratio loraplus_lr_embedding unsloth_version transformers_version"""
_NOT_A_MERGE = {
    "alora_invocation_tokens": "an activated LoRA applies only after certain tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
    "layer_replication": "it changes the model's layers",
    "use_qalora": "QA-LoRA pools its input",
    "use_bdlora": "block-diagonal factors are stored in another layout",
    "kasa_config": "KaSA truncates the base's weights",
    "enable_lora": "the first releases of PEFT stored the parts of a fused layer in another layout",
}

FIELDS = Fields(
    honoured=frozenset(_HONOURED.split()),
    harmless=frozenset(f"{_OF_TRAINING} {_OF_TRAINERS}".split()),
    refused={
        key: f"that cannot be merged into weights: {why}" for key, why in _NOT_A_MERGE.items()
    },
    unknown="its effect on a merge is unknown. If it has none, remove it, or give a copy without "
    "it as config=; otherwise merge the adapter with the library that trained it",
)

_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")


def review(settings: Settings) -> None:
    """Reject what no merge can follow. A fork or a later PEFT may mean anything by a new key."""
    settings.review(FIELDS)
    init = settings.get("init_lora_weights", True)
    if not isinstance(init, bool) and str(init).lower() not in _PLAIN_INITS:
        settings.reject(
            "init_lora_weights",
            "such an adapter was trained on a rewritten base; convert it to a plain LoRA with "
            "PEFT, or set this to true if your base is the rewritten one",
        )


MAX_YAML_BYTES = 64_000

_CONFIG_NAME = re.compile(r"r_(\d{1,9})_alpha_(\d{1,9}(?:\.\d+)?)(?:_\w+)?")


@dataclass(frozen=True)
class LoraConfig:
    origin: str
    alpha: float
    rank: int | None = None
    """None if only alpha was given, so that any rank goes."""
    rslora: bool = False
    ranks: Overrides[int | None] = field(default_factory=lambda: Overrides({}, ""))
    alphas: Overrides[float] = field(default_factory=lambda: Overrides({}, ""))
    targets: Targets | None = None
    """None where no config says which modules are adapted."""
    trained_biases: str = "none"
    lora_bias: bool | None = None
    dora: bool | None = None
    fan_in_fan_out: bool = False
    keeps_ties: bool = False
    saved_modules: Collection[str] | None = None
    """None where there is no config to say."""
    parameters: Collection[str] = ()
    token_indices: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the end of a module's name. "" stands for the embedding."""
    expert_layouts: ExpertLayouts = field(default_factory=ExpertLayouts)
    version: tuple[int, ...] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> "LoraConfig":
        """From the content of an adapter_config.json. What no merge can follow is refused."""
        settings = Settings(values)
        settings.choice("peft_type", ["LORA"], "LORA")
        settings.check(origin)  # Another method's settings would only bury that message.
        review(settings)
        numbers = re.findall(r"\d{1,6}", str(settings.get("peft_version", "")))
        ranks, alphas = (
            settings.within(settings.section(key)) for key in ("rank_pattern", "alpha_pattern")
        )
        has_lora_bias = settings.get("lora_bias") is not None
        config = cls(
            origin,
            alpha=settings.number("lora_alpha", 8, positive=False),
            rank=settings.size("r", 8),
            rslora=settings.flag("use_rslora"),
            ranks=Overrides({str(p): ranks.size(p) for p in ranks.values}, origin),
            alphas=Overrides(
                {str(p): alphas.number(p, positive=False) for p in alphas.values}, origin
            ),
            targets=Targets.parse(settings, origin),
            trained_biases=str(settings.get("bias", "none")),
            lora_bias=settings.flag("lora_bias") if has_lora_bias else None,
            dora=settings.flag("use_dora"),
            fan_in_fan_out=settings.flag("fan_in_fan_out"),
            keeps_ties=settings.flag("ensure_weight_tying"),
            saved_modules=dict.fromkeys(listed_names(settings, "modules_to_save")),
            parameters=dict.fromkeys(listed_names(settings, "target_parameters")),
            token_indices=_token_indices(settings),
            expert_layouts=ExpertLayouts.parse(settings),
            version=tuple(map(int, numbers[:2])),
        )
        settings.check(origin)
        return config

    def scale(self, path: str, rank: int) -> float:
        """The factor of `up @ down` for a module, whose matrices must have the rank set for it."""
        expected = self.ranks.get(path, self.rank)
        if expected not in (None, rank):
            raise CheckpointError(
                f"{quote(path)} has a LoRA of rank {rank}, but {self.origin} says {expected}; "
                "give the config that it was trained with"
            )
        alpha = self.alphas.get(path, self.alpha)
        return alpha / max(math.sqrt(rank) if self.rslora else rank, 1)

    def selecting_parameters(self, *spellings: str) -> list[str]:
        """The entries of `target_parameters` that select the parameter with these names."""
        names = spellings if self.parameters else ()
        return [tail for name in names for tail in tails(name) if tail in self.parameters]

    def saves(self, module: str) -> list[str]:
        """The entries of `modules_to_save` that name `module`, or a module around it."""
        parts, saved = module.split("."), self.saved_modules or ()
        owners = (".".join(parts[: end + 1]) for end in range(len(parts) if saved else 0))
        return list(dict.fromkeys(t for owner in owners for t in tails(owner) if t in saved))


def lora_config(adapter: OpenAdapter) -> LoraConfig:
    """The adapter's settings, with the user's alpha. Guessing alpha would scale it wrongly."""
    request = adapter.request
    if adapter.config is not None:
        config = LoraConfig.parse(adapter.config, f"the config of {adapter}")
        if adapter.config.get("lora_alpha") is None and request.alpha is None:
            raise CheckpointError(
                f"{config.origin} has no lora_alpha, which sets the LoRA's strength; add the "
                "value that it was trained with (PEFT's default is 8), or give it as alpha="
            )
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


def _token_indices(settings: Settings) -> dict[str, list[int]]:
    value = settings.get("trainable_token_indices", {})
    by_module = value if isinstance(value, dict) else {"": value}
    found = {tail: ids for tail in by_module if (ids := whole_numbers(by_module[tail])) is not None}
    if len(found) == len(by_module):
        return found
    settings.reject("trainable_token_indices", "it must be a list of ids, or one for each module")
    return {}


def _named_or_yaml(given: str) -> LoraConfig:
    if is_address(given) or os.path.lexists(os.path.expanduser(given)):
        settings = Settings(_read_yaml(file_at(given)))
        settings.size("r")  # PEFT's defaults are not those of other trainers.
        settings.number("lora_alpha", positive=False)
        settings.check(given)
        # Other trainers' `target_modules` are words of their own, such as fish-speech's "fast_mlp".
        values = {str(k): v for k, v in settings.values.items() if k != "target_modules"}
        return dataclasses.replace(LoraConfig.parse(values, given), dora=None, targets=None)
    if named := _CONFIG_NAME.fullmatch(given.strip()):
        return LoraConfig(quote(given), alpha=float(named[2]), rank=int(named[1]))
    raise CheckpointError(
        f"the LoRA config {quote(given)} is neither a file nor a name such as r_8_alpha_16"
    )


def _read_yaml(file: ByteSource) -> dict[str, Any]:
    import yaml

    text = decoded(read_whole(file, MAX_YAML_BYTES)).strip("\0\x1a")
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
