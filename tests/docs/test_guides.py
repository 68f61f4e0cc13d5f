"""The guides to layers, reloading and trainers, run as they are printed."""

import pytest
import torch

import shardload
from doc_blocks import run_doc
from support import TOKENS, assert_close, reference_logits, tiny_model


def run_sharded(group, folder):
    """`run.py`. It finds its own group: all ranks of the pool, or one rank outside it."""
    names = {}
    for heading in ("A custom layer", "The sharded model", "Load and run"):
        names = run_doc("guides/layers.md", heading, folder, **names)
    return names["logits"], names["model"].conv.weight.data, names["report"].unplanned


@pytest.mark.parametrize("size", [1, 4])
def test_the_sharded_model_equals_plain_torch(size, ranks, tmp_path):
    torch.manual_seed(0)
    plain = run_doc("guides/layers.md", "The model in plain torch", tmp_path)["plain"]
    results = ranks.run(size, run_sharded, tmp_path) if size > 1 else [run_sharded(None, tmp_path)]
    shards = plain.conv.weight.tensor_split(size)
    for (logits, filters, unplanned), shard in zip(results, shards, strict=True):
        assert_close(logits, plain(torch.tensor([1, 5, 100, 42])))
        assert torch.equal(filters, shard)
        assert unplanned == {}


def test_reloading_a_llama(tmp_path):
    from peft import LoraConfig, get_peft_model

    base, trained = tiny_model("llama"), tiny_model("llama", seed=1)
    base.save_pretrained(tmp_path / "base")
    trained.save_pretrained(tmp_path / "run-7/step-4000")
    tuned = get_peft_model(base, LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "math-lora")

    model = run_doc("guides/reload.md", "Reloading a live model", tmp_path)["model"].cpu()
    assert_close(model(torch.tensor(TOKENS)), reference_logits(trained))
    run_doc("guides/reload.md", "Reloading while you serve", tmp_path, model=model)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(tuned))

    shardload.reload(model, tmp_path / "base")
    names = {"model": model, "shardload": shardload}
    changed = run_doc("guides/reload.md", "Changing some tensors", tmp_path, **names)["name"]
    expected = tiny_model("llama")
    expected.get_parameter(changed).data = trained.get_parameter(changed).data
    assert_close(model(torch.tensor(TOKENS)), reference_logits(expected))


def run_trainer(group, folder):
    names = {"torch": torch, "shardload": shardload}
    names = run_doc("guides/trainers.md", "Into a sharded trainer", folder, **names)
    model = shardload.from_pretrained(folder / "other", device="cpu")
    run_doc("guides/trainers.md", "From memory", folder, model=model, **names)
    return model(torch.tensor(TOKENS))


def test_into_a_trainer_and_out_of_it(tmp_path, ranks):
    (base := tiny_model()).save_pretrained(tmp_path / "base")
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    assert_close(ranks.run(4, run_trainer, tmp_path), [reference_logits(base)] * 4)
