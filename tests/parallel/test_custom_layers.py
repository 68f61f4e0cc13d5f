"""Layers that users write from the public names: on the plan, and off it."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardload
from adapter_support import train
from quantized_models import save_tensors, to_fp8
from shardload import CheckpointError, ParallelGroup
from shardload.parallel import RowParallelLinear, ShardedLayer, expect_shape, plannable, write
from support import assert_close

WIDTH = 12
INPUTS = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)


class InterleavedLinear(ShardedLayer):
    """Ranks take pairs of input columns in turn. Of its two vectors, only one is split."""

    def __init__(self, **placement):
        super().__init__(**placement)
        group = self.parallel_group
        self.starts = range(2 * group.rank, WIDTH, 2 * group.size)
        self.weight = self.new_parameter(WIDTH, 2 * len(self.starts))
        self.bias = self.new_parameter(WIDTH)
        self.gain = self.new_parameter(2 * len(self.starts))

    @plannable
    def weight_loader(self, param, loaded_weight):
        if self.name_of(param) == "bias":
            write(param, loaded_weight)
            return
        expect_shape(loaded_weight, (*param.shape[:-1], WIDTH))
        for pair, start in enumerate(self.starts):
            write(param.narrow(-1, 2 * pair, 2), loaded_weight.narrow(-1, start, 2))

    def forward(self, inputs):
        own = torch.cat([inputs[:, start : start + 2] for start in self.starts], dim=1)
        return self.parallel_group.all_reduce((own * self.gain) @ self.weight.T) + self.bias


def whole_model(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"proj": nn.Linear(WIDTH, WIDTH)})
    model.proj.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
    return model


def outputs_of(whole):
    return whole.proj(INPUTS * whole.proj.gain).detach()


def load_then_reload(group, first, *others):
    model = nn.ModuleDict({"proj": InterleavedLinear(group=group, device="meta")})
    source, adapters = first
    report = shardload.load_model(model, source, adapters=adapters, device="cpu")
    outputs, address = [model.proj(INPUTS)], model.proj.weight.data_ptr()
    for source, adapters in others:
        shardload.reload(model, source, adapters=adapters)
        outputs.append(model.proj(INPUTS))
    assert model.proj.weight.data_ptr() == address
    return report, outputs


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_plannable_layer_gets_fp8_lora_and_reloads(ranks, tmp_path, size):
    plain, quantized = whole_model(0), whole_model(1)
    plain_folder = save_tensors(tmp_path / "plain", plain.state_dict())
    codes, scales, quantized.proj.weight.data = to_fp8(quantized.proj.weight, (4, 4))
    fp8_folder = save_tensors(
        tmp_path / "fp8",
        quantized.state_dict() | {"proj.weight": codes, "proj.weight_scale_inv": scales},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}},
    )
    merged = train(quantized, tmp_path / "lora", target_modules=["proj"]).merge_and_unload()
    assert not torch.allclose(outputs_of(merged), outputs_of(quantized))
    cases = [
        ((fp8_folder, [tmp_path / "lora"]), merged),
        ((plain_folder, []), plain),
        ((fp8_folder, []), quantized),
        ((fp8_folder, [tmp_path / "lora"]), merged),
    ]
    for report, outputs in ranks.run(size, load_then_reload, *(load for load, _ in cases)):
        assert not report.unplanned
        assert_close(outputs, [outputs_of(whole) for _, whole in cases])


@pytest.mark.parametrize("given", [lambda p: p, lambda p: p.data], ids=["param", "data"])
def test_a_layer_knows_its_parameters_in_other_loading_loops(given):
    whole, layer = whole_model(0).proj, InterleavedLinear(group=ParallelGroup(1, 3))
    for name, param in layer.named_parameters():
        assert layer.name_of(given(param)) == name
        param.weight_loader(given(param), whole.get_parameter(name))
    assert torch.equal(layer.bias, whole.bias)
    assert torch.equal(layer.gain, whole.gain[[2, 3, 8, 9]])
    assert layer.name_of(layer.bias.clone()) == "bias"
    alone = InterleavedLinear(group=ParallelGroup())  # Its two vectors have one shape.
    with pytest.raises(CheckpointError, match="not a parameter of this InterleavedLinear"):
        alone.name_of(alone.bias.clone())


@pytest.fixture
def ones(tmp_path):
    tensors = {"first.weight": torch.ones(4, 4), "second.weight": torch.ones(4, 4)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def model_with(loader):
    custom = type("Custom", (RowParallelLinear,), {"weight_loader": loader})
    model = nn.ModuleDict({"first": RowParallelLinear(4, 4), "second": custom(4, 4)})
    model.first.weight.zero_()
    return model


@pytest.mark.parametrize(
    "loader",
    [
        lambda self, param, weight: param.data.copy_(weight),
        lambda self, param, weight: write(param, weight * 2),
        lambda self, param, weight: write(param, weight.read() * 2),
        lambda self, param, weight: write(param, torch.cat([weight])),
        lambda self, param, weight: write(param[:2], weight.narrow(0, 0, 2)),
    ],
    ids=["copy_", "arithmetic", "read", "torch function", "slice"],
)
def test_what_cannot_be_planned_is_refused_by_layer(ones, loader):
    model = model_with(plannable(loader))
    with pytest.raises(CheckpointError, match=r"'second', a Custom, cannot be planned.*@plannable"):
        shardload.load_model(model, ones)
    assert not model.first.weight.any()


def test_a_slice_beyond_the_tensor_blames_the_checkpoint(ones):
    model = model_with(plannable(lambda self, param, weight: write(param, weight.narrow(0, 4, 4))))
    with pytest.raises(CheckpointError, match=r"'second.weight' has the shape \[4, 4\].*'second'"):
        shardload.load_model(model, ones)


@pytest.mark.parametrize(
    "loader",
    [
        lambda self, param, weight: param.data.copy_(weight * 2),
        lambda self, param, weight, shard_id: param.data.copy_(weight * 2),
    ],
    ids=["no shard id", "shard id"],
)
def test_the_report_names_the_layers_that_left_the_plan(ones, loader):
    model = model_with(loader)
    report = shardload.load_model(model, ones)
    assert model.first.weight.eq(1).all() and model.second.weight.eq(2).all()
    assert list(report.unplanned) == ["second"] and not report.warnings
    assert "cannot be reloaded" in report.unplanned["second"]
    with pytest.raises(CheckpointError, match=r"second.*@plannable"):
        shardload.reload(model, ones)
