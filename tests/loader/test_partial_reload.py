"""`partial=True`, against a load of files in which just those tensors differ."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from adapter_support import edit_tensors, saved, train
from packed_models import packable_model, save_packed
from sent_tensors import SENDERS, assert_holds, loaded, weights_of
from shardload import CheckpointError, reload
from support import assert_close, tiny_model

K, Q = (f"model.layers.0.self_attn.{part}_proj" for part in "kq")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
CASES = {
    "fused": ("llama", {}, f"{K}.weight"),
    "tied": ("llama", {"tie_word_embeddings": True}, "model.embed_tokens.weight"),
    "expert": ("qwen3_moe", EXPERTS, "model.layers.1.mlp.experts.2.up_proj.weight"),
    "converted": (
        "mixtral",
        {"num_local_experts": 4},
        "model.layers.1.block_sparse_moe.experts.2.w3.weight",
    ),
}


@pytest.fixture(params=[*SENDERS, "file"])
def send(request, tmp_path):
    def in_a_file(tensors):
        save_file(tensors, path := tmp_path / f"{min(tensors)}.safetensors")
        return path

    return SENDERS.get(request.param, in_a_file)


def changed(folder, name):
    """Changes that tensor in the folder, and returns it."""
    given = {name: load_file(folder / "model.safetensors")[name] + 1}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(given))
    return given


@pytest.mark.parametrize("case", CASES)
def test_only_the_given_tensor_changes_until_a_whole_reload(tmp_path, case, send):
    kind, settings, name = CASES[case]
    old, new = (saved(tiny_model(kind, **settings), tmp_path / n) for n in ("old", "new"))
    given = changed(new, name)
    for rank, size in (0, 1), (0, 2), (1, 2):
        model = loaded(old, rank, size)
        before = weights_of(model)
        report = reload(model, send(given), partial=True)
        assert_holds(model, loaded(new, rank, size))
        assert report.bytes_read <= given[name].nbytes and not report.skipped
        reload(model, old)
        assert_holds(model, before)


def test_other_changes_stay_and_no_old_tensor_is_read(llama, send):
    model = loaded(llama)
    tensors = tiny_model(seed=1).state_dict()
    reload(model, tensors)
    with torch.no_grad():
        model.get_parameter("model.norm.weight").add_(1)
    tensors["model.norm.weight"] += 1
    for name in f"{K}.weight", f"{Q}.weight":
        tensors[name] += 1
        reload(model, send({name: tensors[name]}), partial=True)
    reload(expected := loaded(llama), tensors)
    assert_holds(model, expected)


def test_a_stack_under_the_model_s_own_name(tmp_path):
    reference = tiny_model("mixtral", num_local_experts=4)
    model, name = (
        loaded(saved(reference, tmp_path / "old"), 1, 2),
        "model.layers.0.mlp.experts.down_proj",
    )
    reload(model, {name: reference.state_dict()[name].add_(1)}, partial=True)
    assert_holds(model, loaded(saved(reference, tmp_path / "new"), 1, 2))


def test_a_module_that_was_never_loaded():
    model = nn.Linear(2, 3)
    expected = weights_of(model) | {"bias": torch.ones(3)}
    reload(model, {"bias": torch.ones(3)}, partial=True)
    assert_holds(model, expected)


def test_the_adapters_stay_on_top(tmp_path, llama, llama_original, llama_reference, send):
    train(llama_reference, lora := tmp_path / "lora")
    model, given = loaded(llama_original, 1, 2, adapters=[lora]), changed(llama, f"{K}.weight")
    reload(model, send(given), partial=True)
    assert_close(weights_of(model), weights_of(loaded(llama, 1, 2, adapters=[lora])))
    with pytest.raises(CheckpointError, match="keeps the adapters of the last load"):
        reload(model, send(given), partial=True, adapters=[f"{lora}:0.5"])


@pytest.mark.parametrize("quantized", ["packed", "dequantize"])
def test_parts_of_a_quantized_model(tmp_path, quantized, send):
    save_packed(packable_model(), old := tmp_path / "old", "gptq")
    save_packed(packable_model(), new := tmp_path / "new", "gptq", seed=1)
    model = loaded(old, 1, 2, quantized=quantized)
    before, expected = weights_of(model), loaded(old, 1, 2, quantized="dequantize")
    stored = load_file(new / "model.safetensors")
    given = {name: tensor for name, tensor in stored.items() if name.startswith(K)}
    with pytest.raises(CheckpointError, match="scales"):
        reload(model, send({n: t for n, t in given.items() if "scales" not in n}), partial=True)
    floats = {f"{Q}.weight": torch.randn_like(packable_model().get_parameter(f"{Q}.weight"))}
    for tensors in given, floats:
        reload(model, send(tensors), partial=True)
    edit_tensors(copy := new / "model.safetensors", lambda tensors: tensors.clear())
    kept = {n: t for n, t in load_file(old / copy.name).items() if not n.startswith(f"{Q}.")}
    bias = {f"{Q}.bias": load_file(old / copy.name)[f"{Q}.bias"]}
    save_file(kept | bias | given | floats, copy)
    reload(expected, new)
    assert_close(weights_of(model), weights_of(expected))
    reload(model, old)
    assert_holds(model, before)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "has no tensors"),
        ({"model.nrom.weight": torch.ones(27)}, "has no place"),
        ({"model.norm.weight": torch.ones(28)}, "has the shape"),
        ({"model.norm.weight": torch.full((27,), float("inf"))}, "gets infinity"),
    ],
)
def test_the_checks_are_the_same(llama, tensors, message):
    model = loaded(llama)
    before = weights_of(model)
    with pytest.raises(CheckpointError, match=message):
        reload(model, tensors, partial=True)
    assert_holds(model, before)
