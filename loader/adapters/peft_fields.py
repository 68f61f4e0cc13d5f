"""What becomes of each setting in an adapter_config.json."""

import re

from shardload.loader.core.settings import Fields, Settings

_NEWEST_KNOWN = (0, 22)

_HONOURED = """peft_type peft_version r lora_alpha use_rslora rank_pattern alpha_pattern use_dora
    target_modules exclude_modules layers_to_transform layers_pattern target_parameters bias
    lora_bias fan_in_fan_out modules_to_save trainable_token_indices ensure_weight_tying
    init_lora_weights auto_mapping lora_B_layout unsloth_fused_expert_lora"""
_OF_TRAINING = """task_type lora_dropout inference_mode base_model_name_or_path revision
    runtime_config megatron_config megatron_core qalora_group_size eva_config corda_config
    astra_config lora_ga_config loftq_config velora_config monteclora_config modules_to_tie
    target_modules_to_tie merge_weights"""
_OF_TRAINERS = """_target_ unsloth_training_method lora_dtype lorap_lr_ratio lorap_emb_lr
    loraplus_lr_ratio loraplus_lr_embedding"""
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
    unknown="shardload does not know this setting, and merges as PEFT does, without it",
)

_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# How PEFT's forks name a variant of LoRA, as in `use_mora`, or another order of its values.
_VARIANT = re.compile(r"use_(?!q?lora$)\w*(lora|[dm]ora|vera)|\w+_layout", re.IGNORECASE)
_PEFT_OPTION = re.compile(r"use_\w+|\w+_config")
_ALPHA = re.compile(r"(lora_?|network_)?(alpha|scale|scaling)", re.IGNORECASE)


def review(settings: Settings, version: tuple[int, ...]) -> None:
    """Reject what no merge can follow, and unknown settings whose names say that they change it."""
    settings.review(FIELDS)
    for key in FIELDS.unlisted(filter(settings.get, map(str, settings.values))):
        if _VARIANT.fullmatch(key) or (version > _NEWEST_KNOWN and _PEFT_OPTION.fullmatch(key)):
            cure = "merge the adapter with the library that trained it"
            settings.reject(key, f"its effect on a merge is unknown; {cure}")
        elif _ALPHA.fullmatch(key) and settings.get("lora_alpha") is None:
            settings.reject(key, "it may set the scale, which is read from lora_alpha; add that")
    init = settings.get("init_lora_weights", True)
    if not isinstance(init, bool) and str(init).lower() not in _PLAIN_INITS:
        settings.reject(
            "init_lora_weights",
            "such an adapter was trained on a rewritten base; convert it to a plain LoRA with "
            "PEFT, or set this to true if your base is the rewritten one",
        )
