"""`shardload merge`: its output is read by transformers and torch, and compared with peft's."""

import copy
import dataclasses
import json
import zipfile
from unittest import mock

import loralib
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file

import shardload
from adapter_support import edit_tensors, logits_of, saved, train
from shardload import open_checkpoint
from shardload.loader.tools import merge as files
from shardload.loader.tools.merge_validation import validate
from shardload.loader.tools.writers import write_state_dict
from support import assert_close, cli, randomise, tiny_model


def merge(base, adapter, output, *flags):
    result = cli("merge", base, "--adapter", adapter, "--output", output, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(base, adapter, output, *flags):
    result = cli("merge", base, "--adapter", adapter, "--output", output, *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert not output.exists() and not list(output.parent.glob(".*partial*"))
    return result.stderr


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def lora(llama_reference, tmp_path):
    train(llama_reference, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    return tmp_path / "lora"


def test_shards_keep_their_names_and_dtype_and_every_change_is_reported(llama_reference, tmp_path):
    half = copy.deepcopy(llama_reference).bfloat16()
    base, out = saved(half, tmp_path / "base", max_shard_size="20KB"), tmp_path / "out"
    (base / "tokenizer.json").write_text("{}")
    before = copy.deepcopy(half.state_dict())
    options = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    reference = train(half.float(), tmp_path / "lora", **options).merge_and_unload()
    report = merge(base, tmp_path / "lora", out)

    assert names_in(out) == names_in(base) == report["files"] and len(report["files"]) > 5
    index = "model.safetensors.index.json"
    assert json.loads((out / index).read_text()) == json.loads((base / index).read_text())
    after = type(half).from_pretrained(out).state_dict()
    assert {t.dtype for f in out.glob("*.safetensors") for t in load_file(f).values()} == {
        torch.bfloat16
    }
    changes = {change["name"]: change for change in report["changes"]}
    assert len(changes) == 5 and report["untouched"] == len(before) - 5
    for name, value in reference.state_dict().items():
        assert torch.equal(after[name], value.bfloat16())
        step = after[name].float() - before[name].float()
        assert (name in changes) == step.any()
        if name in changes:
            assert changes[name]["changed"] == step.count_nonzero()
            assert changes[name]["largest"] == step.abs().max()
            relative = step.norm() / before[name].float().norm()
            assert changes[name]["relative"] == pytest.approx(relative.item(), rel=1e-4)


def test_a_grown_vocabulary_brings_its_config_and_tokenizer(llama_reference, llama, tmp_path):
    lora, out = tmp_path / "lora", tmp_path / "out"
    reference = train(llama_reference, lora, modules_to_save=["embed_tokens"], vocabulary=43)
    (llama / "tokenizer.model").write_text("old")
    (llama / "tokenizer_config.json").write_text("old")
    (lora / "tokenizer.json").write_text("new")
    (lora / "tokenizer_config.json").write_text("new")
    merge(llama, lora, out)
    assert {path.name: path.read_text() for path in out.glob("*token*")} == {
        "tokenizer.json": "new",
        "tokenizer_config.json": "new",
    }
    assert (out / "generation_config.json").exists()
    assert_close(logits_of(type(llama_reference).from_pretrained(out)), logits_of(reference))


@pytest.mark.parametrize("vocabulary", [None, 43])
def test_tables_that_were_saved_apart_but_are_equal_stay_tied(vocabulary, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    base, lora, out = saved(model, tmp_path / "base"), tmp_path / "lora", tmp_path / "out"
    train(model, lora, modules_to_save=["embed_tokens", "lm_head"], vocabulary=vocabulary)
    file, head = lora / "adapter_model.safetensors", "base_model.model.lm_head.weight"
    table = load_file(file)["base_model.model.model.embed_tokens.weight"].clone()
    edit_tensors(file, lambda tensors: tensors.update({head: table}))
    assert not merge(base, lora, out)["notes"]
    merged = type(model).from_pretrained(out)
    assert merged.config.tie_word_embeddings and torch.equal(merged.lm_head.weight, table)


def test_torch_shards_stay_torch_shards(llama_reference, llama, lora, tmp_path):
    merge(llama, lora, tmp_path / "expected")
    state = load_file(llama / "model.safetensors")
    owners = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for legacy, file in enumerate(set(owners.values())):
        shard = {name: state[name].clone() for name in state if owners[name] == file}
        torch.save(shard, llama / file, _use_new_zipfile_serialization=not legacy)
    index = {"metadata": {}, "weight_map": owners}
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (llama / "model.safetensors").unlink()
    merge(llama, lora, tmp_path / "out")
    assert names_in(tmp_path / "out") == names_in(llama)
    ours, expected = (
        type(llama_reference).from_pretrained(tmp_path / name) for name in ("out", "expected")
    )
    assert torch.equal(logits_of(ours), logits_of(expected))


def test_an_untrained_adapter_gives_a_warning(llama, lora, tmp_path):
    edit_tensors(lora / "adapter_model.safetensors", lambda t: {k: v * 0 for k, v in t.items()})
    result = cli("merge", llama, "--adapter", lora, "--output", tmp_path / "out")
    assert result.returncode == 0 and "no value changed" in result.stderr
    assert "model.layers.#.mlp.down_proj.weight" in result.stdout
    assert "0 of 4 targeted tensors changed" in result.stdout


def test_a_diverged_adapter_leaves_no_output(llama, lora, tmp_path):
    edit_tensors(lora / "adapter_model.safetensors", lambda t: {k: v / 0 for k, v in t.items()})
    assert "NaN or infinity into 'model.layers" in refusal(llama, lora, tmp_path / "out")


@pytest.mark.parametrize("fault", ["is missing", "differs from the base"])
def test_validation_catches_a_faulty_writer(fault, llama, lora, tmp_path):
    write = files.write_file

    def faulty(path, tensors, **options):
        tensors = dict(tensors)
        del tensors["model.norm.weight"]
        if fault != "is missing":
            tensors["model.norm.weight"] = tensors["model.layers.0.input_layernorm.weight"]
        write(path, tensors, **options)

    with mock.patch.object(files, "write_file", faulty):
        assert f"'model.norm.weight' {fault}" in refusal(llama, lora, tmp_path / "out")


def test_inputs_and_earlier_outputs_are_safe(llama, lora, tmp_path):
    merge(llama, lora, tmp_path / "out")
    for output, flags in (tmp_path / "out", []), (llama, ["--overwrite"]), (lora, ["--overwrite"]):
        before = {path: path.read_bytes() for path in output.iterdir()}
        assert cli("merge", llama, "--adapter", lora, "--output", output, *flags).returncode == 1
        assert {path: path.read_bytes() for path in output.iterdir()} == before
    merge(llama, lora, tmp_path / "out", "--overwrite")
    assert "nothing to merge" in cli("merge", llama, "--output", tmp_path / "none").stderr


def fish_speech(**lora):
    """The layers of its dual transformer. In the real one, too, the fast tables are square."""

    def block():
        attention = {"wqkv": loralib.Linear(8, 16, bias=False, **lora)}
        attention["wo"] = loralib.Linear(8, 8, bias=False, **lora)
        sizes = {"w1": (8, 12), "w3": (8, 12), "w2": (12, 8)}
        feed = {name: loralib.Linear(*size, bias=False, **lora) for name, size in sizes.items()}
        parts = {"attention": attention, "feed_forward": feed}
        parts = {name: torch.nn.ModuleDict(layers) for name, layers in parts.items()}
        return torch.nn.ModuleDict({**parts, "ffn_norm": torch.nn.RMSNorm(8)})

    layers = {
        "embeddings": loralib.Embedding(21, 8, **lora),
        "codebook_embeddings": loralib.Embedding(16, 8, **lora),
        "fast_embeddings": loralib.Embedding(8, 8, **lora),
        "layers": torch.nn.ModuleList([block(), block()]),
        "fast_layers": torch.nn.ModuleList([block()]),
        "norm": torch.nn.RMSNorm(8),
        "output": loralib.Linear(8, 21, bias=False, **lora),
        "fast_output": loralib.Linear(8, 8, bias=False, **lora),
    }
    return torch.nn.ModuleDict(layers)


@pytest.fixture
def fish(tmp_path):
    """The base's folder, the Lightning file, and the weights that loralib's own merge gives."""
    model = fish_speech(r=2, lora_alpha=6)
    randomise(torch.nn.ParameterList(model.parameters()))  # On the model, its eval() would merge.

    def weights():
        return {n: v.clone() for n, v in model.state_dict().items() if "lora_" not in n}

    base = tmp_path / "fish"
    base.mkdir()
    torch.save(weights(), base / "model.pth")
    torch.save({"conv": torch.ones(2)}, base / "firefly-gan-vq-fsq-8x1024-21hz-generator.pth")
    for name in ("config.json", "special_tokens.json", "tokenizer.tiktoken"):
        (base / name).write_text('{"model_type": "dual_ar", "tie_word_embeddings": false}')
    state = {f"model.{name}": value for name, value in loralib.lora_state_dict(model).items()}
    optimizer = {
        "state": {0: {"exp_avg": torch.ones(2, 8)}},
        "betas": OmegaConf.create([0.9, 0.95]),
    }
    saved = {"epoch": 0, "global_step": 100, "state_dict": state, "optimizer_states": [optimizer]}
    torch.save(saved, tmp_path / "step_000000100.ckpt")
    model.eval()
    return base, tmp_path / "step_000000100.ckpt", weights()


YAML = "_target_: fish_speech.models.text2semantic.lora.LoraConfig\nr: 2\nlora_alpha: 6\n"


def test_fish_speech_equals_loralibs_merge(fish, tmp_path):
    base, lora, expected = fish
    (tmp_path / "lora.yaml").write_text(YAML + "lora_dropout: 0.01\n")
    (tmp_path / "windows.yml").write_text(YAML, encoding="utf-16", newline="\r\n")
    for flags in (
        ["--lora-alpha", 6],
        ["--lora-config", "r_2_alpha_6"],
        ["--lora-config", tmp_path / "lora.yaml"],
        ["--lora-config", tmp_path / "windows.yml"],
    ):
        report = merge(base, lora, tmp_path / "out", "--overwrite", *flags)
        merged = torch.load(tmp_path / "out/model.pth", weights_only=True, mmap=True)
        assert list(merged) == list(expected)
        assert_close(merged, expected)
    assert report["untouched"] == 4 and all(change["changed"] for change in report["changes"])
    assert report["files"] == [name for name in names_in(base) if "firefly" not in name]


def test_fish_qwen3_omni_whose_lora_has_the_names_in_memory(fish, tmp_path):
    base, lora, expected = fish

    def stored(weights):
        audio = ("fast_", "codebook_embeddings.")
        return {
            f"audio_decoder.{name.removeprefix('fast_')}"
            if name.startswith(audio)
            else f"text_model.model.{name}": value
            for name, value in weights.items()
        }

    save_file(stored(torch.load(base / "model.pth")), base / "model.safetensors")
    (base / "model.pth").unlink()
    (base / "config.json").write_text('{"model_type": "fish_qwen3_omni"}')
    (tmp_path / "lora.yaml").write_text(YAML + "target_modules: [attention, fast_mlp]\n")
    merge(base, lora, tmp_path / "out", "--lora-config", tmp_path / "lora.yaml")
    assert_close(load_file(tmp_path / "out/model.safetensors"), stored(expected))


def test_fish_speech_whose_base_is_a_lightning_file(fish, tmp_path):
    base, lora, expected = fish
    state = {f"model.{name}": value for name, value in torch.load(base / "model.pth").items()}
    torch.save({"state_dict": state, "epoch": 3}, base / "model.pth")
    merge(base, lora, tmp_path / "out", "--lora-alpha", 6)
    merged = torch.load(tmp_path / "out/model.pth", weights_only=True)
    assert_close(merged, {f"model.{name}": value for name, value in expected.items()})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "give --lora-alpha or --lora-config"),
        ("r_8_alpha_16", "rank 2, but 'r_8_alpha_16' says 8"),
        ("r8_alpha16", "neither a file nor a name"),
        ("r: 2\n", "'lora_alpha' is missing"),
        ("r: [2\n", "not valid YAML"),
        ("r: &a 2\nlora_alpha: *a\n", "aliases"),
        ("r: !!python/name:os.getcwd\n", "not valid YAML"),
        ("#\n" * 40_000, "the limit is 64,000"),
    ],
    ids=range(8),
)
def test_fish_speech_needs_the_right_alpha(config, message, fish, tmp_path):
    base, lora, _ = fish
    if config and "\n" in config:
        (tmp_path / "lora.yaml").write_text(config)
        config = tmp_path / "lora.yaml"
    flags = ["--lora-config", config] if config else []
    assert message in refusal(base, lora, tmp_path / "out", *flags)


def test_an_int8_fish_speech_is_refused(fish, tmp_path):
    base, lora, _ = fish
    state = torch.load(base / "model.pth")
    state |= {"output.weight": state["output.weight"].char(), "output.scales": torch.ones(21)}
    torch.save(state, base / "model.pth")
    message = refusal(base, lora, tmp_path / "out", "--lora-alpha", 6)
    assert "'output.weight', which is quantized" in message


@pytest.mark.parametrize("zip64_from", [0, 1 << 30])
def test_torch_reads_our_zip_with_its_ties_and_dtypes(zip64_from, tmp_path):
    table = torch.randn(5, 3)
    state = {"a": table, "tied": table, "turned": table.T, "rows": table[1:3]}
    state |= {"count": torch.tensor(7), "none": torch.ones(0, 2), "mask": table > 0}
    state |= {"fp8": table.to(torch.float8_e4m3fn), "half": table.bfloat16()}
    torch.save(state, tmp_path / "in.pt")
    with mock.patch("shardload.loader.tools.writers._ZIP64_FROM_BYTES", zip64_from):
        write_state_dict(tmp_path / "out.pt", shardload.open_checkpoint(tmp_path / "in.pt"))
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        found = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
        torch.testing.assert_close(found, state, rtol=0, atol=0)
        assert found["a"].data_ptr() == found["tied"].data_ptr()
        assert all(tensor.data_ptr() % 64 == 0 for tensor in found.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int64])
def test_changes_are_measured_across_buffers(dtype, tmp_path):
    """Tensors of odd lengths end within a buffer. What was not finite before does not count."""
    generator = torch.Generator().manual_seed(0)
    old = {str(n): (100 * torch.randn(n, generator=generator)).to(dtype) for n in (3, 1501, 70)}
    new = {name: tensor.clone() for name, tensor in old.items()}
    for tensor in new.values():
        tensor[::2] += 4
    steps = {name: new[name].double() - old[name].double() for name in old}
    norms = {name: tensor[1:].double().norm() for name, tensor in old.items()}
    for name in old:
        old[name][0] = new[name][0] = torch.inf if dtype.is_floating_point else 0
    save_file(old, tmp_path / "old.safetensors")
    save_file(new, tmp_path / "new.safetensors")
    base, merged = (open_checkpoint(tmp_path / f"{side}.safetensors") for side in ("old", "new"))
    with mock.patch("shardload.loader.tools.writers.BUFFER_BYTES", 2400):
        changes = validate(base, merged, merged)
    assert len(changes) == 3
    for name, _, changed, largest, relative in map(dataclasses.astuple, changes):
        step = steps[name][1:]
        assert (changed, largest) == (step.count_nonzero(), step.abs().max())
        assert relative == pytest.approx(float(step.norm() / norms[name]), rel=1e-6)
