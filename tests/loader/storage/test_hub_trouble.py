"""A Hub that is busy or down, tokens that must stay secret, and shards that are not needed."""

import json
import logging
import traceback
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

import shardload
from shardload import CheckpointError
from shardload.loader.core import errors
from shardload.loader.reload import stage_reload
from shardload.loader.storage import retry
from support import cli

NAME = "someone/tiny"
TOKEN = "hf_made_up_SECRET"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []
    clock = SimpleNamespace(sleep=asked.append, monotonic=lambda: sum(asked), time=lambda: 1e9)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(errors, "_secrets", ())
    return asked


@pytest.fixture
def push(hub, tmp_path):
    def push(value):
        (folder := tmp_path / "pushed").mkdir(exist_ok=True)
        save_file({"weight": torch.full((1, 1), float(value))}, folder / "model.safetensors")
        return hub.push(NAME, folder)

    return push


def fail(hub, status, headers=(), times=99, where="/api/"):
    answers = iter([(status, dict(headers))] * times)
    hub.outage = lambda method, path: method == "GET" and where in path and next(answers, None)


def loaded(**options):
    model = torch.nn.Linear(1, 1, bias=False)
    return model, shardload.load_model(model, NAME, **options)


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": "7"}, [7, 7]),
        (503, {"Retry-After": formatdate(1e9 + 20, usegmt=True)}, [20, 20]),
        (429, {"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        (503, {"Retry-After": "soon", "RateLimit": '"api";r=10;t=55'}, [0.5, 1]),
    ],
)
def test_a_busy_hub_is_asked_again_when_it_says(hub, push, pauses, status, headers, expected):
    push(1)
    loaded()
    push(2)
    fail(hub, status, headers, times=2)
    model, report = loaded()
    assert (model.weight.item(), report.warnings, pauses) == (2, {}, expected)


@pytest.mark.parametrize("headers_only", [False, True])
def test_a_file_is_asked_for_again(hub, push, pauses, headers_only):
    push(1)
    fail(hub, 503, {"Retry-After": "3"}, times=1, where="/resolve/")
    assert "weight" in shardload.open_checkpoint(NAME, headers_only=headers_only)
    assert pauses == [3]


@pytest.mark.parametrize(("pause", "expected"), [("1", [1] * 4), ("86400", [])])
def test_the_waiting_has_an_end(hub, push, pauses, pause, expected):
    push(1)
    fail(hub, 429, {"Retry-After": pause})
    with pytest.raises(CheckpointError, match=f"429 with Retry-After '{pause}'; try again later"):
        loaded()
    assert pauses == expected


@pytest.mark.parametrize("status", [429, 503, 401, None])
def test_a_load_warns_of_a_cached_commit_and_a_reload_refuses_it(hub, push, status):
    old = push(1)
    model, _ = loaded()
    push(2)
    fail(hub, status) if status else hub.close()
    with pytest.warns(UserWarning, match=f"the cached commit {old} may not be the newest"):
        stale, report = loaded()
    assert stale.weight.item() == 1 and str(status or "failed") in report.warnings[NAME]
    assert f"warning: {NAME}: " in cli("inspect", NAME).stderr
    for each in (model, stale):
        with pytest.raises(CheckpointError, match=f"{NAME} is not reloaded: .* {old}"):
            shardload.reload(each, NAME)
    for options in ({"revision": old}, {"local_files_only": True}):
        assert not shardload.reload(model, NAME, **options).warnings
    if status:
        fail(hub, status, times=0)
        shardload.reload(stale, NAME)
        assert stale.weight.item() == 2


def test_the_warning_ends_with_the_outage(hub, push):
    push(1)
    loaded()
    fail(hub, 401, times=1)
    with pytest.warns(UserWarning, match="cached commit"):
        model, _ = loaded()
    assert not shardload.reload(model, NAME).warnings


def test_a_cached_adapter_is_treated_alike(hub, llama, tmp_path):
    (lora := tmp_path / "lora").mkdir()
    name = "model.layers.0.self_attn.q_proj"
    rows, columns = shardload.open_checkpoint(llama)[f"{name}.weight"].shape
    factors = {"lora_A": torch.ones(1, columns), "lora_B": torch.ones(rows, 1)}
    save_file({f"{name}.{k}.weight": v for k, v in factors.items()}, lora / "lora.safetensors")
    hub.push(NAME, lora)
    adapters = [shardload.Adapter(NAME, alpha=1)]
    shardload.from_pretrained(llama, adapters=adapters)
    fail(hub, 503)
    with pytest.warns(UserWarning, match="cached commit"):
        model = shardload.from_pretrained(llama, adapters=adapters)
    with pytest.raises(CheckpointError, match="is not reloaded"):
        shardload.reload(model, llama, adapters=adapters)


def test_a_token_may_end_in_a_newline_and_shows_nowhere(hub, push):
    push(1)
    hub.repositories[NAME].token = TOKEN
    model, report = loaded(token=f"{TOKEN}\n")
    staged = stage_reload(model, NAME, token=f"{TOKEN}\n")
    shown = [staged, staged.state, vars(staged.state.base), report, report.to_dict()]
    assert "SECRET" not in repr(shown)


@pytest.mark.parametrize("token", [f"{TOKEN}\nmore", f"Bearer {TOKEN}", f"{TOKEN}\u200b"])
def test_a_damaged_token_is_refused_unseen(hub, push, token):
    push(1)
    with pytest.raises(CheckpointError, match="the Hub token has") as raised:
        loaded(token=token)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_signed_links_and_passwords_stay_out_of_errors_and_logs(hub, push, monkeypatch, caplog):
    push(1)
    endpoint = hub.url.replace("//", "//me:SECRET@")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    link = {"Location": f"{hub.url}/cdn/file?Signature=SECRET"}
    hub.outage = lambda method, path: "/resolve/" in path and (302, link)
    caplog.set_level(logging.DEBUG)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is missing") as raised:
        shardload.open_checkpoint(NAME, headers_only=True)
    assert "/cdn/file?***" in caplog.text
    assert "SECRET" not in caplog.text + "".join(traceback.format_exception(raised.value))


@pytest.fixture
def parts(hub, tmp_path):
    """An indexed shard for each of three sub-models."""
    (folder := tmp_path / "parts").mkdir()
    owners = {f"{part}.weight": f"{part}.safetensors" for part in ("audio", "text", "vision")}
    for value, (name, file) in enumerate(owners.items()):
        save_file({name: torch.full((1, 1), float(value))}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    hub.push(NAME, folder)
    return folder


def shards_fetched(hub):
    return sorted(d.name.partition(".")[0] for d in hub.downloads if d.name.endswith("tensors"))


@pytest.mark.parametrize(
    ("options", "needed"), [({"prefix": "text"}, ["text"]), ({"ignore": "vis*"}, ["audio", "text"])]
)
def test_only_shards_with_a_wanted_tensor_are_downloaded(hub, parts, options, needed):
    local = shardload.open_checkpoint(parts, **options)
    for offline in (False, True):
        remote = shardload.open_checkpoint(NAME, local_files_only=offline, **options)
        assert {n: t.read().item() for n, t in remote.items()} == {
            n: t.read().item() for n, t in local.items()
        }
        assert sorted(remote.notes) == sorted(local.notes)
    assert shards_fetched(hub) == needed
    assert len(shardload.open_checkpoint(NAME).files) == 3


def test_a_mistyped_prefix_costs_one_shard(hub, parts):
    with pytest.raises(CheckpointError, match=r"'audio\.', 'text\.', 'vision\.'"):
        shardload.open_checkpoint(NAME, prefix="txet")
    assert len(shards_fetched(hub)) == 1
