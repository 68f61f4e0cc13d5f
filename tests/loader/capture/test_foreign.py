"""Models whose weight loaders are not ours."""

import os
import threading
from pathlib import Path

import pytest
import torch
from benchmarks import checkpoints
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardload
from fake_cuda import FakeCuda
from foreign_engine import Engine, Sharded, expected_shard
from shardload import CheckpointError, load_model
from shardload.loader.adapters.prepare import prepare
from shardload.loader.transfer.extents import Extent, union_bytes
from support import tiny_model, unmapped

EVEN = {
    "vocab_size": 40,
    "intermediate_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
LARGE = (512, 1024)
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def qwen():
    return tiny_model("qwen2", **EVEN)


@pytest.fixture
def save(tmp_path):
    def save(tensors):
        path = tmp_path / "model.safetensors"
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
        return path

    return save


def assert_holds(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=0, rtol=0)


def holder(loader, *shape, dtype=torch.float32, names=("weight",)):
    """A module whose parameters all have this loader."""
    module = nn.Module()
    for name in names:
        setattr(module, name, nn.Parameter(torch.full(shape, torch.nan, dtype=dtype)))
        getattr(module, name).weight_loader = loader
    return module


def copy(param, weight):
    param.data.copy_(weight)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_rank_holds_its_slices(qwen, save, size, device):
    path = save(qwen.state_dict())
    for rank in range(size):
        with torch.device(device):
            model = Engine(qwen.config, rank, size)
        steps = []
        report = load_model(model, path, device="cpu", progress=lambda *s, to=steps: to.append(s))
        assert_holds(model, expected_shard(qwen.state_dict(), rank, size))
        assert report.bytes_read == report.bytes_held == sum(p.nbytes for p in model.parameters())
        assert report.planned_share == 1
        assert steps == sorted(steps) and steps[-1][0] == steps[-1][1] == steps[0][1]
    assert not is_mapped(path)


@pytest.mark.parametrize("stored", ["embedding", "head", "equal", "different"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties(save, stored, device, recwarn):
    reference = tiny_model("qwen2", **EVEN, tie_word_embeddings=True)
    weights = reference.state_dict()
    if stored == "different":
        weights["lm_head.weight"] = weights["lm_head.weight"] + 1
    absent = {"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(stored)
    with torch.device(device):
        model = Engine(reference.config, 1, 2)
    path = save({n: t for n, t in weights.items() if n != absent})
    report = load_model(model, path, device="cpu")
    assert_holds(model, expected_shard(weights, 1, 2))
    shared = model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
    assert shared == (stored != "different") == (not report.warnings)


def test_names_are_checked_before_the_first_write(qwen, save):
    weights = qwen.state_dict()
    key = "model.layers.0.self_attn.k_proj.weight"
    del weights[DOWN], weights[key]
    weights["model.layers.0.mlp.upp_proj.weight"] = torch.ones(1)
    model = Engine(qwen.config)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(CheckpointError) as error:
        load_model(model, save(weights))
    assert all(name in str(error.value) for name in (DOWN, key, "upp_proj"))
    torch.testing.assert_close(dict(model.state_dict()), before, equal_nan=True)


def test_what_is_allowed_to_be_missing_keeps_its_values(qwen, save):
    weights = qwen.state_dict()
    key = "model.layers.0.self_attn.k_proj.bias"
    model = Engine(qwen.config)
    path = save({name: tensor for name, tensor in weights.items() if name not in (DOWN, key)})
    report = load_model(model, path, allow_missing=[DOWN, "*.k_proj.bias"])
    weights |= {name: torch.full_like(weights[name], torch.nan) for name in (DOWN, key)}
    expected = expected_shard(weights, 0, 1)
    torch.testing.assert_close(dict(model.state_dict()), expected, equal_nan=True)
    assert report.skipped.keys() == {DOWN, key}


@pytest.mark.parametrize(
    ("rank", "size", "width"),
    [(0, 1, 40), (1, 2, 40), (0, 1, 49), (0, 2, 49), (1, 2, 49), (0, 2, 96), (3, 4, 96)],
)
def test_a_tensor_of_another_size_is_refused(qwen, save, rank, size, width):
    weights = qwen.state_dict() | {DOWN: torch.ones(24, width)}
    model = Engine(qwen.config, rank, size)
    with pytest.raises(CheckpointError, match=rf"down_proj.weight.*\[24, {width}\]"):
        load_model(model, save(weights))


@pytest.mark.parametrize("bounds", [(0, 4, 7, 10), (0, 4, 8, 10), (0, 4, 8, 9), (0, 5, 9)])
def test_uneven_shares_are_not_taken_for_cropping(save, bounds):
    whole = torch.randn(bounds[-1], 3)
    path = save({"weight": whole})
    for rows in map(slice, bounds, bounds[1:]):
        model = holder(lambda p, w, rows=rows: copy(p, w[rows]), *whole[rows].shape)
        model.tp_size = len(bounds) - 1
        load_model(model, path)
        assert_holds(model, {"weight": whole[rows]})


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(1), "repeat it"),
        (torch.ones(8, dtype=torch.int8), "looks quantized"),
        (torch.ones(8).to(torch.float8_e4m3fn), "looks quantized"),
        (torch.full((8,), 1e5, dtype=torch.bfloat16), "too large for float16"),
        (torch.full(LARGE, 1e5, dtype=torch.bfloat16), "too large for float16"),
    ],
)
@pytest.mark.parametrize("name", ["weight", "w2_weight"])
def test_copies_that_would_change_the_model_are_refused(save, name, tensor, message):
    model = holder(copy, *(LARGE if tensor.dim() == 2 else (8,)), dtype=torch.float16, names=[name])
    with pytest.raises(CheckpointError, match=f"'{name}'.*{message}"):
        load_model(model, save({name: tensor}))


def test_a_loader_that_writes_nothing(save):
    model, path = holder(lambda param, weight: None, 4), save({"weight": torch.ones(4)})
    with pytest.raises(CheckpointError, match="'weight' wrote nothing"):
        load_model(model, path)
    load_model(model, path, allow_missing="weight")


def test_a_loader_that_drops_a_part(save):
    def only_gate(param, weight, shard_id):
        if shard_id == 0:
            param.data[:2] = weight

    model = nn.ModuleDict({"gate_up_proj": holder(only_gate, 4)})
    path = save({"gate_proj.weight": torch.ones(2), "up_proj.weight": torch.ones(2)})
    with pytest.raises(CheckpointError, match=r"left out 'up_proj\.weight'"):
        load_model(model, path)


def test_unwritten_elements_are_refused_unless_allowed_by_name(save):
    def pad(param, weight):
        param.data[:, :3] = weight

    def pad_with_zeros(param, weight):
        pad(param, weight)
        param.data[:, 3:].zero_()

    path = save({"weight": torch.ones(2, 3)})
    assert not load_model(holder(pad_with_zeros, 2, 5), path).warnings
    model = holder(pad, 2, 5)
    with pytest.raises(CheckpointError, match=r"(?s)allow_missing.*'weight' left 4 of its 10"):
        load_model(model, path)
    load_model(model, path, allow_missing="weight")
    assert model.weight[:, :3].eq(1).all()


@pytest.mark.parametrize(
    ("mapping", "ids"),
    [
        ({"k": ("kv", "key"), "v": ("kv", "value")}, ("key", "value")),
        ({"k": ["kv", "k"], "v": ["kv", "v"]}, ("k", "v")),
        ({"k": ("kv", 1), "v": ("kv", 0)}, (1, 0)),
        ({"kv": ["k", "v"]}, (0, 1)),
    ],
)
def test_loaders_get_the_shard_ids_that_the_model_declares(save, mapping, ids):
    model = nn.ModuleDict({"kv": holder(lambda p, w, shard: copy(p[ids.index(shard)], w), 2, 3)})
    model.packed_modules_mapping = mapping
    whole = torch.randn(2, 3)
    load_model(model, save({"k.weight": whole[0], "v.weight": whole[1]}))
    assert_holds(model, {"kv.weight": whole})


def read_back(param, weight):
    param.data.copy_(weight)
    param.data.copy_(param.data.exp())


def write_twice(param, weight):
    param.data.fill_(7)
    param.data.copy_(weight)
    param.data[3].copy_(weight[0])


def change_in_place(param, weight):
    param.data.copy_(weight.mul_(2))


def change_through_numpy(param, weight):
    weight.numpy()[-1, -1] = 42
    param.data.copy_(weight)


def change_in_a_thread(param, weight):
    thread = threading.Thread(target=weight[500].zero_)
    thread.start()
    thread.join()
    param.data.copy_(weight)


def adopt(param, weight):
    param.data = weight


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "loader",
    [
        *(copy, read_back, write_twice, adopt),
        *(change_in_place, change_through_numpy, change_in_a_thread),
        lambda param, weight: copy(param, weight.flip(0) + 1),
        lambda param, weight: copy(param, weight.t().reshape(param.shape)),
        lambda param, weight: param.data.view(1024, -1).copy_(weight.t()),
        lambda param, weight: param.data.view(1024, -1).t().copy_(weight),
        lambda param, weight: param.data.view(torch.int32).copy_(weight.view(torch.int32)),
        lambda param, weight: torch.neg(weight, out=param.data),
        lambda param, weight: param.data.index_copy_(0, torch.arange(len(weight)), weight),
    ],
)
def test_a_loader_gives_what_it_gives_in_a_plain_loop(save, loader, inference):
    if inference and loader is change_in_a_thread:
        pytest.skip("torch itself forbids it")
    whole = torch.randn(LARGE)
    path = save({"weight": whole})
    stored = path.read_bytes()
    expected = holder(loader, *LARGE)
    loader(expected.weight, whole.clone())
    with torch.inference_mode(inference):
        model = holder(loader, *LARGE)
        load_model(model, path)
    assert_holds(model, expected.state_dict())
    assert path.read_bytes() == stored
    assert not is_mapped(path)


@pytest.mark.parametrize("tp_dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_copies_run_on_the_engine(save, tp_dim, dtype):
    whole = torch.randn(LARGE).to(dtype)
    model = Sharded(*LARGE, tp_dim, 1, 2)
    report = load_model(model, save({"weight": whole}))
    assert report.backends["transfer"] == "native engine"
    assert_holds(model, {"weight": whole.chunk(2, tp_dim)[1].float()})


def right_half(weight):
    return weight[:, 512:]


def through_a_buffer(param, weight):
    copy(param, torch.empty(param.shape).copy_(right_half(weight)))


def with_the_address(param, weight):
    param.data_ptr()
    copy(param, right_half(weight))


def on_a_thread(param, weight):
    thread = threading.Thread(target=copy, args=(param, right_half(weight)))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("loader", "reason", "share"),
    [
        (lambda p, w: copy(p, right_half(w)), None, 0.5),
        (through_a_buffer, None, 0.5),
        (with_the_address, None, 0.5),
        (
            lambda p, w: copy(p, right_half(w).clone()),
            "computes on its tensor with clone",
            0.5,
        ),
        (lambda p, w: copy(p, right_half(w) * 1), "computes on its tensor with mul", 0.5),
        (on_a_thread, "uses another thread or native code", 1),
        (lambda p, w: copy(p, right_half(w).mul_(1)), "changes its tensor with mul_", 1),
        (lambda p, w: copy(p, torch.tensor(right_half(w).numpy())), "calls numpy", 1),
    ],
)
def test_the_report_says_what_was_read_and_what_forced_it(save, loader, reason, share):
    whole = torch.randn(LARGE)
    model = holder(loader, 512, 512)
    report = load_model(model, save({"weight": whole}))
    assert_holds(model, {"weight": right_half(whole)})
    assert report.bytes_read == share * whole.nbytes
    assert report.bytes_unplanned == ({f"a loader {reason}": report.bytes_read} if reason else {})
    assert report.planned_share == (0 if reason else 1)
    assert (reason or "100.0%") in report.backends["loaders"]


def test_what_no_loader_takes_is_not_read(save):
    whole = torch.full((4, 256, 256), torch.nan)
    whole[2] = 1
    model = holder(lambda param, weight: copy(param, weight[2]), 256, 256)
    assert load_model(model, save({"weight": whole})).bytes_read == model.weight.nbytes
    assert model.weight.eq(1).all()


def test_an_adapter_is_merged_for_the_slice_alone(tmp_path):
    config = checkpoints.DENSE | checkpoints.SMALL | {"num_hidden_layers": 1}
    base = checkpoints.write_checkpoint(tmp_path / "base", config)
    lora, name = checkpoints.write_lora(tmp_path / "lora", config), "model.layers.0.mlp.up_proj"
    reports, models = [], [Sharded(512, 256, 0, 0, 1), Sharded(512, 256, 0, 3, 4)]
    for layer in models:
        model = nn.Module()
        model._modules[name] = layer
        others = [other for other in shardload.open_checkpoint(base) if name not in other]
        merged = prepare(shardload.open_checkpoint(base), [lora]).ignore(others)
        reports.append(load_model(model, merged))
    torch.testing.assert_close(models[1].weight, models[0].weight[384:])
    down = checkpoints.LORA_RANK * 256 * 2  # Every slice of rows needs all of this factor.
    assert reports[1].bytes_read - down == (reports[0].bytes_read - down) / 4
    assert reports[1].planned_share == 1


def test_small_slices_go_through_the_ring(qwen, save):
    model = Engine(qwen.config, 1, 2)
    with FakeCuda():
        report = load_model(model, save(qwen.state_dict()))
    assert "ring" in report.backends["transfer"] and report.planned_share == 1
    assert_holds(model, expected_shard(qwen.state_dict(), 1, 2))


@pytest.mark.parametrize("stalled", ["copies", "kernels"])
def test_the_callers_stream_waits_for_a_copy(save, stalled):
    def loader(param, weight):
        copy(param, weight)
        seen.extend(cuda.current_stream().sees([param.detach()]))

    seen, model, values = [], holder(loader, 64, 64), torch.randn(64, 64)
    with FakeCuda(stalled=stalled, late_caller=True) as cuda:
        load_model(model, save({"weight": values}))
    assert torch.equal(seen[0], values)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.copies = [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations.append(func)
        if func is torch.ops.aten.copy_.default:
            self.copies.append(args[0].numel())
        return func(*args, **(kwargs or {}))


def test_an_engines_own_mode_does_not_see_the_ring(save):
    counting = Counting()

    def loader(param, weight):
        with counting:
            weight.data_ptr()
        param.data[...] = weight

    model, values = holder(loader, 64, 64), torch.randn(64, 64)
    with FakeCuda() as cuda:
        load_model(model, unmapped(save({"weight": values})))
    assert cuda.bytes_from_pinned == values.nbytes and not counting.operations
    assert_holds(model, {"weight": values})


def test_an_engines_own_mode_sees_the_copies(save):
    """As vLLM counts them, first into a stand-in on the meta device."""
    counting = Counting()

    def loader(param, weight):
        with counting:
            copy(torch.empty(LARGE, device="meta"), weight)
            copy(param, right_half(weight))

    model, whole = holder(loader, 512, 512), torch.randn(LARGE)
    assert load_model(model, save({"weight": whole})).bytes_read == whole.nbytes // 2
    assert counting.copies == [whole.numel(), whole.numel() // 2]
    assert_holds(model, {"weight": right_half(whole)})


def test_a_tensor_that_a_loader_installs_is_ordinary_afterwards(save):
    def install(param, weight):
        model.weight, model.row = nn.Parameter(weight), weight[1]
        model.weight.mark = "kept"

    model, whole = holder(install, 4, 4), torch.randn(4, 4)
    load_model(model, save({"weight": whole}))
    assert type(model.weight) is nn.Parameter and vars(model.weight) == {"mark": "kept"}
    assert type(model.row) is torch.Tensor and model.row.data_ptr() == model.weight[1].data_ptr()
    assert_holds(model, {"weight": whole})


def test_a_parameter_that_takes_its_tensor_unseen_is_refused(save):
    def loader(param, weight):
        with torch._C.DisableTorchFunction():
            adopt(param, weight)

    with pytest.raises(CheckpointError, match="'weight' was set by native code"):
        load_model(holder(loader, 4), unmapped(save({"weight": torch.ones(4)})))


def test_an_unread_tensor_of_a_failed_load_has_no_values(save):
    kept, source = [], unmapped(save({"weight": torch.ones(4)}))
    with pytest.raises(CheckpointError, match="failed at 'weight'"):
        load_model(holder(lambda p, w: (kept.append(w), w[9]), 4), source)
    with pytest.raises(CheckpointError, match="its load failed"):
        kept[0].sum()


def test_a_consumer_may_keep_every_tensor(tmp_path):
    kept, weights = [], {f"w{n}": torch.randn(100) for n in range(50)}
    for name, tensor in weights.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")

    def keep(param, weight):
        kept.append((param, weight))
        copy(param, weight)

    descriptors = len(os.listdir("/proc/self/fd"))
    model = holder(keep, 100, names=weights)
    load_model(model, tmp_path)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    for path in tmp_path.iterdir():
        path.unlink()
    assert_holds(model, weights)
    assert len(kept) == 50 and all(torch.equal(param, weight) for param, weight in kept)
    kept.clear()
    assert not is_mapped(tmp_path)


def test_a_file_that_shrinks_between_tensors(save):
    path = save({"a": torch.ones(50_000), "b": torch.ones(50_000)})

    def truncate(param, weight):
        copy(param, weight)
        os.truncate(path, 100)

    with pytest.raises(CheckpointError, match="changed after its header was read"):
        load_model(holder(truncate, 50_000, names="ab"), path)


def test_torch_files_with_views_and_ties(tmp_path):
    base = torch.randn(6, 6)
    weights = {"a": base, "b": base, "c": base.t(), "d": base.flatten()[6:].view(5, 6)}
    torch.save(weights, tmp_path / "model.pt")
    model = nn.Module()
    for name, tensor in weights.items():
        setattr(model, name, nn.Parameter(torch.empty(tensor.shape)))
        getattr(model, name).weight_loader = lambda p, w: (copy(p, w), w.zero_())
    load_model(model, tmp_path / "model.pt")
    assert_holds(model, weights)


def test_parameter_subclasses_survive_the_meta_device(save):
    class Doubling(nn.Parameter):
        def fill(self, weight):
            self.data.copy_(2 * weight)

    model = nn.Module()
    model.weight = Doubling(torch.empty(3, device="meta"))
    model.weight.weight_loader = lambda param, weight: param.fill(weight)
    load_model(model, save({"weight": torch.ones(3)}), device="cpu")
    assert_holds(model, {"weight": torch.full((3,), 2.0)})


def load_with_a_failing_rank(group, config, path):
    model = Engine(config, group.rank, group.size)
    if group.rank == 1:
        model.lm_head.weight.weight_loader = lambda param, weight: None
    with pytest.raises(CheckpointError) as error:
        load_model(model, path, group=group)
    return str(error.value)


def test_a_failure_on_one_rank_reaches_all(qwen, save, ranks):
    for message in ranks.run(2, load_with_a_failing_rank, qwen.config, save(qwen.state_dict())):
        assert "rank 1" in message and "'lm_head.weight' wrote nothing" in message


slices = st.builds(slice, st.integers(0, 5), st.integers(0, 6), st.integers(1, 3))


@given(st.lists(st.tuples(slices, slices, slices), max_size=5), st.permutations(range(3)))
def test_written_bytes_equal_a_mask(boxes, order):
    mask = torch.zeros(4, 5, 6, dtype=torch.int16)
    views = [mask.permute(order)[box].fill_(1) for box in boxes]
    assert union_bytes(map(Extent.of, views)) == 2 * mask.sum()
