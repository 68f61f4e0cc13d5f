"""What a `quantization_config` says about the stored weights, or why it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.settings import Settings
from shardload.loader.core.values import Shape

_MAX_SCHEMES = 64  # Each is tried on every weight.
_WHOLE = 0  # In a scheme's block: all rows, or all columns.
PER_TENSOR, _PER_CHANNEL = (_WHOLE, _WHOLE), (1, _WHOLE)

# The usual spellings of methods and formats that are refused. Others are quoted as they stand.
_REFUSED = {
    "gptq": "GPTQ",
    "awq": "AWQ",
    "mxfp4": "MXFP4",
    "bitsandbytes": "bitsandbytes",
    "gguf": "GGUF",
    "mlx": "MLX",
    "nvfp4-pack-quantized": "NVFP4",
    "mxfp4-pack-quantized": "MXFP4",
    "mxfp6-pack-quantized": "MXFP6",
    "mxfp8-quantized": "MXFP8",
}
_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("dense", "fakequant", "mixed-precision"),
)


@dataclass(frozen=True)
class Scheme:
    """One way in which weights may be stored."""

    is_float: bool
    bits: int
    block: Shape
    """The rows and columns that share a scale."""
    symmetric: bool = True

    def __str__(self) -> str:
        names: dict[Shape, str] = {PER_TENSOR: "per tensor", _PER_CHANNEL: "per channel"}
        rows, columns = self.block
        extent = f"in groups of {columns}" if rows == 1 else f"in blocks of {rows}x{columns}"
        return f"{'FP' if self.is_float else 'int'}{self.bits} {names.get(self.block, extent)}"

    def blocks(self, shape: Shape) -> list[Shape]:
        """What one scale may cover in a matrix of this shape, or in a stack of matrices."""
        matrix = (step or max(size, 1) for step, size in zip(self.block, shape[-2:], strict=True))
        block = (*(1,) * (len(shape) - 2), *matrix)
        shared_by_stack = self.block == PER_TENSOR and len(shape) > 2 and all(shape)
        return [block, shape] if shared_by_stack else [block]


def unsupported(source: str, scheme: str) -> CheckpointError:
    return CheckpointError(
        f"{source} is quantized with {scheme}, which is not supported; use an unquantized, FP8, "
        "or compressed-tensors int8 or int4 release of the model"
    )


def read_schemes(stated: object, source: str) -> list[Scheme]:
    """Every scheme that the config names. The tensors of a module tell which one is its own."""
    origin = f"the quantization_config of {source}"
    if not isinstance(stated, Mapping):
        raise CheckpointError(f"{origin} must be an object, not {quote(stated)}")
    settings = Settings(stated)
    method = method_of(stated)
    if _word(method) == "compressed-tensors":
        schemes = _compressed_tensors(settings, source)
    elif method == "fp8" and settings.get("weight_block_size") is not None:
        schemes = [Scheme(True, 8, _block(settings, "weight_block_size"))]
    elif method in ("fp8", "fbgemm_fp8"):
        schemes = [Scheme(True, 8, PER_TENSOR), Scheme(True, 8, _PER_CHANNEL)]
    else:
        raise unsupported(source, _REFUSED.get(method) or f"the quant_method {quote(method)}")
    settings.check(origin)
    distinct = list(dict.fromkeys(schemes))
    if len(distinct) > _MAX_SCHEMES:
        raise CheckpointError(
            f"{origin} has more different schemes than the limit of {_MAX_SCHEMES}"
        )
    return distinct


def _word(value: object) -> str:
    return str(value).strip().lower().replace("_", "-")


def method_of(stated: Mapping[str, Any]) -> str:
    if method := stated.get("quant_method"):
        return str(method).strip().lower()
    # Early releases of some writers left it out, and MLX still does.
    if "config_groups" in stated:
        return "compressed-tensors"
    if "load_in_4bit" in stated or "load_in_8bit" in stated:
        return "bitsandbytes"
    if "desc_act" in stated:
        return "gptq"
    return "mlx" if {"bits", "group_size"} <= stated.keys() else "unstated"


def _compressed_tensors(settings: Settings, source: str) -> list[Scheme]:
    _require_format(settings.get("format", "dense"), source)
    sparsity = settings.section("sparsity_config").get("format") or "dense"
    if _word(sparsity) != "dense":
        raise unsupported(source, f"the sparse format {quote(sparsity)}")
    if settings.section("moe_sparsity_config"):
        raise unsupported(source, "pruned experts (moe_sparsity_config)")
    if settings.section("transform_config").get("config_groups"):
        raise unsupported(source, "rotations (transform_config)")
    schemes = []
    groups = Settings(settings.section("config_groups"), settings.problems)
    for name in groups.values:
        group = Settings(groups.section(name), settings.problems)
        _require_format(group.get("format", "dense"), source)
        if weights := group.section("weights"):
            schemes.append(_weights_scheme(Settings(weights, settings.problems)))
    return schemes


def _require_format(stated: object, source: str) -> None:
    if (name := _word(stated)) not in _FORMATS:
        raise unsupported(source, _REFUSED.get(name) or f"the format {quote(stated)}")


def _weights_scheme(weights: Settings) -> Scheme:
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.size("num_bits", 8)
    if bits > 8 or (is_float and bits != 8):
        weights.reject("num_bits", "supported are 8-bit floats, and integers of up to 8 bits")
    implied = {"None": "tensor", "-1": "channel"}.get(str(weights.get("group_size")), "group")
    block: Shape
    match weights.choice("strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            block = PER_TENSOR
        case "channel":
            block = _PER_CHANNEL
        case "group":
            block = (1, weights.size("group_size"))
        case _:
            block = _block(weights, "block_structure")
    return Scheme(is_float, bits, block, weights.flag("symmetric", True))


def _block(settings: Settings, key: str) -> Shape:
    sizes = settings.get(key)
    if isinstance(sizes, str):  # As in "128x128".
        sizes = [int(s) if s.isdecimal() and len(s) < 10 else s for s in sizes.split("x")]
    if isinstance(sizes, list) and len(sizes) == 2:
        return tuple(Settings({key: size}, settings.problems).size(key) for size in sizes)
    settings.reject(key, "it must give the rows and columns of a block, as in [128, 128]")
    return (1, 1)
