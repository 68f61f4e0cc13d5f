"""Whatever takes a source takes an address."""

import hashlib
import importlib.util
import json
import os
import tempfile
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import shardload
from adapter_support import logits_of, saved, train
from gguf_files import write_model
from mock_store import BUCKET, Fault, with_environment
from server_support import TextModel
from shardload import CheckpointError
from shardload.loader.adapters.dialects import config_names
from shardload.loader.adapters.source import PEFT_FILES
from shardload.loader.formats.companions import TOKENIZER_FILES
from shardload.loader.formats.torch_file.archive import CompressedMember
from shardload.loader.quant.methods import SETTINGS_FILES
from shardload.loader.storage import job
from shardload.loader.storage.remote_file import BLOCK_BYTES
from shardload.loader.storage.remote_folder import USUAL_NAMES
from support import TOKENS, assert_close, cli, our_logits, reference_logits, tiny_model

PIPELINE = Path(__file__).parents[1] / "tools/released/folders/convert-pipeline"


@pytest.fixture(scope="module")
def sharded(llama_reference, tmp_path_factory):
    return saved(llama_reference, tmp_path_factory.mktemp("sharded"), max_shard_size="30KB")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    model = tiny_model(seed=1)
    return model, saved(model, tmp_path_factory.mktemp("other"))


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "http"])
def test_a_model_gives_the_logits_of_transformers(store, sharded, llama_reference, other, scheme):
    store.page_size = 2
    store.push("my rün/模型+1", sharded)
    store.push("my rün/模型+12", other[1])
    store.put("my rün/模型+1/", b"")
    logits = our_logits(None, store.address(scheme, "my rün/模型+1"))
    assert_close(logits, reference_logits(llama_reference))


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("name", ["weights.pt", "tiny.gguf"])
def test_a_file_of_each_format_is_named(store, llama_reference, tmp_path, scheme, name):
    if name.endswith(".gguf"):
        write_model(tmp_path / name, llama_reference)
    else:
        llama_reference.config.save_pretrained(tmp_path)
        torch.save(llama_reference.state_dict(), tmp_path / name)
    store.push("run", tmp_path)
    logits = our_logits(None, store.address(scheme, f"run/{name}"), dtype="float32")
    assert_close(logits, reference_logits(llama_reference))


def test_an_adapter_has_a_scale_and_a_config_elsewhere(store, llama, llama_reference, tmp_path):
    expected = logits_of(train(llama_reference, tmp_path / "lora"))
    lora = store.push("lora", tmp_path / "lora")
    assert_close(our_logits(None, llama, adapters=[f"{lora}:1"]), expected)
    store.put("elsewhere.json", store.objects.pop("lora/adapter_config.json"))
    adapter = shardload.Adapter(lora, config=store.address("http", "elsewhere.json"))
    assert_close(our_logits(None, llama, adapters=[adapter]), expected)


def test_generating_writes_no_file(store, tmp_path, monkeypatch):
    reference = TextModel(tmp_path, seed=0)
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    address = store.push("run", tmp_path)
    done = cli("generate", address, "--prompt=Hi", "--raw", "--max-tokens=3", "--json")
    assert json.loads(done.stdout)["token_ids"] == reference.tokens("Hi", 3)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_pipeline_has_its_tokenizers(store, scheme):
    store.push("flux", PIPELINE)
    pipeline = shardload.from_pretrained(store.address(scheme, "flux"), device="cpu")
    assert pipeline.tokenizer.tokenize("ab") == ["a", "b</w>"]
    local = shardload.open_checkpoint(PIPELINE, prefix="vae")
    torch.testing.assert_close(dict(pipeline.vae.state_dict()), {n: local[n].read() for n in local})


def test_inspecting_costs_one_request_for_each_shard_and_all_at_once(store, tmp_path):
    for number in range(1, 6):
        name = f"model-0000{number}-of-00005.safetensors"
        save_file({f"w{number}": torch.ones(1 << 18)}, tmp_path / name)
    together = threading.Barrier(5, timeout=60)
    store.fault = lambda request: request.range and together.wait() and None
    assert "w5" in cli("inspect", store.push("run", tmp_path), "--json").stdout
    assert [request.sent for request in store.requests if request.key] == 5 * [BLOCK_BYTES]


def test_the_headers_within_a_torch_file_are_fetched_at_once(store, tmp_path):
    torch.save({f"w{n}": torch.ones(1 << 18) for n in range(6)}, tmp_path / "model.pt")
    together = threading.Barrier(5, timeout=60)

    def fault(request):
        if request.range and request.range[1] - request.range[0] < 100:
            together.wait()

    store.fault = fault
    assert len(shardload.open_checkpoint(store.push("run", tmp_path))) == 6
    assert store.bytes_sent(".pt") < 4 * BLOCK_BYTES


def test_a_swap_of_adapters_goes_by_the_etag(store, llama, llama_reference, other, tmp_path):
    address, lora = store.push("run", llama), tmp_path / "lora"
    train(llama_reference, lora, target_modules=["k_proj"])
    model = shardload.from_pretrained(address, device="cpu")
    keys = sum(p.nbytes for name, p in llama_reference.named_parameters() if "k_proj" in name)
    assert shardload.reload(model, address, adapters=[lora]).bytes_held == keys
    shardload.reload(model, store.push("run", other[1]))
    assert_close(model(torch.tensor(TOKENS)), reference_logits(other[0]))


def test_without_etags_a_reload_fetches_everything(store, llama, other):
    store.gives_etags, address = False, store.address("http", "run")
    store.push("run", llama)
    model = shardload.from_pretrained(address, device="cpu")
    store.push("run", other[1])
    shardload.reload(model, address)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(other[0]))


def load_own(group, addresses):
    return our_logits(group, addresses[group.rank])


def test_ranks_compare_by_etag(store, ranks, llama, llama_reference):
    def attempt(*addresses):
        return ranks.attempt(2, with_environment, store.environment(), load_own, addresses)

    first, second = store.push("a", llama), store.push("b", llama)
    for logits in attempt(first, second):
        assert_close(logits, reference_logits(llama_reference))
    store.etags["b/model.safetensors"] = '"another"'
    assert all("see a different checkpoint" in str(error) for error in attempt(first, second))
    assert all("s3://absent does not exist" in str(e) for e in attempt(first, "s3://absent/a"))


def test_verify_compares_digests(store, llama):
    data = (llama / "model.safetensors").read_bytes()
    (llama / "SHA256SUMS").write_text(f"{hashlib.sha256(data).hexdigest()}  model.safetensors\n")
    address = store.push("run", llama)
    assert "\nmodel.safetensors " in (done := cli("verify", address)).stdout
    assert "matches SHA256SUMS" in done.stdout
    store.put("run/model.safetensors", data[:-4] + b"\1\0\0\0")
    assert f"{address}/model.safetensors does not have the digest" in cli("verify", address).stderr


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_verify_fetches_once_and_still_sees_every_value(store, tmp_path, name):
    tensors, path = {"a": torch.ones(5), "b": torch.ones(3 << 20)}, tmp_path / name
    tensors["a"][4] = tensors["b"][:: (1 << 20) - 1] = torch.nan
    if name == "model.pt":
        torch.save(tensors | {"view": tensors["b"][1:]}, path)
    else:
        save_file(tensors, path)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        (tmp_path / "SHA256SUMS").write_text(f"{digest}  {name}\n")
    problems = cli("verify", store.push("run", tmp_path)).stderr
    assert "'a' is NaN or infinite in 1 of" in problems
    assert "'b' is NaN or infinite in 4 of" in problems
    assert ("'view' is NaN or infinite in 3 of" in problems) == (name == "model.pt")
    assert store.bytes_sent(name) < 1.1 * path.stat().st_size


def test_a_compressed_torch_file_needs_no_disk_and_little_memory(
    store, llama_reference, tmp_path, monkeypatch
):
    llama_reference.config.save_pretrained(tmp_path / "run")
    torch.save(llama_reference.state_dict(), tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "run/model.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    opened, now, counts = CompressedMember.opened, set(), []

    @contextmanager
    def counted(member):
        now.add(member)
        counts.append(len(now))
        with opened(member) as descriptor:
            yield descriptor
        now.remove(member)

    monkeypatch.setattr(CompressedMember, "opened", counted)
    monkeypatch.setattr(job, "MAX_OPEN_BYTES", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    logits = our_logits(None, store.push("run", tmp_path / "run"))
    assert_close(logits, reference_logits(llama_reference))
    assert max(counts) == 1


def test_no_verb_shows_or_saves_the_secrets_of_an_address(store, llama, llama_reference, tmp_path):
    train(llama_reference, tmp_path / "lora")
    store.push("run", llama)
    store.push("lora", tmp_path / "lora")
    base, lora = (
        store.address("http", key).replace("//", "//me:PASSWORD@") + "?sig=SIGNATURE"
        for key in ("run", "lora")
    )
    out, shown = tmp_path / "out", ""
    for arguments in [
        ("inspect", base),
        ("inspect", lora, "--json"),
        ("verify", base, "--json"),
        ("plan", base, "--adapter", lora),
        ("load", base, "--adapter", lora, "--json", "--trace", tmp_path / "out.json"),
        ("convert", base, "--output", out / "a", "--json"),
        ("merge", base, "--adapter", lora, "--output", out / "b", "--json"),
    ]:
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr
        shown += done.stdout + done.stderr
    saved = [tmp_path / "out.json", *(path for path in out.rglob("*") if path.is_file())]
    shown += "".join(path.read_text("latin-1") for path in saved)
    assert "PASSWORD" not in shown and "SIGNATURE" not in shown


def test_the_right_to_read_is_enough(store, sharded, llama_reference):
    address = store.push("run", sharded)
    store.fault = lambda request: None if request.key in store.objects else Fault(403)
    assert_close(our_logits(None, address), reference_logits(llama_reference))


def test_every_file_that_changes_a_load_is_looked_for_without_a_listing():
    assert {*TOKENIZER_FILES, *SETTINGS_FILES, *PEFT_FILES, *config_names()} <= {*USUAL_NAMES}


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("entry", ["../run2/model.safetensors", "/run2/model.safetensors"])
def test_an_index_cannot_leave_its_prefix(store, llama, scheme, entry):
    store.push("run2", llama)
    store.put("run/model.safetensors.index.json", json.dumps({"weight_map": {"w": entry}}).encode())
    with pytest.raises(CheckpointError, match="points outside"):
        shardload.open_checkpoint(store.address(scheme, "run"))
    assert not any("run2" in request.key for request in store.requests)


def test_a_mistyped_folder_shows_its_neighbours(store, llama):
    store.push("run2", llama)
    with pytest.raises(CheckpointError, match=f"at s3://{BUCKET}/run; .* holds 'run2'"):
        shardload.open_checkpoint(f"s3://{BUCKET}/run")


def test_the_missing_extra_is_named(store, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(CheckpointError, match=r"gs:// needs obstore; .* 'storage'"):
        shardload.open_checkpoint(f"gs://{BUCKET}/run")


def test_the_hub_is_streamed_past_the_cache(hub, cache, sharded, llama_reference, other):
    hub.push("owner/tiny", sharded, "v1")
    hub.push("owner/tiny", other[1])
    assert_close(our_logits(None, "hf://owner/tiny@v1"), reference_logits(llama_reference))
    assert "matches the Hub" in cli("verify", "hf://owner/tiny/model.safetensors").stdout
    assert not cache.exists()
    hub.repositories["owner/tiny"].token, hub.repositories["owner/tiny"].gated = "hf_made_up", True
    with pytest.raises(CheckpointError, match="is gated"):
        shardload.open_checkpoint("hf://owner/tiny")


def test_the_hubs_token_stays_with_the_hub_and_an_expired_link_is_renewed(hub, store, llama):
    hub.push("owner/tiny", llama)
    store.push("cdn", llama)
    hub.repositories["owner/tiny"].token, signature = "hf_made_up", ["first"]

    def redirect(method, path):
        link = f"{store.address('http', 'cdn/model.safetensors')}?sig={signature[0]}"
        return path.endswith(".safetensors") and (302, {"Location": link})

    hub.outage = redirect
    store.fault = lambda request: None if request.query["sig"] == signature[0] else Fault(403)
    remote = shardload.open_checkpoint("hf://owner/tiny", token="hf_made_up").files[0]
    data, target = (llama / "model.safetensors").read_bytes(), memoryview(bytearray(9))
    for signature[0] in "first", "second", "second":
        remote.fill(70_000, target)
        assert target == data[70_000:70_009]
    assert sum(path.endswith(".safetensors") for path in hub.requests) == 2
    assert "hf_made_up" not in repr(store.requests)
