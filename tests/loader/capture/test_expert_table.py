"""Experts that an engine's loader never sees arrive as if it had."""

import logging

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fake_cuda import FakeCuda
from shardload import CheckpointError, open_checkpoint
from shardload.loader.capture.coverage import Layers
from shardload.serving.plugins.loading import (
    Options,
    captured_load,
    engine_pipeline,
    fed_to_engine,
)
from support import unmapped

COUNT, WIDTH, HIDDEN = 12, 8, 6
EVERY, UPPER = list(range(COUNT)), [-1] * 6 + list(range(6))
ROUND_ROBIN = [expert // 2 if expert % 2 else -1 for expert in range(COUNT)]
SHAPES = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "scale": ()}


class Experts(nn.Module):
    """The second of two tensor-parallel ranks."""

    def __init__(self, rows, dtype=torch.float32):
        super().__init__()
        self.rows, self.calls, held = rows, 0, max(rows) + 1
        shapes = {"w13": (WIDTH, HIDDEN), "w2": (WIDTH // 2, HIDDEN), "scales": (2,)}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.zeros(held, *shape, dtype=dtype), False))

    def load(self, expert, part, weight):
        self.calls += 1
        if (row := self.rows[expert]) < 0:
            return
        if part == "down":
            self.w2.data[row].t().copy_(weight[:, WIDTH // 2 :])
        elif part == "scale":
            self.scales.data[row][1] = weight
        else:
            self.w13.data[row].chunk(2)[part == "up"].copy_(weight.chunk(2)[1])

    def load_weights(self, weights):
        for name, weight in weights:
            *_, expert, part = name.split(".")
            self.load(int(expert), part, weight)


class Known(Layers):
    reported = ()

    def stacks_experts(self, layer):
        return isinstance(layer, Experts)

    def expert_rows(self, layer):
        return layer.rows


@pytest.fixture
def weights():
    names = ((f"mlp.experts.{e}.{part}", SHAPES[part]) for e in EVERY for part in SHAPES)
    return {name: torch.randn(shape) for name, shape in names}


def load(model, source, layers=None):
    pipeline, layers = engine_pipeline(model, "", Options(), logging.root), layers or Known()
    with pipeline, captured_load(pipeline, layers, logging.root, quantized=False) as recorder:
        model.load_weights(fed_to_engine(model, layers, source.items(), recorder))
    return model


def calls_beside_a_plain_loop(make, weights, folder, opening=open_checkpoint, layers=None):
    save_file(weights, folder / "model.safetensors")
    (expected := make()).load_weights(weights.items())
    model = load(make(), opening(folder), layers)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    return model.calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [EVERY, UPPER, ROUND_ROBIN, EVERY[::-1]])
def test_the_loader_sees_only_samples(weights, tmp_path, rows, dtype):
    calls = calls_beside_a_plain_loop(lambda: Experts(rows, dtype), weights, tmp_path)
    assert calls == len(SHAPES) * (3 + (-1 in rows))


def test_through_the_ring(weights, tmp_path):
    with FakeCuda() as cuda:
        assert calls_beside_a_plain_loop(lambda: Experts(EVERY), weights, tmp_path) == 12
    assert cuda.bytes_from_pinned


def test_tensors_that_are_not_mapped(weights, tmp_path):
    matrices = {name: tensor for name, tensor in weights.items() if tensor.dim()}

    def make():
        del (model := Experts(EVERY)).scales
        return model

    assert calls_beside_a_plain_loop(make, matrices, tmp_path, unmapped) == 9


class Computing(Experts):
    def load(self, expert, part, weight):
        super().load(expert, part, weight * expert)


class Rescaling(Experts):
    def load(self, expert, part, weight):
        super().load(expert, part, weight)
        self.scales.data[self.rows[expert], 0].add_(1)


class Swapping(Experts):
    def load(self, expert, part, weight):
        super().load({6: 7, 7: 6}.get(expert, expert), part, weight)


class Buffering(Experts):
    def load_weights(self, weights):
        super().load_weights(list(weights))


class Keeping(Experts):
    def load_weights(self, weights):
        kept = []
        super().load_weights(kept.append(named) or named for named in weights)
        self.scales.data[:, 0] = sum(weight.numel() for _, weight in kept)


@pytest.mark.parametrize("kind", [Computing, Rescaling, Swapping, Buffering, Keeping])
def test_an_irregular_loader_sees_every_expert(weights, tmp_path, kind):
    assert calls_beside_a_plain_loop(lambda: kind(EVERY), weights, tmp_path) == len(weights)


class Overwriting(Experts):
    """As the engines do with the input scales of the gate and of the up projection."""

    def load(self, expert, part, weight):
        super().load(expert, "up" if part == "gate" else part, weight)


class OverwritingAResult(Overwriting):
    def load(self, expert, part, weight):
        super().load(expert, part, -weight if part == "gate" else weight)


@pytest.mark.parametrize("kind", [Overwriting, OverwritingAResult])
def test_of_two_tensors_for_one_place_the_later_stays(weights, tmp_path, kind):
    assert calls_beside_a_plain_loop(lambda: kind(EVERY), weights, tmp_path) == 6 + 2 * COUNT


class KeepingBits(Experts):
    def load(self, expert, part, weight):
        if part != "scale":
            return super().load(expert, part, weight)
        self.scales.data.view(weight.dtype)[expert, 1].copy_(weight)


def test_a_copy_into_a_view_of_another_dtype_is_no_cast(weights, tmp_path):
    halves = {name: tensor.half() for name, tensor in weights.items()}
    calls_beside_a_plain_loop(lambda: KeepingBits(EVERY, torch.bfloat16), halves, tmp_path)


def test_so_does_one_of_which_the_plugin_is_unsure(weights, tmp_path):
    (layers := Known()).expert_rows = lambda layer: None
    calls = calls_beside_a_plain_loop(lambda: Experts(EVERY), weights, tmp_path, layers=layers)
    assert calls == len(weights)


def test_and_one_whose_tensors_differ(weights, tmp_path):
    weights["mlp.experts.3.up"] = weights["mlp.experts.3.up"].half()
    assert calls_beside_a_plain_loop(lambda: Experts(EVERY), weights, tmp_path) == 9 + COUNT


@pytest.mark.parametrize(
    ("tensor", "pattern"),
    [
        (None, "'w13' is missing all or part of this rank's experts 4$"),
        (torch.full((WIDTH, HIDDEN), torch.nan), r"'mlp\.experts\.4\.up' gets NaN"),
        (torch.ones(WIDTH + 2, HIDDEN), r"failed at 'mlp\.experts\.4\.up'"),
    ],
)
def test_an_expert_that_is_no_sample_is_checked(weights, tmp_path, tensor, pattern):
    weights["mlp.experts.4.up"] = tensor
    save_file({n: t for n, t in weights.items() if t is not None}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=pattern):
        load(Experts(EVERY), open_checkpoint(tmp_path))
