"""The modules and registry entries that the page on extending prints, put where it says."""

import sys
from types import ModuleType

import numpy
import pytest
import torch

import shardload
from doc_blocks import doc_blocks
from shardload.loader.formats import registry as formats
from shardload.loader.storage.sources import SOURCES
from shardload.parallel.models import ARCHITECTURES
from support import TOKENS, assert_close, our_logits, reference_logits, tiny_model


def add_module(patch, heading, name):
    """Returns the section's module, now importable as `name`, and the text of its entry."""
    (_, code), (_, entry) = doc_blocks("internals/extending.md", heading)
    module = ModuleType(name)
    patch.setitem(sys.modules, name, module)
    exec(code, vars(module))
    return module, entry


def test_adding_a_source(monkeypatch, llama, llama_reference):
    memory, entry = add_module(monkeypatch, "Adding a source", "shardload.loader.storage.memory")
    monkeypatch.setitem(SOURCES, *eval(f"{{{entry}}}").popitem())
    memory.FILES |= {f"memory://llama/{path.name}": path.read_bytes() for path in llama.iterdir()}
    assert_close(our_logits(None, "memory://llama"), reference_logits(llama_reference))


def test_adding_a_format(monkeypatch, tmp_path):
    _, entry = add_module(monkeypatch, "Adding a format", "shardload.loader.formats.npy")
    entries = eval(f"[*FORMATS, {entry}]", dict(vars(formats)))
    monkeypatch.setattr(formats, "FORMATS", entries)
    weight, file = torch.randn(3, 5), tmp_path / "layer.npy"
    numpy.save(file, weight.numpy())
    layer = torch.nn.Linear(5, 3, bias=False)
    shardload.load_model(layer, file)
    assert torch.equal(layer.weight, weight)

    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(shardload.CheckpointError, match="size that its header states"):
        shardload.open_checkpoint(file)


def gemma_logits(group, folder):
    with pytest.MonkeyPatch.context() as patch:
        _, entry = add_module(patch, "Adding an architecture", "shardload.parallel.models.gemma")
        patch.setitem(ARCHITECTURES, *eval(f"{{{entry}}}").popitem())
        model = shardload.from_pretrained(folder, group=group, device="cpu")
    return model(torch.tensor([TOKENS])).logits[0]


def test_adding_an_architecture(ranks, tmp_path):
    reference = tiny_model("gemma")
    reference.save_pretrained(tmp_path)
    for logits in ranks.run(2, gemma_logits, tmp_path):
        assert_close(logits, reference_logits(reference))
