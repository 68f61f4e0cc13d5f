"""The tensors that store one quantized weight, and what a quantization method does with them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import LazyTensor, Shape, Stored, row_major_strides

if TYPE_CHECKING:
    from numpy.typing import NDArray

INT8, UINT8, INT32 = BY_CODE["I8"], BY_CODE["U8"], BY_CODE["I32"]
INDICES = (INT32, BY_CODE["I64"])
MAX_SCHEMES = 64  # Each is tried on every weight.
MAX_COLUMNS = 1 << 24  # The kernels take the groups of reordered columns as float32.

Tensors = Mapping[str, LazyTensor]


class Spelling(NamedTuple):
    """Another name for a part of a quantized weight."""

    part: str
    ending: str
    replaces: str = ""
    """The end of the stem that is left out before `ending`."""


@dataclass
class StoredWeight:
    name: str
    """Of the dequantized weight."""
    stem: str
    parts: Tensors
    """By what usually follows `stem` in their names."""
    other_names: dict[str, str] = field(default_factory=dict)
    """Of the parts that an exporter calls something else."""

    @classmethod
    def among(cls, tensors: Tensors, name: str, stem: str, ends: Iterable[str]) -> StoredWeight:
        return cls(name, stem, {end: part for end in ends if (part := tensors.get(stem + end))})

    def with_spellings(self, tensors: Tensors, spellings: Iterable[Spelling]) -> StoredWeight:
        """With the parts that it still lacks, where `tensors` have them under another name."""
        for part, ending, without in spellings:
            name = self.stem.removesuffix(without) + ending
            if name in tensors and part not in self.parts and self.stem.endswith(without):
                self.parts, self.other_names[part] = {**self.parts, part: tensors[name]}, name
        return self

    def name_of(self, part: str) -> str:
        return self.other_names.get(part) or self.stem + part

    def problem(self, predicate: str, part: str = "") -> CheckpointError:
        return CheckpointError(f"{quote(self.name_of(part))} {predicate}")

    def need(
        self, part: str, elements: Collection[ElementType] = (), shape: Shape | None = None
    ) -> LazyTensor:
        value = self.parts.get(part)
        if value is None:
            raise self.problem("is missing from a quantized module", part)
        if elements and value.element not in elements:
            expected = " or ".join(element.name for element in elements)
            raise self.problem(f"is {value.element.name}, not {expected}", part)
        if shape is not None and value.shape != shape:
            raise self.problem(f"has the shape {list(value.shape)}, not {list(shape)}", part)
        return value

    def groups_of_columns(self, part: str, columns: int, size: int) -> NDArray[Any] | None:
        """The group of each column, or None if they are in order. It is read early."""
        import numpy as np

        value = self.parts[part]
        if value.shape != (columns,) or value.element not in INDICES or columns > MAX_COLUMNS:
            raise self.problem("does not give a group for each column", part)
        groups, in_order = numbers_of(value), np.arange(columns) // size
        # The second is what compressed-tensors saves if it did not reorder.
        if (groups == in_order).all() or (groups == -1).all():
            return None
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise self.problem("names a group that has no scale: the file is damaged", part)
        return groups


class Decoded(NamedTuple):
    value: LazyTensor
    scheme: str
    """For the report."""


class Method(Protocol):
    """What a `quant_method` and its settings say about the tensors."""

    replaces_layers: ClassVar[bool]
    """Whether its library stores every kind of linear layer as `nn.Linear` does."""

    def weights(self, tensors: Tensors) -> list[StoredWeight]:
        """The quantized ones. Any scheme leaves some modules alone.

        It may get only the first expert of a layer, which then stands for those like it.
        """

    def decode(
        self, weight: StoredWeight, element: ElementType, config: Mapping[str, Any]
    ) -> Decoded:
        """`config` is the model's. Raises CheckpointError unless the tensors fit one scheme."""


def unsupported(source: str, scheme: str) -> CheckpointError:
    return CheckpointError(
        f"{source} is quantized with {scheme}, which is not supported; use an unquantized release "
        "of the model, or one in FP8, GPTQ, AWQ, NVFP4, MXFP4, bitsandbytes or compressed-tensors"
    )


def word(value: object) -> str:
    """A name from a config, in one spelling."""
    return str(value).strip().lower().replace("_", "-")


def stems(tensors: Tensors, *ends: str) -> list[str]:
    """What stands before any of these endings."""
    named = (name for name in tensors if name.endswith(ends))
    found = (name.removesuffix(end) for name in named for end in ends if name.endswith(end))
    return list(dict.fromkeys(found))


def is_dense(value: LazyTensor) -> bool:
    """Whether it is one run of bytes in a file."""
    if not isinstance(value, Stored):
        return False
    steps = zip(value.shape, value.strides, row_major_strides(value.shape), strict=True)
    return all(stride == dense for size, stride, dense in steps if size > 1)


def bytes_of(value: LazyTensor) -> bytes:
    """Of a small tensor that says how to read the others. From a file, this needs no torch."""
    if not (isinstance(value, Stored) and is_dense(value)):
        return value.read().reshape(-1).view(UINT8.dtype).numpy().tobytes()
    data = value.file.read(value.offset, value.nbytes)
    if len(data) < value.nbytes:
        raise CheckpointError(f"{value.file} shrank while it was read")
    return data


def numbers_of(value: LazyTensor) -> NDArray[Any]:
    """`bytes_of`, for an element type that NumPy has."""
    import numpy as np

    return np.frombuffer(bytes_of(value), np.dtype(value.element.name).newbyteorder("<"))
