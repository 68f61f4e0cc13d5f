"""Senders of tensors, and what a model should hold afterwards."""

import torch

import shardload


def in_one_buffer(tensors):
    """As trainers send them: each overwrites the one before."""
    buffer = torch.empty(max(t.nbytes for t in tensors.values()), dtype=torch.uint8)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        buffer.fill_(255)


SENDERS = {"mapping": dict, "iterable": in_one_buffer}


def weights_of(model):
    """A copy, with packed weights expanded."""
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def loaded(source, rank=0, size=1, **options):
    group = shardload.ParallelGroup(rank, size)
    return shardload.from_pretrained(source, group=group, device="cpu", **options)


def assert_holds(model, expected):
    """`expected` is a model, or weights."""
    weights = expected if isinstance(expected, dict) else weights_of(expected)
    torch.testing.assert_close(weights_of(model), weights, rtol=0, atol=0)
