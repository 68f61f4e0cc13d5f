"""LoRAs where trainers leave them: made for a part of the model, or still inside its state."""

import json
import warnings

import pytest
import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardload
from adapter_support import edit_tensors, logits_of, saved, train
from shardload import Adapter, CheckpointError
from shrunk_models import shrunk_model
from support import assert_close, cli, our_logits, randomise, tiny_model


def loaded_logits(group, folder, adapters):
    model = shardload.from_pretrained(folder, group=group, device="cpu", adapters=adapters)
    assert not model.load_report.warnings
    return logits_of(model)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5", {"target_modules": ["q_proj", "v_proj"]}),
        ("gemma3", {"exclude_modules": ["model.layers.0.self_attn.q_proj"]}),
    ],
)
def test_a_lora_for_the_text_model_goes_into_the_whole(ranks, tmp_path, kind, settings):
    whole = shrunk_model(kind, "image-text")
    base, lora = saved(whole, tmp_path / "base"), tmp_path / "lora"
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    expected = logits_of(train(text, lora, **settings))
    assert not torch.allclose(expected, logits_of(whole), atol=1e-3)
    for ours in ranks.run(2, loaded_logits, base, [lora]):
        assert_close(ours, expected)
    assert cli("merge", base, "--adapter", lora, "--output", tmp_path / "merged").returncode == 0
    assert_close(logits_of(type(whole).from_pretrained(tmp_path / "merged")), expected)

    file = lora / "adapter_model.safetensors"
    edit_tensors(file, lambda tensors: {n: t for n, t in tensors.items() if "v_proj" not in n})
    with pytest.raises(CheckpointError, match=r"promises a LoRA for '\S*language_model"):
        shardload.from_pretrained(base, adapters=[lora])


def save_pieces(group, actor, state):
    mesh = DeviceMesh.from_group(group.process_group, "cpu")
    pieces = {
        n: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for n, t in state.items()
    }
    torch.save(pieces, actor / f"model_world_size_{group.size}_rank_{group.rank}.pt")


def verl_run(root, tied=False, **settings):
    """The base's folder, the actor's without its weights, and the trained model."""
    model = tiny_model(tie_word_embeddings=tied)
    actor = root / "run" / "global_step_1" / "actor"
    trained = train(model, root / "lora", r=4, lora_alpha=8, **settings)
    model.config.save_pretrained(actor / "huggingface")
    (root / "run" / "latest_checkpointed_iteration.txt").write_text("1")
    meta = {"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"}
    (actor / "lora_train_meta.json").write_text(json.dumps(meta))
    return saved(model, root / "base"), actor, trained


@pytest.mark.parametrize(("savers", "tied"), [(0, False), (1, False), (3, True)])
def test_a_state_with_its_lora_gives_pefts_logits_in_every_role(ranks, tmp_path, savers, tied):
    base, actor, trained = verl_run(tmp_path, tied, target_modules=["q_proj", "v_proj"])
    if savers:
        ranks.run(savers, save_pieces, actor, trained.state_dict())
    else:
        torch.save(trained.state_dict(), actor / "model_world_size_1_rank_0.pt")
    expected = logits_of(trained)
    for ours in ranks.run(2, our_logits, tmp_path / "run"):
        assert_close(ours, expected)
    for source, adapter in (base, actor), (actor, Adapter(actor, alpha=8)):
        assert_close(our_logits(None, source, adapters=[adapter]), expected)
    with pytest.raises(CheckpointError, match="may be the same one"):
        our_logits(None, actor, adapters=[tmp_path / "lora"])

    (actor / "lora_train_meta.json").unlink()
    with pytest.raises(CheckpointError, match="--lora-alpha"):
        our_logits(None, actor)
    assert_close(our_logits(None, base, adapters=[Adapter(actor, alpha=8)]), expected)


def test_pefts_config_describes_a_state_better_than_verls(ranks, tmp_path):
    settings = {"use_rslora": True, "use_dora": True, "modules_to_save": ["lm_head"]}
    _, actor, trained = verl_run(tmp_path, **settings)
    ranks.run(2, save_pieces, actor, trained.state_dict())
    with pytest.raises(CheckpointError, match="DoRA"):
        our_logits(None, actor)
    (tmp_path / "lora").rename(actor / "lora_adapter")
    expected = logits_of(trained)
    assert cli("convert", actor, "--output", tmp_path / "merged").returncode == 0
    assert_close(our_logits(None, tmp_path / "merged"), expected)
    assert not (tmp_path / "merged" / "adapter_config.json").exists()

    with warnings.catch_warnings(action="error"):
        shardload.load_model(randomise(trained, seed=2), actor)
    assert_close(logits_of(trained), expected)


def test_a_state_in_memory_is_told_a_cure_that_needs_no_files(tmp_path):
    base, _, trained = verl_run(tmp_path, target_modules=["q_proj"])
    model = shardload.from_pretrained(base, device="cpu")
    with pytest.raises(CheckpointError, match="merge_and_unload"):
        shardload.reload(model, trained.state_dict())
