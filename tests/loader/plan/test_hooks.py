"""Modules with load code of their own, and tensors that are no plain memory, against torch."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations

import shardload
from shardload import CheckpointError, load_model
from shardload.loader.reload import stage_reload
from support import randomise


def stored(folder, tensors, name="model"):
    path = folder / f"{name}.safetensors"
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, path)
    return path


def held(model):
    return {n: t.detach().clone() for n, t in (*model.named_parameters(), *model.named_buffers())}


def assert_loads_like_torch(folder, make, tensors, device="cpu"):
    expected = make()
    expected.load_state_dict({name: value.clone() for name, value in tensors.items()})
    with torch.device(device):
        model = make()
    report = load_model(model, stored(folder, tensors), device="cpu")
    torch.testing.assert_close(held(model), held(expected), atol=0, rtol=0)
    return report


def loading_by(code):
    """A model whose inner layer calls `code(layer, state, prefix, load)` to load itself."""

    class Layer(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            def load(state):
                nn.Linear._load_from_state_dict(self, state, prefix, *rest)

            code(self, state, prefix, load)

    return lambda: nn.Sequential(nn.Linear(4, 4), Layer(4, 4))


def changing(change):
    return lambda layer, state, prefix, load: load(
        state | {f"{prefix}weight": change(state[f"{prefix}weight"])}
    )


def copying_by_itself(layer, state, prefix, load):
    layer.weight.data.copy_(state[f"{prefix}weight"].T)
    layer.bias.data = state[f"{prefix}bias"]


REARRANGING = {
    "transposes": changing(lambda w: w.t().contiguous()),
    "interleaves": changing(lambda w: torch.cat([w[1::2], w[..., ::2, :]])),
    "swaps halves": changing(lambda w: torch.cat(w.chunk(2, dim=-1)[::-1], dim=1)),
    "regroups": changing(lambda w: w.view(2, 2, -1).permute(1, 0, 2).flatten(0, 1)),
    "restacks": changing(lambda w: torch.stack(w.unbind(0), 1)[None].squeeze(0).to(w.dtype)),
    "rounds": changing(lambda w: w.to(torch.bfloat16).float()),
    "copies by itself": copying_by_itself,
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", REARRANGING)
def test_own_load_code_that_rearranges(tmp_path, kind, device):
    make = loading_by(REARRANGING[kind])
    report = assert_loads_like_torch(tmp_path, make, held(randomise(make())), device)
    assert report.renamed.keys() == {"1.weight"}


def scaling_afterwards(layer, state, prefix, load):
    load(state)
    layer.weight.data.mul_(2)


def caching(layer, state, prefix, load):
    load(state)
    layer.cache = layer.weight.sum()


def remembering(layer, state, prefix, load):
    layer.loaded_from = prefix
    load(state)


def checking(layer, state, prefix, load):
    assert state[f"{prefix}weight"].isfinite().all()
    load(state)


def writing_to_a_view(layer, state, prefix, load):
    state[f"{prefix}weight"].data[:2].zero_()
    load(state)


def replacing(layer, state, prefix, load):
    load(state)
    layer.weight = nn.Parameter(layer.weight.flip(0))


def adding_a_buffer(layer, state, prefix, load):
    load(state)
    layer.register_buffer("lengths", layer.weight.norm(dim=1), persistent=False)


CHANGING = [changing(lambda w: w * 2), scaling_afterwards, writing_to_a_view, replacing]
HARMLESS = [caching, remembering, checking, adding_a_buffer]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("code", CHANGING + HARMLESS)
def test_own_load_code_that_needs_values(tmp_path, code, device):
    make = loading_by(code)
    report = assert_loads_like_torch(tmp_path, make, held(randomise(make())), device)
    assert report.renamed.keys() == ({"1.weight"} if code in CHANGING else set())


@pytest.mark.parametrize("code", CHANGING + HARMLESS)
def test_own_load_code_changes_nothing_in_a_refused_load(tmp_path, code):
    model = loading_by(code)()
    before, attributes = held(model), set(vars(model[1]))
    tensors = held(randomise(loading_by(code)())) | {"extra": torch.ones(1)}
    with pytest.raises(CheckpointError, match="'extra' has no place"):
        load_model(model, stored(tmp_path, tensors))
    torch.testing.assert_close(held(model), before, atol=0, rtol=0)
    assert set(vars(model[1])) == attributes


def test_what_load_code_caches_follows_a_reload_whose_old_file_is_gone(tmp_path):
    def code(layer, state, prefix, load):
        caching(layer, state, prefix, load)
        layer.first.copy_(layer.weight[0])

    model = loading_by(code)()
    tensors = held(model)
    model[1].register_buffer("first", torch.zeros(4), persistent=False)
    model[1].register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
    load_model(model, old := stored(tmp_path, tensors | {"1.weight": torch.ones(4, 4)}))
    new = stored(tmp_path, tensors | {"1.weight": torch.eye(4)}, "new")
    old.unlink()
    staged = stage_reload(model, new)
    assert model[1].cache == 16 and model[1].first.tolist() == [1, 1, 1, 1]
    staged.commit()
    assert model[1].cache == 4 and model[1].first.tolist() == [1, 0, 0, 0]
    assert torch.equal(model[1].weight, torch.eye(4))


def test_a_childs_code_sees_what_its_parent_has_set(tmp_path):
    def hook(module, state, prefix, *_):
        module[1].factor = state.pop("factor").item()

    def code(layer, state, prefix, load):
        load(state | {f"{prefix}weight": state[f"{prefix}weight"] * getattr(layer, "factor", 1)})

    def make():
        (model := loading_by(code)()).register_load_state_dict_pre_hook(hook)
        return model

    assert_loads_like_torch(tmp_path, make, held(make()) | {"factor": torch.tensor(3.0)})


def test_load_code_that_replaces_a_child_is_refused(tmp_path):
    model = nn.Sequential(child := nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(lambda m, *_: m.add_module("0", nn.Linear(2, 2)))
    with pytest.raises(CheckpointError, match="replaces 0"):
        load_model(model, stored(tmp_path, held(model)))
    assert model[0] is child


def test_a_hooked_layer_may_be_left_out(tmp_path):
    model = loading_by(checking)()
    tensors = {"0.weight": torch.eye(4), "0.bias": torch.ones(4)}
    load_model(model, stored(tmp_path, tensors), allow_missing=["1."])
    assert torch.equal(model[0].weight, torch.eye(4))


def test_a_parents_hook_that_splits_and_drops(tmp_path):
    def hook(module, state, prefix, *_):
        state[f"{prefix}0.weight"], state[f"{prefix}1.weight"] = state.pop("fused").split([3, 2])
        del state["step"]

    def make():
        model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(4, 2, bias=False))
        model.register_load_state_dict_pre_hook(hook)
        return model

    tensors = {"fused": torch.randn(5, 4), "step": torch.ones(1)}
    assert {"fused", "step"} <= assert_loads_like_torch(tmp_path, make, tensors).renamed.keys()
    with pytest.raises(CheckpointError, match="'extra' has no place"):
        load_model(make(), stored(tmp_path, tensors | {"extra": torch.ones(1)}))
    with pytest.raises(CheckpointError, match="raised KeyError"):
        load_model(make(), stored(tmp_path, {"fused": torch.randn(5, 4)}))


def with_method(method, inner=lambda: nn.Linear(4, 4)):
    """A model whose `load_state_dict` is `method(model, state, torchs_own)`."""

    class Own(nn.Sequential):
        def load_state_dict(self, state):
            return method(self, state, super().load_state_dict)

    return lambda: Own(nn.Linear(4, 4), inner())


def each(change):
    return lambda model, state, load: load({name: change(value) for name, value in state.items()})


def delegating(model, state, load):
    for index, child in enumerate(model):
        child.load_state_dict({name: state[f"{1 - index}.{name}"] for name in ("weight", "bias")})


def looping(model, state, load):
    for name, tensor in model.state_dict().items():
        tensor.copy_(state[name])


def filtering(model, state, load):
    own = model.state_dict()
    load(own | {name: value for name, value in state.items() if value.shape == own[name].shape})


def noting(model, state, load):
    load(state)
    model.total = float(state["0.bias"].sum())


METHODS = {
    "passes on": (lambda model, state, load: load(state, strict=False), False),
    "calls torch's by name": (lambda m, state, _: nn.Module.load_state_dict(m, state), False),
    "filters": (filtering, False),
    "loops": (looping, False),
    "notes": (noting, False),
    "transposes": (each(lambda value: value.t()), True),
    "scales": (each(lambda value: value * 2), True),
    "delegates": (delegating, True),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("method", "changes"), METHODS.values(), ids=METHODS)
def test_a_load_state_dict_of_its_own(tmp_path, method, changes, device):
    make = with_method(method)
    report = assert_loads_like_torch(tmp_path, make, held(randomise(make())), device)
    assert bool(report.renamed) == changes and not report.warnings


def test_a_load_state_dict_comes_before_the_hooks_and_serves_reloads(tmp_path):
    def method(model, state, load):
        noting(model, {f"{name[4:]}": value.t() for name, value in state.items()}, load)

    make = with_method(method, loading_by(changing(lambda weight: weight.flip(0))))
    model, expected, calls = make(), make(), []
    model.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    for seed, load in enumerate([load_model, shardload.reload]):
        tensors = {f"old_{name}": value for name, value in held(randomise(make(), seed)).items()}
        expected.load_state_dict(tensors)
        load(model, stored(tmp_path, tensors, seed))
        torch.testing.assert_close(held(model), held(expected), atol=0, rtol=0)
        assert model.total == expected.total
    assert len(calls) == 2 and "_load_from_state_dict" not in vars(model)


def doubling_afterwards(model, state, load):
    load(state)
    with contextlib.suppress(Exception):
        model[0].weight.data *= 2


def tying(model, state, load):
    load(state)
    model[1][0].weight = model[0].weight


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (doubling_afterwards, "on a tensor of the model"),
        (tying, "replaces weight"),
        (looping, "bypasses the load hooks of 1.1"),
        (lambda m, state, load: load(state | {"1.0.bias": m[0].bias}), "from the model itself"),
        (lambda m, state, load: state["absent"], "raised KeyError"),
    ],
)
def test_a_load_state_dict_that_cannot_be_followed_is_refused(tmp_path, method, message):
    model = with_method(method, loading_by(checking))()
    before = held(model)
    with pytest.raises(CheckpointError, match=f"load_state_dict of Own .*{message}"):
        load_model(model, stored(tmp_path, {name: value + 1 for name, value in before.items()}))
    torch.testing.assert_close(held(model), before, atol=0, rtol=0)


def test_a_weight_loader_is_not_run_twice_for_a_load_state_dict_that_calls_it(tmp_path):
    def method(model, state, load):
        model[0].weight.weight_loader(model[0].weight, state["0.weight"])

    model = with_method(method)()
    model[0].weight.weight_loader = lambda param, weight: param.data.copy_(weight.T)
    with pytest.raises(CheckpointError, match=r"load_state_dict of Own .*copy_ on a tensor"):
        load_model(model, stored(tmp_path, held(model)))


def test_what_a_load_state_dict_fills_in_from_the_model_is_missing(tmp_path):
    model, path = with_method(filtering)(), stored(tmp_path, {"0.weight": torch.eye(4)})
    with pytest.raises(CheckpointError, match=r"'0\.bias' is missing"):
        load_model(model, path)
    load_model(model, path, allow_missing=["0.bias", "1"])
    assert torch.equal(model[0].weight, torch.eye(4))


@pytest.mark.parametrize(
    "make", [with_method(each(lambda value: value.t())), loading_by(REARRANGING["transposes"])]
)
def test_an_adapter_is_not_merged_before_code_that_changes_its_tensor(tmp_path, make):
    base = stored(tmp_path, held(make()))
    factors = {"1.lora_A.weight": torch.rand(1, 4), "1.lora_B.weight": torch.rand(4, 1)}
    adapters = [shardload.Adapter(stored(tmp_path, factors, "lora"), alpha=1)]
    with pytest.raises(CheckpointError, match=r"'1\.weight' is changed by an adapter and then"):
        load_model(make(), base, adapters=adapters)
    load_model(model := with_method(filtering)(), base, adapters=adapters)
    delta = factors["1.lora_B.weight"] @ factors["1.lora_A.weight"]
    torch.testing.assert_close(model[1].weight, load_file(base)["1.weight"] + delta)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.settings = {}

    def set_extra_state(self, state):
        self.settings["scale"] = state


def test_extra_state_that_is_a_tensor_is_set(tmp_path):
    model = nn.Sequential(Scaled())
    load_model(model, stored(tmp_path, held(model) | {"0._extra_state": torch.tensor(3.0)}))
    assert model[0].settings["scale"].item() == 3


def test_other_extra_state_is_not_dropped_unasked(tmp_path):
    model = nn.Sequential(Scaled())
    tensors = held(randomise(nn.Sequential(Scaled())))
    torch.save(tensors | {"0._extra_state": {"scale": 3}}, path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"'0\._extra_state' is missing, or is no tensor"):
        load_model(model, path)
    load_model(model, path, allow_missing=["*._extra_state"])
    torch.testing.assert_close(held(model), tensors)


def test_load_code_that_is_set_on_one_module(tmp_path):
    def make():
        model = nn.Linear(2, 2, bias=False)
        model._load_from_state_dict = lambda state, *_: model.weight.data.copy_(state["weight"].T)
        return model

    assert_loads_like_torch(tmp_path, make, {"weight": torch.rand(2, 2)})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_old_weight_norm_and_batch_norm(tmp_path, device, prefix):
    def make():
        return nn.Sequential(parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), nn.BatchNorm1d(3))

    old = {"0.weight_g": torch.rand(3, 1, 1), "0.weight_v": torch.rand(3, 2, 2)}
    rest = ("0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var")
    old |= {name: torch.rand(3) for name in rest}
    (expected := make()).load_state_dict(old)
    model = make().to(device)
    load_model(model, stored(tmp_path, {prefix + n: t for n, t in old.items()}), device="cpu")
    torch.testing.assert_close(held(model), held(expected), atol=0, rtol=0)
    del old["1.running_var"]
    with pytest.raises(CheckpointError, match=r"'1\.running_var' is missing"):
        load_model(make(), stored(tmp_path, old))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_torchs_other_modules_with_load_code(tmp_path, norm):
    def make():
        return nn.Sequential(norm(nn.Linear(3, 2)), nn.InstanceNorm1d(2, affine=True))

    assert not assert_loads_like_torch(tmp_path, make, dict(make().state_dict())).notes


class Tagged(nn.Parameter):
    pass


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_subclasses_with_memory_keep_their_class(tmp_path, device):
    model = nn.Module()
    model.a = Tagged(torch.empty(2, device=device))
    model.b = nn.Parameter(torch.empty(2, device=device).as_subclass(Marked))
    model.register_buffer("c", torch.empty(2, device=device).as_subclass(Marked))
    model.a.tag = "kept"
    tensors = {name: torch.rand(2) for name in "abc"}
    load_model(model, stored(tmp_path, tensors), device="cpu")
    assert (type(model.a), type(model.b), type(model.c)) == (Tagged, Marked, Marked)
    assert model.a.tag == "kept" and [name for name, _ in model.named_parameters()] == ["a", "b"]
    assert all(torch.equal(getattr(model, name), value) for name, value in tensors.items())


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    tensor = torch.zeros(2, 2)
    tensor.untyped_storage().resize_(0)
    return tensor


UNFILLABLE = {
    "no memory of its own": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2)),
    "a Wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2), device="meta"),
    "freed": freed,
    "sparse": lambda: torch.eye(2).to_sparse(),
    "expanded": lambda: torch.zeros(2).expand(2, 2),
    "negated": lambda: torch._neg_view(torch.zeros(2, 2)),
    "lazy module": lambda: nn.LazyBatchNorm1d().running_mean,
}


@pytest.mark.parametrize("message", UNFILLABLE)
def test_tensors_that_are_no_plain_memory_are_refused(tmp_path, message):
    model = nn.Module()
    model.register_buffer("weight", UNFILLABLE[message]())
    for load in (load_model, shardload.reload):
        with pytest.raises(CheckpointError, match=f"'weight' .*{message}"):
            load(model, stored(tmp_path, {"weight": torch.eye(2)}))


def test_a_lazy_module_loads_once_it_has_run(tmp_path):
    model, tensors = nn.LazyLinear(2), held(nn.Linear(3, 2))
    with pytest.raises(CheckpointError, match="run the model once"):
        load_model(model, stored(tmp_path, tensors))
    model(torch.ones(3))
    load_model(model, stored(tmp_path, tensors))
    torch.testing.assert_close(held(model), tensors)


def test_hooks_after_a_load_and_a_reload(tmp_path):
    def remember(module, keys):
        module.total = module.weight.sum().item()

    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].register_load_state_dict_post_hook(remember)
    load_model(model, stored(tmp_path, {"0.weight": torch.ones(2, 2)}))
    assert model[0].total == 4
    shardload.reload(model, stored(tmp_path, {"0.weight": torch.eye(2)}, "other"))
    assert model[0].total == 2
