"""The settings of a GGUF model's architecture, with a record of which of them were read."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from shardload.loader.core.config import Settings
from shardload.loader.formats.gguf.header import Numbers, TensorInfo

MAX_LAYERS = 1024


class HeaderSettings(Settings):
    """Its keys lack the architecture's prefix."""

    def __init__(
        self, name: str, values: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> None:
        prefix = f"{name}."
        super().__init__(
            {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        )
        self.name, self.tensors = name, tensors
        self.read: set[str] = set()
        self.skipped: dict[str, str] = {}
        """The tensors that are no weights of the model, each with the reason."""
        self.layer_sizes: dict[str, list[int]] = {}
        """The config's sizes that differ from layer to layer."""

    def get(self, key: str, default: Any = None) -> Any:
        """Where a file gives each layer the same number, that number."""
        listed = self.array(key)
        return listed[0] if listed and len(set(listed)) == 1 else super().get(key, default)

    def array(self, key: str) -> list[Any] | None:
        self.read.add(key)
        value = self.values.get(key)
        is_short = isinstance(value, Numbers) and len(value) <= MAX_LAYERS
        return list(self.values[key].decoded()) if is_short else None

    def by_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        listed = self.array(key)
        if listed is None:
            return [self.size(key, default)] * layers
        if len(listed) < layers or not all(isinstance(n, int) and n >= 0 for n in listed):
            self.reject(key, f"it must have a whole number for each of the {layers} layers")
            return [2] * layers
        return listed[:layers]

    def require(self, key: str, value: object, reason: str) -> None:
        """Refuse any other value. That follows from other settings, so they must be right."""
        if self.get(key, value) != value and not self.problems:
            self.reject(key, reason)

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(name.endswith(f".{tensor}") for name in self.tensors)

    def table(self, name: str, length: int) -> list[float] | None:
        """The values of a tensor that stands for settings."""
        if (info := self.tensors.get(name)) is None:
            return None
        self.skipped[name] = "it is read as the config's rope scaling"
        if (info.type, info.shape) != ("F32", (length,)):
            if not self.problems:
                self.problems.append(
                    f"'{name}' is {info.type} {list(info.shape)}; it must be F32 [{length}]"
                )
            return None
        data = info.stored.file.read(info.stored.offset, info.stored.nbytes)
        table = [value for (value,) in struct.iter_unpack("<f", data)]
        if not all(map(math.isfinite, table)):
            self.problems.append(f"'{name}' has values that are NaN or infinite")
        return table
