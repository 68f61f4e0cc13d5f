import copy
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardload
from quantized_models import ASYMMETRIC, CHANNEL, FP8, INT4, groups_of, save_quantized, scheme
from shardload import CheckpointError, ParallelGroup
from shardload.loader.core import host
from shardload.loader.reload import stage_reload
from support import (
    TOKENS,
    assert_close,
    edit_json,
    free_memory,
    randomise,
    reference_logits,
    tiny_model,
)

NORM = "model.norm.weight"


def load(source, **options):
    return shardload.from_pretrained(source, device="cpu", **options)


def snapshot(model):
    return {name: (t.data_ptr(), t.clone()) for name, t in model.state_dict().items()}


def assert_holds(model, addresses, values=None):
    """The addresses of one snapshot, and the bits of the same or another."""
    for name, (address, tensor) in snapshot(model).items():
        assert address == addresses[name][0], name
        assert torch.equal(tensor, (values or addresses)[name][1]), name


def edit_weights(folder, **changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({k: v for k, v in (tensors | changes).items() if v is not None}, path)


def save_lora(reference, folder, targets, seed):
    import peft

    config = peft.LoraConfig(r=2, target_modules=targets)
    tuned = peft.get_peft_model(copy.deepcopy(reference), config)
    for name, module in tuned.named_modules():
        if name.endswith("lora_B"):
            randomise(module, seed)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.fixture(scope="module")
def retrained():
    return tiny_model("llama", seed=1)


@pytest.fixture
def other(retrained, tmp_path):
    retrained.save_pretrained(tmp_path / "other")
    return tmp_path / "other"


def reloaded_logits(group, source, other):
    model = load(source, group=group)
    before = snapshot(model)
    shardload.reload(model, other)
    assert_holds(model, before, snapshot(load(other, group=group)))
    return model(torch.tensor(TOKENS))


@pytest.mark.parametrize("size", [1, 3])
def test_other_weights_arrive_at_the_same_addresses(ranks, llama, other, retrained, size):
    for logits in ranks.run(size, reloaded_logits, llama, other):
        assert_close(logits, reference_logits(retrained))


def test_a_swap_reads_only_the_adapters_tensors_under_any_path(llama, llama_reference, tmp_path):
    model, lora = load(llama), save_lora(llama_reference, tmp_path / "lora", ["down_proj"], 1)
    downs = sum(t.nbytes for name, t in model.state_dict().items() if "down_proj" in name)
    assert shardload.reload(model, llama, adapters=[lora]).bytes_held == downs
    moved = llama.rename(llama.with_name("moved"))
    assert shardload.reload(model, moved).bytes_held == downs
    report = shardload.reload(model, moved, adapters=[lora], force=True)
    assert report.bytes_held == sum(t.nbytes for t in model.state_dict().values())


def test_retraining_in_place_is_noticed(llama, other, retrained):
    model, path = load(llama), llama / "model.safetensors"
    status = path.stat()
    path.write_bytes((other / path.name).read_bytes())
    assert (path.stat().st_ino, path.stat().st_size) == (status.st_ino, status.st_size)
    shardload.reload(model, llama)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(retrained))


def test_a_relative_path_follows_the_working_directory(llama, other, retrained, monkeypatch):
    monkeypatch.chdir(llama)
    model = load(".")
    monkeypatch.chdir(other)
    shardload.reload(model, ".")
    assert_close(model(torch.tensor(TOKENS)), reference_logits(retrained))


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_that_torch_does_not_count_is_undone(llama, inference):
    with torch.inference_mode(inference):
        model = load(llama)
        before = snapshot(model)
        model.model.layers[0].mlp.down_proj.weight.data.add_(0.5)
    shardload.reload(model, llama)
    assert_holds(model, before)


def test_a_swap_of_adapters_undoes_the_writes_that_torch_counts(llama, llama_reference, tmp_path):
    model = load(llama, adapters=[save_lora(llama_reference, tmp_path / "lora", ["q_proj"], 1)])
    before = snapshot(model)
    model.model.norm.weight.zero_()
    assert shardload.reload(model, llama).bytes_held < model.lm_head.weight.nbytes * 8
    assert_holds(model, before, snapshot(load(llama)))


def test_any_module_can_be_reloaded_and_autograd_notices(tmp_path):
    model, wanted = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    save_file(wanted.state_dict(), tmp_path / "model.safetensors")
    before, loss = snapshot(model), model[0].weight.square().sum()
    shardload.reload(model, tmp_path)
    assert_holds(model, before, snapshot(wanted))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_loaded_in_inference_mode_can_be_reloaded(llama, other, retrained):
    with torch.inference_mode():
        model = load(llama)
    shardload.reload(model, other)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(retrained))


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 5000)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_weights(folder, **{NORM: torch.ones(5)}), "has the shape"),
        (lambda folder: edit_weights(folder, **{NORM: None}), "is missing"),
        (lambda folder: edit_weights(folder, **{NORM: torch.full((27,), 1e5)}), "too large"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), "norm_eps"),
        (lambda folder: edit_json(folder / "config.json", vocab_size=40), "resize"),
        (lambda f: edit_json(f / "config.json", rope_parameters={"rope_theta": 5}), "rope"),
        (cut_short, "model.safetensors"),
    ],
)
def test_a_refusal_keeps_the_old_weights_without_their_files(llama, other, damage, message):
    model = load(llama, dtype="float16")
    before = snapshot(model)
    shutil.rmtree(llama)
    damage(other)
    with pytest.raises(CheckpointError, match=message):
        shardload.reload(model, other)
    assert_holds(model, before)


def failed_reload(group, source, sources, lose_file=False):
    model = load(source, group=group)
    before, mine = snapshot(model), sources[group.rank]

    def progress(done, total):
        if lose_file and group.rank == 1:
            cut_short(mine)

    with pytest.raises(CheckpointError) as refusal:
        shardload.reload(model, mine, progress=progress)
    assert_holds(model, before)
    shardload.reload(model, source)
    assert_holds(model, before)
    return str(refusal.value)


def test_a_read_error_on_one_rank_keeps_the_old_weights_on_all(ranks, llama, other, tmp_path):
    sources = [other, shutil.copytree(other, tmp_path / "copy"), other]
    for message in ranks.run(3, failed_reload, llama, sources, lose_file=True):
        assert message.startswith(f"rank 1: {sources[1]}")


def test_ranks_that_see_different_weights_are_refused(ranks, llama, other):
    for message in ranks.run(2, failed_reload, llama, [llama, other]):
        assert "a different checkpoint" in message


def bytes_reloaded(group, sources, lora):
    model = load(sources[group.rank], group=group, adapters=[lora])
    if group.rank == 1:
        os.utime(sources[1] / "model.safetensors", (1, 1))
    return shardload.reload(model, sources[group.rank]).bytes_read


def test_only_the_rank_whose_copy_was_touched_reads_all(ranks, llama, llama_reference, tmp_path):
    lora = save_lora(llama_reference, tmp_path / "lora", ["k_proj"], 1)
    read = ranks.run(2, bytes_reloaded, [llama, shutil.copytree(llama, tmp_path / "copy")], lora)
    assert 0 < read[0] < read[1] / 4


def refusal_with_room(group, source, other, room):
    model = load(source, group=group)
    before = snapshot(model)
    with free_memory(room), pytest.raises(CheckpointError) as refusal:
        shardload.reload(model, other)
    assert_holds(model, before)
    return str(refusal.value)


def test_ranks_that_each_have_room_but_not_together_are_refused(ranks, llama, other):
    one_rank = load(llama, group=ParallelGroup(0, 2)).load_report.bytes_held
    for message in ranks.run(2, refusal_with_room, llama, other, one_rank * 9 // 8):
        assert "host memory on the machine of rank 0" in message


@pytest.mark.parametrize(
    ("limit", "usage", "unlimited"),
    [
        ("memory.max", "memory.current", "max"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", str(2**63 - 4096)),
    ],
)
def test_a_container_has_its_own_room(llama, other, tmp_path, monkeypatch, limit, usage, unlimited):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    model, stat = load(llama), (tmp_path / limit).with_name("memory.stat")
    stat.parent.mkdir(exist_ok=True)
    for name in (limit, usage):
        (tmp_path / name).write_text("9000000\n")
    stat.write_text("active_file 10\ninactive_file 10\n")
    with pytest.raises(CheckpointError, match="host memory"):
        shardload.reload(model, other)
    stat.write_text("active_file 10\ninactive_file 8000000\n")
    assert shardload.reload(model, other).bytes_held > 0
    stat.write_text("active_file 0\ninactive_file 0\n")
    (tmp_path / limit).write_text(unlimited)
    assert shardload.reload(model, llama).bytes_held > 0


def test_quantized_bases_reload_as_they_load(tmp_path):
    models = [tiny_model("qwen2", seed, hidden_size=36, intermediate_size=60) for seed in (0, 1)]
    int4, fp8, plain = (tmp_path / name for name in ("int4", "fp8", "plain"))
    packed = scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized")
    save_quantized(models[0], int4, packed)
    save_quantized(models[1], fp8, scheme(FP8 | CHANNEL, "float-quantized"))
    models[1].save_pretrained(plain)
    lora, group = save_lora(models[0], tmp_path / "lora", ["k_proj"], 1), ParallelGroup(1, 2)
    model = load(int4, group=group)
    before = snapshot(model)

    def bytes_staged(source, *adapters):
        report = shardload.reload(model, source, adapters=adapters)
        assert_holds(model, before, snapshot(load(source, adapters=adapters, group=group)))
        return report.bytes_held

    keys = 2 * 8 * 36 * 4  # This rank has one KV head in each of two layers.
    assert [bytes_staged(int4, lora), bytes_staged(int4)] == [keys, keys]
    assert all([bytes_staged(fp8), bytes_staged(plain), bytes_staged(int4, lora)])


def test_ties_are_kept_and_never_broken(tmp_path):
    for seed in (0, 1):
        tiny_model("llama", seed, tie_word_embeddings=True).save_pretrained(tmp_path / str(seed))
    model = load(tmp_path / "0")
    before = snapshot(model)
    shardload.reload(model, tmp_path / "1")
    assert_holds(model, before, after := snapshot(load(tmp_path / "1")))
    edit_weights(tmp_path / "0", **{"lm_head.weight": torch.zeros(37, 27)})
    with pytest.raises(CheckpointError, match="would untie"):
        shardload.reload(model, tmp_path / "0")
    assert_holds(model, before, after)


@pytest.mark.parametrize("ours", [True, False])
def test_configs_are_compared_by_meaning(llama, llama_reference, other, ours):
    model = load(llama) if ours else copy.deepcopy(llama_reference)
    config = json.loads((other / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config |= {"transformers_version": "4.40.0", "use_cache": False, "eos_token_id": 3}
    (other / "config.json").write_text(json.dumps(config))
    assert shardload.reload(model, other).bytes_read > 0
    edit_json(other / "config.json", rope_theta=5.0)
    with pytest.raises(CheckpointError, match="rope"):
        shardload.reload(model, other)


def test_t5_reloads_unless_its_config_computes_something_else(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 20, "num_heads": 3}
    config = T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    for seed in (0, 1):
        randomise(T5ForConditionalGeneration(config), seed).save_pretrained(tmp_path / str(seed))
    group = ParallelGroup(1, 2)
    model = load(tmp_path / "0", group=group)
    before = snapshot(model)
    shardload.reload(model, tmp_path / "1")
    assert_holds(model, before, snapshot(load(tmp_path / "1", group=group)))
    edit_json(tmp_path / "0" / "config.json", scale_decoder_outputs=False)
    with pytest.raises(CheckpointError, match="scale_decoder_outputs"):
        shardload.reload(model, tmp_path / "0")


def test_weights_without_a_config_do_not_lift_the_check(llama_reference, llama, other):
    model = copy.deepcopy(llama_reference)
    shardload.load_model(model, llama)
    (other / "config.json").unlink()
    shardload.reload(model, other)
    edit_json(llama / "config.json", rms_norm_eps=0.1)
    with pytest.raises(CheckpointError, match="rms_norm_eps"):
        shardload.reload(model, llama)


def test_models_that_cannot_be_staged_for_are_refused(llama):
    with pytest.raises(CheckpointError, match="no memory to reload into"):
        shardload.reload(nn.Linear(2, 2, device="meta"), llama)
    model = nn.Linear(2, 2)
    model.weight.weight_loader = lambda param, weight: param.data.copy_(weight)
    with pytest.raises(CheckpointError, match="a weight_loader of its own"):
        shardload.reload(model, llama)


def test_staging_changes_nothing_and_the_commit_needs_no_file(llama, other, retrained):
    model = load(llama)
    before = snapshot(model)
    staged, overtaken, discarded = (stage_reload(model, other) for _ in range(3))
    discarded.discard()
    with pytest.raises(CheckpointError, match="discarded"):
        discarded.commit()
    assert_holds(model, before)
    shutil.rmtree(other)
    staged.commit()
    assert_close(model(torch.tensor(TOKENS)), reference_logits(retrained))
    with pytest.raises(CheckpointError, match="after this reload was staged"):
        overtaken.commit()


def test_a_hundred_adapter_swaps_restore_the_base_bit_for_bit(llama, llama_reference, tmp_path):
    key = save_lora(llama_reference, tmp_path / "key", ["k_proj"], 1)
    down = save_lora(llama_reference, tmp_path / "down", ["down_proj"], 2)
    options = {"group": ParallelGroup(1, 2), "dtype": "bfloat16"}
    choices = [[key], [key, down], [down], [f"{down}:0.5"], []]
    fresh = [snapshot(load(llama, adapters=choice, **options)) for choice in choices]
    model = load(llama, **options)
    before = snapshot(model)
    keys, downs = 2 * 2 * 8 * 27, 2 * model.model.layers[0].mlp.down_proj.weight.nbytes
    for swap in range(100):
        report = shardload.reload(model, llama, adapters=choices[swap % 5])
        assert report.bytes_held == [keys, downs, keys, downs, downs][swap % 5]
        assert_holds(model, before, fresh[swap % 5])
    assert_holds(model, before)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_removing_an_adapter_that_untied_the_head_restores_it(tmp_path):
    base = tmp_path / "base"
    reference = tiny_model("llama", tie_word_embeddings=True)
    reference.save_pretrained(base)
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(copy.deepcopy(reference), config)
    randomise(tuned.base_model.model.lm_head.modules_to_save, 3)
    tuned.save_pretrained(tmp_path / "adapter")
    model = load(base, adapters=[tmp_path / "adapter"])
    before = snapshot(model)
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    shardload.reload(model, base)
    assert_holds(model, before, snapshot(load(base)))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_an_expert_swap_stages_only_those_experts(tmp_path, expert_parallel, stacked):
    base, adapter = tmp_path / "base", tmp_path / "esft"
    settings = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
    tiny_model("qwen3_moe", **settings).save_pretrained(base, save_original_format=not stacked)
    shapes = {"gate": (10, 24), "up": (10, 24), "down": (24, 10)}
    tensors = {
        f"model.layers.1.mlp.experts.{expert}.{part}_proj.weight": torch.randn(shape)
        for expert in (1, 4)
        for part, shape in shapes.items()
    }
    adapter.mkdir()
    save_file(tensors, adapter / "model.safetensors")
    (adapter / "expert_cfg.json").write_text(json.dumps({"experts": {"0": [], "1": [4, 1]}}))
    options = {"group": ParallelGroup(0, 2), "expert_parallel": expert_parallel}
    model = load(base, **options)
    before, share = snapshot(model), sum(tensor.nbytes for tensor in tensors.values()) // 2

    report = shardload.reload(model, base, adapters=[adapter])
    assert (report.bytes_read, report.bytes_held) == (share, share)
    assert_holds(model, before, snapshot(load(base, adapters=[adapter], **options)))
    assert shardload.reload(model, base).bytes_read == share
    assert_holds(model, before)
