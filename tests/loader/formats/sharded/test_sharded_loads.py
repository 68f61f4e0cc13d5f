"""What real FSDP2 and DCP wrote loads on any number of ranks, with every verb."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import shardload
from support import TOKENS, assert_close, cli, our_logits, reference_logits, tiny_model
from trainer_saves import EVEN, assert_same_tensors, save_state
from zero_saves import save_zero

K, EMBED = "model.layers.0.self_attn.k_proj.weight", "model.embed_tokens.weight"
FORMATS = ["dcp", "safetensors", "verl"]
LAYOUTS = ["fsdp", "hsdp", "fsdp+tp"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_number_of_ranks_gets_the_trainers_logits(trained, ranks, layout, name):
    run = trained(layout)
    expected = dict(run.weights)
    if (layout, name) == ("fsdp", "safetensors"):
        del expected["lm_head.weight"]
    assert_same_tensors(shardload.open_checkpoint(run.root / name), expected)
    for size in (1, 2, 4):
        for logits in ranks.run(size, our_logits, run.root / name):
            assert_close(logits, run.logits)


def test_the_saves_have_uneven_and_empty_shards(trained):
    metadata = dcp.FileSystemReader(trained().root / "dcp").read_metadata().state_dict_metadata
    rows = {
        name: sorted(c.sizes[0] for c in metadata[f"app.model.{name}"].chunks)
        for name in (K, EMBED)
    }
    assert rows == {K: [0, 2, 2], EMBED: [11, 13, 13]}


@pytest.mark.parametrize("name", FORMATS)
def test_the_verbs(trained, name, tmp_path):
    run, source = trained("hsdp"), trained("hsdp").root / name
    summary = json.loads(cli("inspect", source, "--json").stdout)
    assert summary["parameters"] == sum(value.numel() for value in run.weights.values())
    for verb in (["verify"], ["plan", "--tp", 2], ["convert", "--output", tmp_path / "merged"]):
        done = cli(verb[0], source, *verb[1:])
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(dict(merged.state_dict()), run.weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_merging_an_adapter_writes_an_ordinary_folder(trained, name, tmp_path):
    source = trained("hsdp").root / name
    model = tiny_model(**EVEN)
    model.load_state_dict(trained("hsdp").weights)
    tuned = get_peft_model(model, LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    done = cli("merge", source, "--adapter", tmp_path / "lora", "--output", tmp_path / "merged")
    assert done.returncode == 0, done.stderr
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(reference_logits(merged), reference_logits(tuned))


def reloaded_logits(group, first, second):
    model = shardload.from_pretrained(first, group=group, device="cpu")
    shardload.reload(model, second)
    return model(torch.tensor(TOKENS))


def test_a_reload_needs_no_config(trained, ranks, tmp_path):
    run = trained("fsdp+tp")
    tiny_model(seed=5, **EVEN).save_pretrained(tmp_path / "start")
    bare = shutil.copytree(run.root / "dcp", tmp_path / "dcp")
    (bare / "config.json").unlink()
    for logits in ranks.run(2, reloaded_logits, tmp_path / "start", bare):
        assert_close(logits, run.logits)


def test_a_reload_follows_the_file_that_names_the_newest_step(trained, tmp_path):
    root = shutil.copytree(trained("hsdp").root / "verl", tmp_path / "verl")
    model = shardload.from_pretrained(root, device="cpu")
    shutil.copytree(root / "global_step_1", root / "global_step_2")
    for path in (root / "global_step_2/actor").glob("model_*.pt"):
        path.write_bytes(b"")
    (root / "latest_checkpointed_iteration.txt").write_text("2\n")
    with pytest.raises(shardload.CheckpointError, match=r"global_step_2.*is empty"):
        shardload.reload(model, root)


@pytest.mark.parametrize(
    "file",
    [
        *("dcp/.metadata", "dcp/__1_0.distcp", "verl/global_step_1"),
        "safetensors/shard-00001-model-00001-of-00001.safetensors",
        "verl/global_step_1/actor/model_world_size_4_rank_2.pt",
    ],
)
def test_one_file_stands_for_all(trained, file):
    run = trained("fsdp+tp")
    assert_same_tensors(shardload.open_checkpoint(run.root / file), run.weights)


def test_a_whole_model_beside_the_pieces_comes_first(saved, llama_reference):
    folder = saved("dcp")
    llama_reference.save_pretrained(folder)
    assert_same_tensors(shardload.open_checkpoint(folder), llama_reference.state_dict())


def test_the_folder_of_transformers_trainer(saved, trained, tmp_path):
    step = tmp_path / "checkpoint-1"
    step.mkdir()
    pieces = saved("dcp").rename(step / "pytorch_model_fsdp_0")
    (pieces / "config.json").rename(step / "config.json")
    for name in ("training_args.bin", "scheduler.pt", "rng_state_0.pth"):
        torch.save({}, step / name)
    for source in (step, pieces):
        assert_close(our_logits(None, source), trained().logits)


def test_opening_imports_no_torch(trained, llama_reference, tmp_path):
    save_zero(llama_reference, tmp_path, 3, 2)
    code = (
        "import sys, shardload; [shardload.open_checkpoint(path) for path in sys.argv[1:]]; "
        "assert 'torch' not in sys.modules"
    )
    sources = [tmp_path, *(trained().root / name for name in FORMATS)]
    subprocess.run([sys.executable, "-c", code, *sources], check=True)


def test_several_models_are_listed_for_the_key(tmp_path):
    own, average = {"a.weight": torch.ones(2)}, {"a.weight": torch.zeros(2)}
    save_state(tmp_path, {"app": {"model": own, "ema": average}, "epoch": 3})
    with pytest.raises(shardload.CheckpointError, match=r"'app.model', 'app.ema'.*--key"):
        shardload.open_checkpoint(tmp_path)
    assert_same_tensors(shardload.open_checkpoint(tmp_path, key="app.ema"), average)


def test_chunks_of_one_shape_keep_their_own_strides_and_dtypes(tmp_path):
    square = torch.arange(16.0).view(4, 4)
    state = {"plain": square, "turned": square.clone().T, "again": square + 1}
    state |= {"ints": square.int(), "scalar": torch.tensor(2.0), "none": torch.ones(0, 3)}
    assert_same_tensors(shardload.open_checkpoint(save_state(tmp_path, state)), state)


def test_files_with_only_optimizer_state_may_be_missing(tmp_path):
    model = {"w": torch.ones(3)}
    state = {"model": model, "optimizer": {"state": {"w": {"exp_avg": torch.zeros(3)}}}}
    save_state(tmp_path, state, single_file_per_rank=False)
    (tmp_path / "__0_1.distcp").unlink()
    assert_same_tensors(shardload.open_checkpoint(tmp_path), model)


@pytest.mark.parametrize("name", FORMATS)
def test_from_a_bucket(trained, store, name):
    run = trained()
    assert_close(our_logits(None, store.push("run", run.root / name)), run.logits)
    assert cli("verify", store.push("run", run.root / name)).returncode == 0
    assert not any("optim_world" in request.key for request in store.requests)


def test_from_the_hub(trained, hub):
    hub.push("some/run", trained().root / "dcp")
    assert_close(our_logits(None, "some/run"), trained().logits)


@pytest.mark.parametrize("name", FORMATS)
def test_a_rank_reads_no_more_than_from_a_merged_file(trained, name, tmp_path):
    run = trained("fsdp+tp")
    shardload.open_checkpoint(run.root / name).save(tmp_path / "merged")
    group = shardload.ParallelGroup(1, 2)
    models = [
        shardload.from_pretrained(source, group=group, device="cpu")
        for source in (run.root / name, tmp_path / "merged")
    ]
    ours, merged = (model.load_report.bytes_read for model in models)
    assert ours == merged < 0.6 * sum(value.nbytes for value in run.weights.values())


def test_a_slice_in_a_bucket_costs_its_own_chunk_and_the_heads_of_the_model(store, tmp_path):
    model = {f"w{n}": torch.randn(300, 100) for n in range(20)}
    moments = {f"m{n}": torch.randn(300, 100) for n in range(20)}
    address = store.push("run", save_state(tmp_path / "dcp", {"model": model, "optim": moments}))
    checkpoint = shardload.open_checkpoint(address)
    assert len(store.requests) < len(model) + 10
    assert torch.equal(checkpoint["w7"].narrow(0, 100, 50).read(), model["w7"][100:150])
    assert store.bytes_sent(".distcp") < 3 * model["w7"].nbytes


def test_a_merge_drops_the_names_of_torch_s_wrappers(tmp_path):
    weight = torch.randn(2, 3)
    save_state(tmp_path / "dcp", {"model": {"_orig_mod.a._checkpoint_wrapped_module.w": weight}})
    assert cli("convert", tmp_path / "dcp", "--output", tmp_path / "merged").returncode == 0
    assert_same_tensors(shardload.open_checkpoint(tmp_path / "merged"), {"a.w": weight})
