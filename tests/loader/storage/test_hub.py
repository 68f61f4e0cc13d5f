"""The Hub as a source, against a mock on loopback."""

import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

import shardload
from shardload import CheckpointError
from shardload.loader.storage.remote_file import BLOCK_BYTES
from support import (
    DEMO_MODEL,
    assert_close,
    cli,
    cli_process,
    our_logits,
    reference_logits,
    tiny_model,
)

NAME = "someone/tiny"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Shards that are several times larger than a block of a range request."""
    folder = tmp_path_factory.mktemp("sharded")
    tiny_model(vocab_size=5000, intermediate_size=2000).save_pretrained(
        folder, max_shard_size="1MB"
    )
    return folder


def one_tensor(folder, value):
    folder.mkdir(exist_ok=True)
    save_file({"w": torch.tensor([value])}, folder / "model.safetensors")
    return folder


def value_of(**options):
    return shardload.open_checkpoint(NAME, **options)["w"].read().item()


def test_only_the_files_needed_are_downloaded_and_only_once(hub, cache, llama, llama_reference):
    needed = {path.name for path in llama.iterdir()}
    (llama / "onnx").mkdir()
    for extra in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx"):
        (llama / extra).write_text(extra)
    commit = hub.push(NAME, llama)
    for _ in range(2):
        assert_close(our_logits(None, NAME), reference_logits(llama_reference))
    assert sorted(download.name for download in hub.downloads) == sorted(needed)
    assert (cache / f"models--someone--tiny/snapshots/{commit}/model.safetensors").is_symlink()


def test_indexed_shards_load_through_the_links_of_the_cache(hub, cache, sharded):
    commit = hub.push(NAME, sharded)
    expected = our_logits(None, sharded)
    assert torch.equal(our_logits(None, NAME), expected)
    assert torch.equal(
        our_logits(None, cache / f"models--someone--tiny/snapshots/{commit}"), expected
    )


def test_revisions_online_and_offline(hub, tmp_path):
    first = hub.push(NAME, one_tensor(tmp_path / "a", 1))
    hub.push(NAME, one_tensor(tmp_path / "b", 2))
    hub.push(NAME, one_tensor(tmp_path / "c", 3), "refs/pr/1")
    for offline in (False, True):
        hub.requests.clear()
        values = [
            value_of(revision=r, local_files_only=offline) for r in (first, None, "refs/pr/1")
        ]
        assert values == [1, 2, 3]
        assert bool(hub.requests) is not offline
    with pytest.raises(CheckpointError, match="has no revision 'nope'"):
        value_of(revision="nope")


def test_the_cache_serves_when_the_hub_does_not(hub, tmp_path, monkeypatch):
    hub.push(NAME, one_tensor(tmp_path / "a", 1))
    with pytest.raises(CheckpointError, match="load it once with a connection"):
        value_of(local_files_only=True)
    assert value_of() == 1
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.requests.clear()
        assert value_of() == 1
        assert not hub.requests
    hub.close()
    assert value_of() == 1
    with pytest.raises(CheckpointError, match="fetching it from the Hub failed"):
        shardload.open_checkpoint("someone/else")


def test_a_look_at_a_newer_commit_leaves_the_cached_one_usable(hub, tmp_path):
    hub.push(NAME, one_tensor(tmp_path / "a", 1))
    assert value_of() == 1
    (tmp_path / "a/config.json").write_text("{}")
    hub.push(NAME, one_tensor(tmp_path / "a", 2))
    assert cli("inspect", NAME).returncode == 0
    assert [value_of(local_files_only=offline) for offline in (True, False, True)] == [1, 2, 2]


def test_a_push_during_the_download_does_not_mix_versions(hub, sharded, llama):
    hub.push(NAME, sharded)
    hub.before_download = lambda name: hub.push(NAME, llama)
    assert torch.equal(our_logits(None, NAME), our_logits(None, sharded))


def test_a_push_during_the_download_leaves_a_whole_copy_for_offline_loads(hub, tmp_path):
    hub.push(NAME, one_tensor(tmp_path / "a", 2))
    hub.before_download = lambda name: hub.push(NAME, one_tensor(tmp_path / "a", 3))
    assert value_of() == 2
    assert value_of(local_files_only=True) == 2 and len(hub.downloads) == 1


def test_cache_dir(hub, cache, tmp_path):
    hub.push(NAME, one_tensor(tmp_path / "a", 1))
    assert value_of(cache_dir=tmp_path / "other") == 1
    assert value_of(cache_dir=str(tmp_path / "other"), local_files_only=True) == 1
    assert not cache.exists()


@pytest.mark.parametrize("headers_only", [True, False])
@pytest.mark.parametrize(("gated", "message"), [(False, "if it is private"), (True, "is gated")])
def test_tokens(hub, tmp_path, monkeypatch, gated, message, headers_only):
    hub.push(NAME, one_tensor(tmp_path / "a", 1))
    hub.repositories[NAME].token, hub.repositories[NAME].gated = "hf_made_up", gated
    with pytest.raises(CheckpointError, match=message):
        shardload.open_checkpoint(NAME, headers_only=headers_only)
    checkpoint = shardload.open_checkpoint(NAME, token="hf_made_up", headers_only=headers_only)
    assert "hf_made_up" not in repr([checkpoint.folder, checkpoint.files])
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert "w" in shardload.open_checkpoint(NAME, cache_dir=tmp_path, headers_only=headers_only)


def test_an_unknown_id_is_one_message(hub):
    result = cli("inspect", "someone/else")
    assert result.returncode == 1
    assert "neither a local path nor a model on the Hub" in result.stderr


def test_ranks_download_once_between_them(hub, sharded):
    commit = hub.push(NAME, sharded)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(shardload.open_checkpoint, [NAME] * 3))
    names = [download.name for download in hub.downloads]
    assert len(names) == len(set(names)) > 3
    asked = Counter(path for path in hub.requests if f"/resolve/{commit}/" in path)
    assert set(asked.values()) == {2}  # One rank's HEAD and GET.


def test_a_cached_model_opens_without_a_word(hub, llama, monkeypatch):
    hub.push(NAME, llama)
    shardload.open_checkpoint(NAME)
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS")
    hub.downloads.clear()
    result = cli_process("verify", NAME)
    assert (result.returncode, result.stderr, hub.downloads) == (0, "", [])


@pytest.mark.parametrize("arguments", [["inspect"], ["plan", "--tp", "2"]])
def test_plan_and_inspect_fetch_headers_only(hub, cache, sharded, arguments):
    hub.push(NAME, sharded)
    remote, local = (json.loads(cli(*arguments, s, "--json").stdout) for s in (NAME, sharded))
    for result in (remote, local):
        result["source"], result["files"] = "", [file["bytes"] for file in result.get("files", ())]
    assert remote == local
    shards = sorted(path.name for path in sharded.glob("*.safetensors"))
    fetched = sorted(download for download in hub.downloads if download.name in shards)
    assert fetched == [(name, True, BLOCK_BYTES) for name in shards]
    assert not list(cache.rglob("*.safetensors"))


def test_packed_weights_and_an_adapter_are_planned_from_the_hub(hub, cache, tmp_path):
    import peft

    from quantized_models import CHANNEL, INT4, save_quantized, scheme

    model = tiny_model(vocab_size=5000)
    save_quantized(model, tmp_path / "base", scheme(INT4 | CHANNEL, "pack-quantized"))
    peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "lora")
    hub.push(NAME, tmp_path / "base")
    hub.push("someone/lora", tmp_path / "lora")
    remote = cli("plan", NAME, "--adapter", "someone/lora", "--json")
    local = cli("plan", tmp_path / "base", "--adapter", tmp_path / "lora", "--json")
    assert json.loads(remote.stdout)["ranks"] == json.loads(local.stdout)["ranks"]
    fetched = [download for download in hub.downloads if download.name == "model.safetensors"]
    assert fetched == [("model.safetensors", True, BLOCK_BYTES)]


def test_the_headers_of_all_shards_are_fetched_at_once(hub, sharded):
    hub.push(NAME, sharded)
    together = threading.Barrier(len(list(sharded.glob("*.safetensors"))), timeout=20)
    hub.before_download = lambda name: name.endswith(".safetensors") and together.wait()
    assert len(shardload.open_checkpoint(NAME, headers_only=True).files) == together.parties > 2


def test_cached_weights_are_not_fetched_for_their_headers(hub, sharded):
    hub.push(NAME, sharded)
    shardload.open_checkpoint(NAME)
    hub.downloads.clear()
    assert cli("inspect", NAME).returncode == 0
    assert not hub.downloads


def test_a_long_header_takes_a_second_range(hub, tmp_path):
    tensors = {f"layers.{number}.weight": torch.ones(200) for number in range(3000)}
    save_file(tensors, tmp_path / "model.safetensors")
    hub.push(NAME, tmp_path)
    checkpoint = shardload.open_checkpoint(NAME, headers_only=True)
    assert checkpoint.keys() == tensors.keys()
    assert len(hub.downloads) == 2
    assert sum(download.size for download in hub.downloads) < checkpoint.files[0].size / 5
    with pytest.raises(CheckpointError, match="only the header"):
        checkpoint["layers.0.weight"].read()
    hub.serves_ranges = False
    with pytest.raises(CheckpointError, match="does not serve byte ranges"):
        shardload.open_checkpoint(NAME, headers_only=True)


def test_a_torch_file_is_inspected_by_range(hub, tmp_path):
    torch.save({"a": torch.ones(500, 1000), "b": torch.ones(3)}, tmp_path / "pytorch_model.bin")
    hub.push(NAME, tmp_path)
    checkpoint = shardload.open_checkpoint(NAME, headers_only=True)
    assert {name: value.shape for name, value in checkpoint.items()} == {
        "a": (500, 1000),
        "b": (3,),
    }
    assert sum(download.size for download in hub.downloads) < checkpoint.files[0].size / 5


@pytest.mark.parametrize(("kept", "message"), [(slice(-1), "is truncated"), (slice(0), "is empty")])
def test_a_damaged_file_on_the_hub_is_seen_from_its_header(hub, llama, kept, message):
    file = llama / "model.safetensors"
    file.write_bytes(file.read_bytes()[kept])
    hub.push(NAME, llama)
    assert f"{NAME}/model.safetensors {message}" in cli("inspect", NAME).stderr


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_verify_knows_the_digests_of_the_cache(hub, llama, name):
    hub.push(NAME, llama)
    verdict = json.loads(cli("verify", NAME, "--json").stdout)
    assert verdict["ok"]
    assert not verdict["unchecked"]
    (link,) = (file["path"] for file in verdict["files"] if file["path"].endswith(f"/{name}"))
    blob = os.path.realpath(link)
    with open(blob, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b" ")
    result = cli("verify", NAME)
    assert result.returncode == 1
    assert f"{name} does not have the digest that the Hub cache gives it; delete {blob}" in (
        result.stderr
    )
    os.remove(blob)
    assert cli("verify", NAME).returncode == 0


@pytest.mark.hub
def test_the_demo_model_is_planned_without_its_weights(cache):
    result = cli("plan", DEMO_MODEL, "--gpu-memory", "200MB", "--json")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert plan["ranks"][0]["bytes_held"] == 2 * 134_515_008
    assert (plan["smallest_fitting_tp"], plan["tp_sizes"][-1]) == (2, 9)
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 1e6
