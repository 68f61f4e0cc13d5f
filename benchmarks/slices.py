"""What an engine does with whole tensors: copy its rank's slice of each into fused parameters."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch

import shardload
from shardload.parallel.splits import scaled, share, split_heads

_FUSED = re.compile(r"(?<=\.)([qkv]|gate|up)_proj")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")
_MIXER = 0x2545F4914F6CDD1D


class Slice(NamedTuple):
    destination: torch.Tensor
    dim: int
    start: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.dim, self.start, self.destination.shape[self.dim])


class Layout:
    """The shapes of a Llama-like checkpoint. An engine knows them from its config."""

    def __init__(self, source: Path) -> None:
        checkpoint = shardload.open_checkpoint(source)
        folder = source if source.is_dir() else source.parent
        self.files = [str(file) for file in checkpoint.files]
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {name: (value.shape, value.dtype) for name, value in checkpoint.items()}
        if self.config.get("tie_word_embeddings"):
            self.tensors.pop("lm_head.weight", None)

    def allocate(self, rank: int, size: int) -> tuple[list[torch.Tensor], dict[str, Slice]]:
        """Uninitialised parameters, and the place in them of each tensor."""
        groups: dict[str, list[str]] = {}
        for name in self.tensors:
            fused = _FUSED.sub(lambda part: "qkv" if len(part[1]) == 1 else "gate_up", name)
            groups.setdefault(_EXPERT.sub("", fused), []).append(name)
        parameters, slices = [], {}
        for names in groups.values():
            cuts = [self.cut(name, rank, size) for name in names]
            shapes = [list(self.tensors[name][0]) for name in names]
            for shape, (dim, part) in zip(shapes, cuts, strict=True):
                shape[dim] = len(part)
            rows = [shape[0] for shape in shapes]
            parameter = torch.empty(sum(rows), *shapes[0][1:], dtype=self.tensors[names[0]][1])
            parameters.append(parameter)
            for name, place, (dim, part) in zip(names, parameter.split(rows), cuts, strict=True):
                slices[name] = Slice(place, dim, part.start)
        return parameters, slices

    def cut(self, name: str, rank: int, size: int) -> tuple[int, range]:
        shape, (module, kind) = self.tensors[name][0], name.split(".")[-2:]
        dim = int(module in ("o_proj", "down_proj") and kind == "weight")
        if dim or module in ("q_proj", "k_proj", "v_proj"):
            heads = self.config["num_attention_heads"]
            kv_heads = self.config.get("num_key_value_heads", heads)
            query, key_value = split_heads(heads, kv_heads, size, rank)
            if module in ("q_proj", "o_proj"):
                return dim, scaled(query, shape[dim] // heads)
            if module != "down_proj":
                return dim, scaled(key_value, shape[dim] // kv_heads)
        if dim or module in ("gate_proj", "up_proj", "embed_tokens", "lm_head"):
            return dim, share(shape[dim], size, rank)
        return 0, range(shape[0])


def digest(parameters: list[torch.Tensor]) -> int:
    """A hash of all rows. It is the same however they are grouped into parameters."""
    total = 0
    for parameter in parameters:
        width = parameter.shape[-1] if parameter.dim() > 1 else 1
        rows = parameter.detach().reshape(-1, width).contiguous().view(torch.uint8)
        if (padding := -rows.shape[1] % 8) or rows.storage_offset() % 8:
            rows = torch.nn.functional.pad(rows, (0, padding))
        words = rows.view(torch.int64)
        odd = torch.arange(1, 2 * words.shape[1], 2, device=words.device) * _MIXER
        block_words = 1 << (17 if words.is_cpu else 24)
        blocks = words.split(max(1, block_words // words.shape[1]))
        sums = torch.cat([(block * odd).sum(1) for block in blocks])
        total += int(((sums ^ (sums >> 29)) * _MIXER).sum())
    return total % 2**64
