"""After any sequence of reloads, a model equals a fresh load of the same inputs."""

import copy
import pickle
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardload
from adapter_support import saved, train
from packed_models import packable_model, save_packed, save_tensors
from sent_tensors import SENDERS, assert_holds, loaded, weights_of
from shardload import CheckpointError, reload
from support import tiny_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Q = "model.layers.0.self_attn.q_proj"
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
KINDS = {
    "untied": lambda seed: tiny_model("llama", seed),
    "tied": lambda seed: tiny_model("llama", seed, **TIED),
    "tied, stored twice": lambda seed: tiny_model("llama", seed, **TIED),
    "tied, general path": lambda seed: tiny_model("gemma2", seed, hidden_size=27, **TIED),
    "experts": lambda seed: tiny_model("qwen2_moe", seed, **EXPERTS),
    "dequantized": lambda seed: packable_model(seed=seed),
    "packed": lambda seed: packable_model(seed=seed),
}


def write_base(kind, folder, seed):
    model = KINDS[kind](seed)
    if kind in ("dequantized", "packed"):
        return save_packed(model, folder, "gptq", seed)
    tensors = stored_in(saved(model, folder))
    if kind == "tied, stored twice":
        save_tensors(folder, tensors | {HEAD: tensors[EMBEDDING].clone()})
    return model


def stored_in(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def lora_on(model, folder, target, seed=1):
    train(model, folder, seed=seed, target_modules=[target]).save_pretrained(
        folder, save_embedding_layers=False
    )
    return folder


@pytest.fixture(scope="module", params=KINDS)
def inputs(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("inputs")
    bases = [folder / "first", folder / "second"]
    model, _ = (write_base(kind, base, seed) for seed, base in enumerate(bases))
    targets = ["lm_head", "q_proj", "o_proj", "embed_tokens"]
    return kind, bases, [lora_on(model, folder / t, t, seed) for seed, t in enumerate(targets)]


@pytest.mark.parametrize("seed", range(3))
def test_every_step_gives_a_fresh_load(inputs, tmp_path, seed):
    (kind, bases, loras), rng = inputs, random.Random(seed)
    rank, size = [(0, 1), (1, 2), (0, 3)][seed]
    options = {"quantized": "packed" if kind == "packed" else "dequantize"}
    stored = [stored_in(base) for base in bases]
    # A reload cannot untie, so the first load has the adapter that does.
    base, adapters = bases[0], loras[:1]
    model, tensors = loaded(base, rank, size, adapters=adapters, **options), stored[0]
    for step in range(10):
        action = rng.choice(
            ["whole", "adapters", "adapters", "partial", "partial", "copy", "write"]
        )
        if action == "copy":
            model = copy.deepcopy(model)
        elif action == "partial":
            some = rng.choice([EMBEDDING, f"{Q}.weight", rng.choice(sorted(tensors))])
            layer = some.rpartition(".")[0] + "."
            given = {n: t for n, t in rng.choice(stored).items() if n.startswith(layer)}
            tensors = tensors | given
            if kind.startswith("tied") and given.keys() & {EMBEDDING, HEAD}:
                [table] = given.values()
                tensors |= {name: table.clone() for name in tensors.keys() & {EMBEDDING, HEAD}}
                given = {rng.choice([EMBEDDING, HEAD]): table}
            reload(model, SENDERS[rng.choice(sorted(SENDERS))](given), partial=True)
        else:
            if action == "write":
                model.get_parameter("model.norm.weight").data.add_(1)
            else:
                adapters = rng.sample(loras, rng.randrange(3))
                base = rng.choice(bases) if action == "whole" else base
            tensors = stored[bases.index(base)]
            reload(model, base, adapters=adapters)
        expected = shutil.copytree(base, tmp_path / str(step))
        save_tensors(expected, tensors)
        assert_holds(model, loaded(expected, rank, size, adapters=adapters, **options))


@pytest.mark.parametrize("quantized", ["packed", "dequantize"])
def test_a_partial_reload_needs_no_file_of_a_quantized_base(tmp_path, quantized):
    lora = lora_on(
        save_packed(packable_model(), tmp_path / "base", "gptq"), tmp_path / "lora", "q_proj"
    )
    early, late = (
        loaded(tmp_path / "base", adapters=[lora], quantized=quantized) for _ in range(2)
    )
    given = {f"{Q}.weight": torch.randn(192, 96, generator=torch.manual_seed(0))}
    before = weights_of(early)
    assert not reload(early, given, partial=True).warnings
    shutil.rmtree(tmp_path / "base")
    reload(late, given, partial=True)
    assert_holds(late, early)
    assert any(not torch.equal(before[name], now) for name, now in weights_of(late).items())


def test_a_head_that_was_stored_apart_does_not_follow_the_embedding(tmp_path):
    tensors = stored_in(saved(tiny_model("llama", **TIED), tmp_path))
    save_tensors(tmp_path, tensors | {HEAD: (head := tensors[EMBEDDING] + 1)})
    with pytest.warns(UserWarning, match="both are kept"):
        model = loaded(tmp_path)
    reload(model, {EMBEDDING: head + 1}, partial=True)
    assert torch.equal(model.lm_head.weight, head)
    assert torch.equal(model.get_parameter(EMBEDDING), head + 1)


class Compiled(torch.nn.Module):
    """As torch.compile wraps a model, without the seconds that importing it takes."""

    def __init__(self, model):
        super().__init__()
        self._orig_mod = model


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_reload_of_a_container_removes_the_adapters_of_its_parts(
    is_pickled, llama, llama_reference, tmp_path
):
    lora = lora_on(llama_reference, tmp_path / "lora", "q_proj")
    model, name = copy.deepcopy(llama_reference), f"{Q}.weight"
    shardload.load_model(model, llama, adapters=[lora])
    model = pickle.loads(pickle.dumps(model)) if is_pickled else model
    container, stored = torch.nn.Sequential(model), stored_in(llama)
    reload(container, {f"0.{key}": value for key, value in stored.items()})
    for step, (view, key) in enumerate([(model, name), (container, f"0.{name}")], 1):
        reload(view, {key: stored[name] + step}, partial=True)
        assert torch.equal(model.get_parameter(name), stored[name] + step)


def test_a_deep_copy_of_a_shallow_one_has_its_own_adapters(llama, llama_reference, tmp_path):
    lora = lora_on(llama_reference, tmp_path / "lora", "q_proj")
    model, name = copy.deepcopy(llama_reference), f"{Q}.weight"
    shardload.load_model(model, llama, adapters=[lora])
    model, tuned = copy.copy(model), model.get_parameter(name).clone()
    reload(copy.deepcopy(model), llama)
    reload(model, {name: stored_in(llama)[name]}, partial=True)
    assert torch.equal(model.get_parameter(name), tuned)


def test_other_views_of_a_model_keep_its_adapters_or_are_refused(llama, llama_reference, tmp_path):
    lora = lora_on(llama_reference, tmp_path / "lora", "q_proj")
    model, wrapped = (copy.deepcopy(llama_reference) for _ in range(2))
    for each in (model, wrapped):
        shardload.load_model(each, llama, adapters=[lora])
    given = {f"{Q}.weight": stored_in(llama)[f"{Q}.weight"] + 1}
    pickled = pickle.dumps(model)
    assert b"shardload." not in pickled and str(tmp_path).encode() not in pickled
    for view in (pickle.loads(pickled), model.model, torch.nn.Sequential(model)):
        with pytest.raises(CheckpointError, match="would lose them"):
            reload(view, given, partial=True)
    reload(model, given, partial=True)
    reload(Compiled(wrapped), given, partial=True)
    assert_holds(wrapped, model)
    assert not torch.equal(model.get_parameter(f"{Q}.weight"), given[f"{Q}.weight"])


def test_a_reload_of_a_part_outdates_the_adapters_of_the_whole(llama, llama_reference, tmp_path):
    model, lora = copy.deepcopy(llama_reference), lora_on(llama_reference, tmp_path / "l", "q_proj")
    shardload.load_model(model, llama, adapters=[lora])
    reload(model.model, llama, prefix="model")
    given = {f"{Q}.weight": stored_in(llama)[f"{Q}.weight"]}
    with pytest.raises(CheckpointError, match="would lose them"):
        reload(model, given, partial=True)
    reload(model, llama, adapters=[lora])
    expected = weights_of(model)
    reload(model, given, partial=True)
    assert_holds(model, expected)
