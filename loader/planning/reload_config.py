"""A reload changes weights only, so its config must describe the model that was built."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.planning.model import with_defaults

# Where a model came from, how it was stored or trained, and how its text is framed.
_WITHOUT_EFFECT = re.compile(
    r"_(?!class_name).*|.*(version|_token_id|dropout|dropout_rate|_pdrop|loss_coef)"
    r"|(torch_)?dtype|architectures|auto_map|name_or_path|use_cache|initializer_(range|factor)"
    r"|quantization_config|gradient_checkpointing|task_specific_params|transformers\.js_config"
    r"|transformers_weights|notes"
    r"|tie_word_embeddings"  # The tensors decide that.
)


def attributes_to_follow(
    model: nn.Module, checkpoint: Checkpoint, built_from: JsonObject | None
) -> dict[str, object]:
    """What to set on the model along with the weights. Raises if it would have to be rebuilt.

    The config is compared with `built_from`, unless the model reads configs itself.
    """
    attributes = with_defaults(model).attributes_from(checkpoint) or {}
    built: Any = getattr(model, "config", None)
    if "config" in attributes:
        wanted: Any = attributes.pop("config")
        sides = [] if wanted == built else [dataclasses.asdict(side) for side in (built, wanted)]
    else:
        if built_from is None and hasattr(built, "to_dict"):
            built_from = built.to_dict()
        sides = [built_from or {}, checkpoint.config or {}]
        differ = all(sides) and sides[0] != sides[1]
        sides = [_with_defaults(side) for side in sides] if differ else []
    refuse_if(
        list(_differences(sides[0], sides[1])) if sides else [],
        f"the config of {checkpoint.source} describes another model, and a reload can neither "
        "resize parameters nor change what is computed; load it as a new model",
    )
    return attributes


def _differences(built: Any, wanted: Any, path: str = "") -> Iterator[str]:
    if isinstance(built, Mapping) and isinstance(wanted, Mapping):
        for key in {**built, **wanted}:
            if not _WITHOUT_EFFECT.fullmatch(str(key)):
                yield from _differences(built.get(key), wanted.get(key), f"{path}.{key}")
    elif isinstance(built, tuple) and isinstance(wanted, tuple) and len(built) == len(wanted):
        for index, pair in enumerate(zip(built, wanted, strict=True)):
            yield from _differences(*pair, path=f"{path}.{index}")
    elif built != wanted:
        yield f"{quote(path[1:])} is {quote(wanted)}, but the model has {quote(built)}"


def _with_defaults(config: JsonObject) -> JsonObject:
    """As today's transformers reads it: its releases spell the same settings differently."""
    from transformers import CONFIG_MAPPING

    try:
        return dict(CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config)).to_dict())
    except Exception:  # An unknown architecture, or whatever its own checks raise.
        return config
