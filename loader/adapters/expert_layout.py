"""Which columns of `lora_B` belong to which of the stacked experts.

PEFT takes one column for each expert in turn. Unsloth used to give each expert a run of columns.
The shapes are the same, so only the config can tell, and Unsloth's older ones do not.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardload.loader.core.settings import Settings

KEY = "lora_B_layout"
RANK_MAJOR, BY_EXPERT = "rank_major", "grouped_by_expert"


@dataclass(frozen=True)
class ExpertLayouts:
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
