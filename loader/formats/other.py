"""Files of weights in formats that are recognised only to be refused by name."""

from collections.abc import Sequence

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource

_CURE = "use the safetensors or PyTorch release of this model"
_BY_MAGIC = {
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "GGML"),
    b"\x89HDF": "HDF5 (Keras or TensorFlow)",
    b"\x93NUMPY": "NumPy",
}
_BY_SUFFIX = {
    ".ggml": "GGML",
    ".h5": "HDF5 (Keras or TensorFlow)",
    ".msgpack": "Flax",
    ".onnx": "ONNX",
    ".tflite": "TensorFlow Lite",
}
_PACKED = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}
_TAR_MAGIC_AT = 257


def refuse_other_format(file: ByteSource, start: bytes) -> None:
    """Given the first bytes of a file that no reader has taken."""
    by_magic = (name for magic, name in _BY_MAGIC.items() if start.startswith(magic))
    if name := next(by_magic, None) or _format_of(str(file)):
        raise CheckpointError(f"{file} is in the {name} format, which is not supported; {_CURE}")
    packing = next((name for magic, name in _PACKED.items() if start.startswith(magic)), None)
    if packing or start[_TAR_MAGIC_AT:].startswith(b"ustar"):
        raise CheckpointError(
            f"{file} is a {packing or 'tar'} archive; unpack it, and give the checkpoint in it"
        )
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise CheckpointError(f"{file} is a plain pickle; write the weights with torch.save")


def refuse_other_formats(folder: object, names: Sequence[str]) -> None:
    """Given the files of a folder in which no supported weights were found."""
    for file in names:
        if name := _format_of(file):
            raise CheckpointError(
                f"{folder} holds {quote(file)}, in the {name} format, which is not supported; "
                + _CURE
            )


def _format_of(file: str) -> str | None:
    return next((name for end, name in _BY_SUFFIX.items() if file.lower().endswith(end)), None)
