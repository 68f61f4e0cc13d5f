"""Torch files as trainers, old releases and zip tools leave them."""

import sys
import types
import zipfile
from contextlib import contextmanager

import torch


def save(content, path, *, legacy=False, **options):
    torch.save(content, path, _use_new_zipfile_serialization=not legacy, **options)
    return path


def rezip(path, method=zipfile.ZIP_STORED, rename=lambda name: name, change=lambda _, data: data):
    """Zip the members again in another order, unaligned. `change` may return None to drop one."""
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in reversed(old.namelist())}
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in members.items():
            if (data := change(name, data)) is not None:
                new.writestr(rename(name), data)
    return path


def with_pickle(path, data, method=zipfile.ZIP_STORED):
    return rezip(path, method, change=lambda name, old: data if name.endswith(".pkl") else old)


def views():
    """Every way in which a saved tensor can lie in its storage."""
    base = torch.arange(6 * 8 * 5, dtype=torch.float32).reshape(6, 8, 5)
    tied = torch.arange(12.0).reshape(3, 4)
    return {
        "whole": base,
        "rows": base[2:5],
        "columns": base[:, 3:7],
        "stepped": base[::2, 1::3, ::2],
        "transposed": base[1].T,
        "permuted": base.permute(2, 0, 1),
        "diagonal": base[0].diagonal(),
        "expanded": base[3, 2].expand(4, 5),
        "windows": base.flatten()[:20].unfold(0, 6, 2),
        "scalar": base[4, 4, 4],
        "empty": base[6:],
        "channels_last": base.reshape(2, 3, 8, 5).contiguous(memory_format=torch.channels_last),
        "tied.a": tied,
        "tied.b": tied,
        "parameter": torch.nn.Parameter(tied.bfloat16() + 1),
        "odd_bytes": torch.tensor([True, False, True]),
        "after_odd_bytes": torch.arange(5),
    }


def assert_holds(checkpoint, expected):
    assert checkpoint.keys() == expected.keys()
    for name, tensor in expected.items():
        actual = checkpoint[name].read()
        assert (actual.dtype, actual.shape) == (tensor.dtype, tensor.shape), name
        assert _bytes(actual) == _bytes(tensor), name


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    return flat.copy_(tensor.detach().reshape(-1)).view(torch.uint8).numpy().tobytes()


@contextmanager
def uninstalled_classes():
    """A package that exists only while a file is saved."""
    package = sys.modules["lab_tools"] = types.ModuleType("lab_tools")
    for name, base in {"Settings": object, "EasyDict": dict, "History": list}.items():
        setattr(package, name, type(name, (base,), {"__module__": "lab_tools"}))
    try:
        yield package
    finally:
        del sys.modules["lab_tools"]
