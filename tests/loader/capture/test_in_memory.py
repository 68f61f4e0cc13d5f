"""Tensors in memory as a source, against the same tensors in files."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardload
from adapter_support import saved, train
from packed_models import packable_model, save_packed
from sent_tensors import SENDERS, assert_holds, in_one_buffer, loaded, weights_of
from shardload import CheckpointError, load_model, reload
from shardload.loader.capture import in_memory, slices
from shardload.loader.ranks import checks
from shardload.loader.reload import stage_reload
from support import TOKENS, assert_close, reference_logits, tiny_model

UP = "model.layers.0.mlp.up_proj.weight"
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 11},
    "mixtral": {"num_local_experts": 4},
}
by_sender = pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)


@pytest.fixture(autouse=True)
def slice_small_tensors(monkeypatch):
    monkeypatch.setattr(slices, "_SMALL_BYTES", 0)


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the copies that are made of a sender's tensors."""
    sizes, copy = [], in_memory.Slabs.of

    def counting(self, block):
        sizes.append(block.nbytes)
        return copy(self, block)

    monkeypatch.setattr(in_memory.Slabs, "of", counting)
    return sizes


def stored_in(folder):
    return load_file(folder / "model.safetensors")


def linear(**tensors):
    return {"weight": torch.randn(5, 4), "bias": torch.randn(5), **tensors}


@by_sender
@pytest.mark.parametrize("kind", MODELS)
def test_a_reload_equals_a_load_from_files(tmp_path, kind, send):
    first, trained = (tiny_model(kind, seed, **MODELS[kind]) for seed in (0, 1))
    old, new = saved(first, tmp_path / "old"), saved(trained, tmp_path / "new")
    for rank, size in (0, 1), (1, 3):
        expected = loaded(new, rank, size, dtype="bfloat16")
        for tensors in stored_in(new), trained.state_dict():  # Experts apart, and stacked.
            model = loaded(old, rank, size, dtype="bfloat16")
            before = weights_of(model)
            reload(model, send(tensors))
            assert_holds(model, expected)
        reload(model, old)
        assert_holds(model, before)


@pytest.mark.parametrize("kind", MODELS)
def test_only_the_rank_s_slices_of_an_iterable_are_kept(tmp_path, kind, copied):
    folder = saved(tiny_model(kind, **MODELS[kind]), tmp_path)
    model = loaded(folder, 1, 3)
    report = reload(model, in_one_buffer(stored_in(folder)))
    assert sum(copied) == report.bytes_held < sum(t.nbytes for t in stored_in(folder).values()) / 2


def test_small_copies_share_slabs_and_keep_their_values(monkeypatch):
    monkeypatch.setattr(in_memory, "_SMALL_BYTES", 200)
    monkeypatch.setattr(in_memory, "_SLAB_BYTES", 256)
    blocks = [torch.arange(3).char(), torch.tensor(2.5).double(), torch.randn(9, 5)[:, 1:4]]
    blocks += [torch.randn(60)[10:], torch.randn(100), torch.empty(0, 2)]
    made = list(map(in_memory.Slabs().of, blocks))
    torch.testing.assert_close(made, blocks, rtol=0, atol=0)
    storages = [copy.untyped_storage().data_ptr() for copy in made]
    assert len(set(storages[:3])) == 1 and len(set(storages[:5])) == 3


def test_a_first_load_keeps_only_slices_too(llama, copied):
    from shardload.parallel.models import BuildOptions, build_model

    options = BuildOptions(shardload.ParallelGroup(1, 3), torch.float32, False)
    model = build_model(shardload.open_checkpoint(llama), options)
    tensors = {f"module.{name}": tensor for name, tensor in stored_in(llama).items()}
    report = load_model(model, in_one_buffer(tensors), device="cpu")
    assert_holds(model, loaded(llama, 1, 3))
    assert sum(copied) == report.bytes_held


def test_a_wrong_forecast_is_refused(llama, monkeypatch):
    model = loaded(llama)
    before = weights_of(model)
    monkeypatch.setattr(slices.SlicePredictor, "boxes", lambda *_: [(range(1), range(1))])
    with pytest.raises(CheckpointError, match="that this rank does not have"):
        reload(model, in_one_buffer(tiny_model(seed=1).state_dict()))
    assert_holds(model, before)


@by_sender
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_adapters_go_on_top(tmp_path, llama, llama_reference, send, settings):
    train(llama_reference, lora := tmp_path / "lora", **settings)
    new = saved(trained := tiny_model(seed=1), tmp_path / "new")
    model = loaded(llama, 1, 2)
    reload(model, send(trained.state_dict()), adapters=[lora])
    assert_close(weights_of(model), weights_of(loaded(new, 1, 2, adapters=[lora])))


@by_sender
@pytest.mark.parametrize("quantized", ["packed", "dequantize"])
@pytest.mark.parametrize("name", ["gptq", "awq", "nvfp4", "nf4", "bitsandbytes-int8"])
def test_quantized_tensors_and_floats(tmp_path, name, quantized, send):
    save_packed(packable_model(), old := tmp_path / "old", name)
    floats = save_packed(packable_model(), new := tmp_path / "new", name, seed=1)
    options = {"rank": 1, "size": 2, "quantized": quantized, "dtype": "float32"}
    model, expected = loaded(old, **options), weights_of(loaded(new, **options))
    for tensors in stored_in(new), floats.state_dict():
        reload(model, send(tensors))
        assert_close(weights_of(model), expected)
        reload(model, old)


@by_sender
def test_a_load_converts_transformers_names(tmp_path, send):
    model, trained = (tiny_model("mixtral", seed, num_local_experts=4) for seed in (0, 1))
    load_model(model, send(stored_in(saved(trained, tmp_path))))
    assert_holds(model, trained)


@by_sender
def test_a_load_feeds_foreign_loaders(send):
    model, tensors = nn.Linear(4, 2), linear()
    for parameter in model.parameters():
        parameter.weight_loader = lambda param, weight: param.data.copy_(weight[3:])
    load_model(model, send(tensors))
    assert_holds(model, {name: tensor[3:] for name, tensor in tensors.items()})


@pytest.mark.parametrize("fill", [load_model, reload])
@pytest.mark.parametrize(
    "weight",
    [
        torch.randn(4, 5).T,
        torch.randn(11, 9)[1::2, 1::2],
        torch.randn(4).expand(5, 4),
        torch.randn(5, 4, requires_grad=True) * 2,
        nn.Parameter(torch.randn(5, 4, dtype=torch.float64)),
        torch._neg_view(torch.randn(5, 4)),
    ],
    ids=["transposed", "strided", "expanded", "graph", "parameter", "negated"],
)
def test_any_view(fill, weight):
    model = nn.Linear(4, 5)
    fill(model, linear(weight=weight))
    assert torch.equal(model.weight, weight.float())


@pytest.mark.parametrize("fill", [load_model, reload])
def test_a_source_made_of_the_model_s_own_memory(fill):
    model = nn.Sequential(nn.Linear(300, 300, bias=False), nn.Linear(300, 300, bias=False))
    swapped = {"0.weight": model[1].weight, "1.weight": model[0].weight.T}
    expected = {name: tensor.detach().clone() for name, tensor in swapped.items()}
    fill(model, swapped)
    assert_holds(model, expected)


@pytest.mark.parametrize("fill", [load_model, reload])
def test_values_are_taken_anew_and_not_kept(fill, copied):
    model, tensors = nn.Linear(4, 5), linear()
    for _ in range(2):
        tensors["weight"].data += 1
        fill(model, tensors)
        assert_holds(model, tensors)
    assert not copied
    tensors["bias"].untyped_storage().resize_(0)  # As FSDP frees what it has gathered.
    gc.disable()
    try:
        storage = weakref.ref(tensors.pop("weight").untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


def test_autograd_learns_of_a_reload():
    model = nn.Linear(4, 5)
    loss = model(torch.ones(4, requires_grad=True)).sum()
    reload(model, linear())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_staged_reload_has_the_values_of_its_staging():
    model, tensors = nn.Linear(4, 5), linear()
    expected, staged = {n: t.clone() for n, t in tensors.items()}, stage_reload(model, tensors)
    tensors["weight"].fill_(float("nan"))
    staged.commit()
    assert_holds(model, expected)


def test_a_hook_that_needs_values_and_files_afterwards(tmp_path):
    def double(module, state, prefix, *_):
        state["weight"] = state["weight"] * 2

    model, first, second = nn.Linear(4, 5), linear(), linear()
    model.register_load_state_dict_pre_hook(double)
    save_file(second, path := tmp_path / "model.safetensors")
    for source, tensors in (in_one_buffer(first), first), (path, second), (first, first):
        reload(model, source)
        assert_holds(model, tensors | {"weight": tensors["weight"] * 2})


def test_the_old_files_may_be_gone(llama):
    model, trained = loaded(llama), tiny_model(seed=1)
    shutil.rmtree(llama)
    reload(model, trained.named_parameters())
    assert_close(model(torch.tensor(TOKENS)), reference_logits(trained))


@by_sender
def test_prefix_and_ignore(send):
    model, tensors = nn.Linear(4, 5), linear()
    others = {"critic.weight": torch.ones(3), "actor.step": torch.tensor(7)}
    sent = {f"actor.{name}": tensor for name, tensor in tensors.items()} | others
    reload(model, send(sent), prefix="actor", ignore="step")
    assert_holds(model, tensors)


@by_sender
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), "up_proj.weight.* is missing"),
        (lambda t: t.update(extra=torch.ones(1)), "extra.* has no place"),
        (lambda t: t.update({UP: t[UP][1:]}), "has the shape"),
        (lambda t: t[UP][-1, -1].fill_(float("nan")), "up_proj.weight.* gets NaN"),
        (lambda t: t[UP][-1, -1].fill_(1e6), "too large for float16"),
        (lambda t: t.update({UP: t[UP].char()}), "is int8"),
        (lambda t: t[UP].view(-1)[-200:].zero_(), "zero bytes of the source in memory"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"] + 1}), "would untie"),
    ],
)
def test_a_refused_reload_changes_nothing(tmp_path, send, change, message):
    model = loaded(saved(tiny_model(**MODELS["llama"]), tmp_path), 1, 2, dtype="float16")
    before, tensors = weights_of(model), tiny_model(seed=1, **MODELS["llama"]).state_dict()
    change(tensors)
    with pytest.raises(CheckpointError, match=message):
        reload(model, send(tensors))
    assert_holds(model, before)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([*linear().items(), ("bias", torch.ones(5))], "bias.* is given twice"),
        ({"model": linear()}, "model.* is a dict, not a tensor"),
        (list(linear().values()), "a Tensor is not a pair"),
        (linear(bias=torch.ones(5, device="meta")), "bias.* is on the meta device"),
        (linear(weight=torch.ones(5, 4).to_sparse()), "no dense values"),
        (linear(bias=torch.ones(5, dtype=torch.complex128)), "complex128, which is not supported"),
        (nn.Linear(4, 5), "a Linear is not a source"),
        ({}, "weight.* is missing"),
    ],
)
def test_what_is_no_source(source, message):
    with pytest.raises(CheckpointError, match=message):
        reload(nn.Linear(4, 5), source)


def test_a_config_is_compared_only_if_one_is_named(llama, tmp_path):
    model, tensors = loaded(llama), tiny_model(seed=1).state_dict()
    other = saved(tiny_model(rms_norm_eps=0.5), tmp_path / "other")
    with pytest.raises(CheckpointError, match="describes another model"):
        reload(model, tensors, config=other)
    with pytest.raises(CheckpointError, match="only for load_model and reload"):
        shardload.from_pretrained(tensors, config=llama)
    calls = []
    report = reload(model, tensors, config=llama, progress=lambda *call: calls.append(call))
    assert calls[-1] == (report.bytes_read,) * 2 == (sum(t.nbytes for t in tensors.values()),) * 2


def test_an_iterable_is_not_begun_without_room_for_it(monkeypatch):
    monkeypatch.setattr(checks, "memory_pools", lambda: {checks.MACHINE: 10})
    model, items = nn.Linear(4, 5), iter(linear().items())
    with pytest.raises(CheckpointError, match="receiving the tensors needs"):
        reload(model, items)
    reload(model, dict(items))  # A mapping needs none.


def reload_with_trouble_on_rank_1(group, folder, tensors, trouble):
    def sent():
        for name, tensor in tensors.items():
            if name == UP and group.rank == 1:
                if trouble == "raises":
                    raise OSError("the trainer is gone")
                if trouble == "ends":
                    return
                tensor = tensor + 1
            yield name, tensor

    model = shardload.from_pretrained(folder, group=group, device="cpu")
    before = weights_of(model)
    with pytest.raises((CheckpointError, OSError)) as failure:
        reload(model, sent())
    assert_holds(model, before)
    reload(model, in_one_buffer(tensors))
    return str(failure.value), model(torch.tensor(TOKENS))


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("raises", "the trainer is gone"), ("ends", "absent on ranks [1]"), ("differs", UP)],
)
def test_trouble_on_one_rank_fails_on_all(llama, ranks, trouble, message):
    trained = tiny_model(seed=1)
    outcomes = ranks.run(2, reload_with_trouble_on_rank_1, llama, trained.state_dict(), trouble)
    for failure, logits in outcomes:
        assert message in failure
        assert_close(logits, reference_logits(trained))
