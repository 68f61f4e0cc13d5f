"""An architecture is one module and one entry in the registry."""

import sys

import pytest
import torch

import shardload
from quantized_models import save_tensors
from shardload import CheckpointError, ParallelGroup
from shardload.parallel.models import ARCHITECTURES
from support import cli

TOY = """
from dataclasses import dataclass
from types import SimpleNamespace

from torch import nn

from shardload.parallel import ColumnParallelLinear


@dataclass
class Config:
    width: int


class Doubling(ColumnParallelLinear):
    def weight_loader(self, param, loaded_weight):
        param.data.copy_(2 * loaded_weight[self.rows.start : self.rows.stop])


class Toy(nn.Module):
    backends = {"toy": "wood"}

    def __init__(self, checkpoint, options):
        super().__init__()
        vars(self).update(self.attributes_from(checkpoint))
        layer = Doubling if checkpoint.config.get("doubling") else ColumnParallelLinear
        self.proj = layer(self.config.width, self.config.width, **options.placement)

    def attributes_from(self, checkpoint):
        return {"config": Config(checkpoint.config["width"]), "label": checkpoint.config["label"]}

    def adapt_checkpoint(self, checkpoint):
        return checkpoint.rename({"dense": "proj"})

    def assemble(self):
        return SimpleNamespace(loaded_module=self)


build = Toy
"""
WEIGHT = torch.arange(16.0).view(4, 4)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Registers the architecture, and gives a function that saves a checkpoint of it."""
    (tmp_path / "toy_architecture.py").write_text(TOY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(ARCHITECTURES, "toy", "toy_architecture")

    def save(label, weight=WEIGHT, **settings):
        config = {"model_type": "toy", "width": 4, "label": label, **settings}
        return save_tensors(tmp_path / label, {"dense.weight": weight}, config)

    yield save
    sys.modules.pop("toy_architecture", None)


def test_a_registered_architecture_loads_and_reloads_through_its_hooks(toy):
    result = shardload.from_pretrained(toy("first"), group=ParallelGroup(1, 2), device="cpu")
    model = result.loaded_module
    assert torch.equal(model.proj.weight, WEIGHT[2:])
    assert result.load_report.backends["toy"] == "wood"

    report = shardload.reload(result, toy("second", -WEIGHT))
    assert torch.equal(model.proj.weight, -WEIGHT[2:])
    assert model.label == "second" and result.load_report is report
    with pytest.raises(CheckpointError, match="'width' is 5"):
        shardload.reload(result, toy("wider", width=5))


def test_an_architecture_is_imported_only_for_its_own_checkpoints(toy, llama):
    shardload.from_pretrained(llama, device="cpu")
    with pytest.raises(CheckpointError, match=r"supported are llama.*toy"):
        shardload.from_pretrained(toy("unknown", model_type="other"), device="cpu")
    assert "toy_architecture" not in sys.modules


def test_an_architecture_may_leave_the_plan_and_the_command_line_says_so(toy):
    folder = toy("doubling", doubling=True)
    model = shardload.from_pretrained(folder, group=ParallelGroup(0, 2), device="cpu").loaded_module
    assert torch.equal(model.proj.weight, 2 * WEIGHT[:2])
    printed = cli("load", folder, "--device", "cpu").stdout
    assert "unplanned: proj: its weight_loader is not @plannable" in printed
