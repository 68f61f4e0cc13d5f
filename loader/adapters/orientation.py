"""Whether a LoRA is for a weight that is stored as [in, out].

PEFT goes by each module's class, whatever `fan_in_fan_out` says, and files do not record classes.
"""

import re
from collections.abc import Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.names import is_head
from shardload.loader.core.report import Note
from shardload.loader.core.values import Shape

_LORALIB_EMBEDDING = re.compile(r"(emb[^.]*|wte|wpe)\.lora_A$")
# All models of transformers that have `Conv1D` layers, and the names of those.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


def is_for_embedding(down_key: str) -> bool:
    return down_key.endswith(".lora_embedding_A") or bool(_LORALIB_EMBEDDING.search(down_key))


def transposed_linears(
    base: Checkpoint, flag: bool, shapes: Mapping[str, tuple[Shape, Shape]], origin: str
) -> tuple[set[str], list[Note]]:
    """`shapes` has, for each adapted module, the shape of its weight and that of `up @ down`."""
    config = base.config or {}
    named = {module for module in shapes if module.endswith(_CONV1D_MODULES)}
    if config.get("model_type") in CONV1D_MODELS:
        return named, []
    if not flag:
        return set(), []
    oblong = {m: own == product[::-1] for m, (own, product) in shapes.items() if own != own[::-1]}
    turned = {module for module, is_turned in oblong.items() if is_turned}
    squares = {m for m in shapes if m not in oblong and not is_head(f"{m}.weight")}
    if config.get("model_type") and not turned:
        squares = squares & named if config.get("auto_map") else set()
    if turned:
        return turned | squares, []
    if not squares or any(not is_head(f"{module}.weight") for module in oblong):
        return set(), [Note("skipped", "fan_in_fan_out", "the adapted layers are nn.Linear")]
    doubt = (
        "'fan_in_fan_out' is followed, since all adapted weights are square and nothing tells "
        "their class; set it to false if they are nn.Linear, for which PEFT ignores it"
    )
    return squares, [Note("warning", origin, doubt)]
