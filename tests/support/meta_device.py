"""The meta device in place of a GPU: it shows tensors left on the CPU, and waits for values."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OneDevice(TorchDispatchMode):
    """Stricter than the meta device alone, which lets CPU indices and token ids pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        require_one_device(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def require_one_device(function, *args, **kwargs):
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, function
