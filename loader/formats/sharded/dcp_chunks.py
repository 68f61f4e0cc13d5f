"""Where the values of DCP's chunks lie. Each chunk is a whole zip of torch.save, within a file.

The metadata tells neither where in its zip the values start, nor their strides. The zip's first
bytes do, and they are the same for chunks of one form. So those bytes are read for every chunk,
and only one zip of each form is parsed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.files import ByteSource, InMemory
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.formats import safetensors
from shardload.loader.formats.sharded.pickled import blaming
from shardload.loader.formats.sharded.ranges import Range, Window, read_ranges
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC
from shardload.loader.formats.torch_file.containers import read_zip
from shardload.loader.formats.torch_file.pickles import Budget, Damaged
from shardload.loader.formats.torch_file.tensors import Unsupported, is_tensor, view_of

_HEAD_BYTES = 1024  # The values start at about byte 700.
_NOWHERE = InMemory("an empty chunk", memoryview(b""))


class Place(NamedTuple):
    path: str
    offset: int
    length: int


class Chunk(NamedTuple):
    name: str
    start: Shape
    shape: Shape
    element: ElementType
    place: Place | None
    """None if it is empty."""


def views_of(chunks: Sequence[Chunk], files: Mapping[str, ByteSource]) -> list[Stored]:
    """In the order of `chunks`, which lie within their files."""

    def head_of(place: Place) -> Range:
        return Range(files[place.path], place.offset, min(place.length, _HEAD_BYTES))

    heads = read_ranges(head_of(chunk.place) for chunk in chunks if chunk.place)
    forms: dict[tuple[object, ...], tuple[bytes, Stored]] = {}
    views = []
    for chunk in chunks:
        _, _, shape, element, place = chunk
        if place is None:
            views.append(Stored(_NOWHERE, 0, shape, row_major_strides(shape), element))
            continue
        file, head, form = files[place.path], heads[head_of(place)], (shape, element, place.length)
        prefix, inner = forms.get(form) or (b"", None)
        if inner is None or len(prefix) < inner.offset or not head.startswith(prefix):
            with blaming(file, chunk.name):
                inner = _parsed(chunk, Window(Range(file, place.offset, place.length)), head)
            forms[form] = head[: inner.offset], inner
        views.append(Stored(file, place.offset + inner.offset, shape, inner.strides, element))
    return views


def _parsed(chunk: Chunk, window: Window, head: bytes) -> Stored:
    """Its view of `window`."""
    if not head.startswith(ZIP_MAGIC):
        if safetensors.is_header(head):
            raise Unsupported(
                "was saved with FileSystemWriter's serialization_format SAFETENSORS; "
                "save it with the default, or with HuggingFaceStorageWriter"
            )
        raise Damaged(f"its chunk at {list(chunk.start)} is not where .metadata puts it")
    value, locate = read_zip(window, Budget(window))
    if not is_tensor(value):
        raise Damaged(f"its chunk at {list(chunk.start)} is no tensor")
    view = view_of(value, locate)
    if view.file is not window:
        raise Damaged(f"its chunk at {list(chunk.start)} is compressed")
    if (view.shape, view.element) != (chunk.shape, chunk.element):
        raise Damaged(
            f"its chunk at {list(chunk.start)} is {view.element.name} {list(view.shape)}, but "
            f".metadata says {chunk.element.name} {list(chunk.shape)}"
        )
    return view
