"""Finding a tensor of the base by the name that it had in memory during training."""

import functools
import re

from shardload.loader.adapters.edits import ExpertSlice
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.names import OUTER_WRAPPERS

# Parts that wrappers, task heads and releases of transformers add to or take from a name.
_FILLERS = OUTER_WRAPPERS | {"model", "base_model", "transformer", "text_model"}
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MIXTRAL_EXPERT = re.compile(r"(\bexperts\.\d+\.)(w[123])\b")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj)\.weight")


class BaseNames:
    def __init__(self, base: Checkpoint) -> None:
        self._base = base
        # Some models name their trunk after their type, as in bert.encoder and gpt_neox.layers.
        self._fillers = _FILLERS | {str((base.config or {}).get("model_type"))}

    def find(self, name: str) -> str | None:
        """The base's name for that tensor, if it has exactly one."""
        return name if name in self._base else self._by_essence.get(self.essence(name))

    def place(self, name: str) -> tuple[str, ExpertSlice | None]:
        """Like `find`, but an expert may be part of a stack. An unknown name stays as it is."""
        if found := self.find(name):
            return found, None
        if expert := _ONE_EXPERT.fullmatch(self.essence(name)):
            experts, index, projection = expert[1], int(expert[2]), expert[3]
            if stack := self.find(f"{experts}.{projection}"):
                return stack, ExpertSlice(index)
            stack = self.find(f"{experts}.gate_up_proj")
            if stack and projection != "down_proj" and len(self._base[stack].shape) == 3:
                width = self._base[stack].shape[1] // 2
                first = 0 if projection == "gate_proj" else width
                return stack, ExpertSlice(index, range(first, first + width))
        return name, None

    def essence(self, name: str) -> str:
        """What all spellings of a name share."""
        return as_in_memory(".".join(p for p in name.split(".") if p not in self._fillers))

    @functools.cached_property
    def _by_essence(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for name in self._base:
            essence = self.essence(name)
            found[essence] = None if essence in found else name
        return found


def stacks_of(name: str) -> list[str]:
    """The names that a stack of experts may have, if `name` is the weight of one of them."""
    if "experts." not in name or not (expert := _ONE_EXPERT.fullmatch(as_in_memory(name))):
        return []
    fused = [] if expert[3] == "down_proj" else [f"{expert[1]}.gate_up_proj"]
    return [f"{expert[1]}.{expert[3]}", *fused]


def as_in_memory(name: str) -> str:
    """transformers 5 renames some modules as it loads them."""
    name = name.replace("block_sparse_moe.", "mlp.").replace("embed_out.", "lm_head.")
    return _MIXTRAL_EXPERT.sub(lambda found: found[1] + _MIXTRAL_PROJECTIONS[found[2]], name)
