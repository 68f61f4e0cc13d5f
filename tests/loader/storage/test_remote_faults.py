"""Servers that are busy, break off, fall silent or lie."""

import itertools
import json
import logging
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import save

import shardload
from forks import in_children
from mock_store import BUCKET, SECRET, Fault, MockStore
from shardload import CheckpointError
from shardload.loader.core.waiting import wait_until
from shardload.loader.storage import bucket, remote_file, retry
from shardload.loader.storage.sources import file_at
from support import cli, tiny_model

DATA = random.Random(0).randbytes(3 << 20)
MIB = 1 << 20


@pytest.fixture(params=["s3", "http"])
def remote(request, store):
    """Opens a file that holds DATA."""
    store.put("run/data.bin", DATA)

    def open_it():
        file = file_at(store.address(request.param, "run/data.bin"))
        store.requests.clear()
        return file

    return open_it


def filled(file, stopped=lambda: False):
    target = bytearray(len(DATA) - 7)
    file.fill(7, memoryview(target), stopped)
    return target


def in_turn(*faults):
    coming = itertools.chain(faults, itertools.repeat(None))
    return lambda request: next(coming)


def test_what_may_pass_is_tried_again(store, remote):
    file = remote()
    store.fault = in_turn(Fault(429), Fault(503), Fault(reset=True), Fault(cut_after=5), Fault(500))
    assert filled(file) == DATA[7:]
    assert len(store.requests) == 6


@pytest.mark.parametrize("kind", ["cut_after", "stall_after"])
def test_only_the_missing_part_is_fetched_again(store, remote, monkeypatch, kind):
    file = remote()
    if kind == "stall_after":
        monkeypatch.setattr(remote_file, "STALL_SECONDS", 0.5)
        file = remote()
    store.fault = in_turn(Fault(**{kind: 2 * MIB + 100}))
    assert filled(file) == DATA[7:]
    assert store.requests[-1].range[0] > MIB


@pytest.mark.parametrize("fault", [Fault(503), Fault(reset=True), Fault(cut_after=5)])
def test_it_gives_up(store, remote, fault):
    file = remote()
    store.fault = lambda request: fault
    with pytest.raises(CheckpointError, match=r"run/data\.bin failed: .* try again later"):
        filled(file)
    assert len(store.requests) == retry.STORE.attempts


def test_it_gives_up_in_time_on_a_connection_that_stays_open(store, remote, monkeypatch):
    file = remote()
    monkeypatch.setattr(file, "_limits", retry.STORE._replace(seconds=0.2))
    store.fault = lambda request: Fault(stall_after=5)
    with pytest.raises(CheckpointError, match="next to nothing came"):
        filled(file)


@pytest.mark.parametrize("fault", [Fault(ignores_range=True), Fault(shift=1)])
def test_other_bytes_than_were_asked_for_are_refused(store, remote, fault):
    file = remote()
    store.fault = lambda request: fault
    with pytest.raises(CheckpointError, match="does not serve byte ranges"):
        filled(file)


@pytest.mark.parametrize("change", ["replaced", "replaced unasked", "shortened", "deleted"])
def test_an_object_that_changes_fails_by_name(store, remote, change):
    file = remote()
    store.put("run/data.bin", DATA[:3] if change == "shortened" else DATA[::-1])
    if change == "deleted":
        store.delete("run/data.bin")
    store.fault = lambda request: Fault(ignores_if_match=change != "replaced")
    with pytest.raises(CheckpointError, match=r"run/data\.bin was replaced or deleted"):
        filled(file)


def test_a_replaced_object_fails_a_load(store, llama):
    checkpoint = shardload.open_checkpoint(store.push("run", llama))
    store.put("run/model.safetensors", store.objects["run/model.safetensors"][:-1] + b"\1")
    with pytest.raises(CheckpointError, match=r"run/model\.safetensors was replaced"):
        shardload.from_pretrained(checkpoint, device="cpu")


def test_a_replacement_is_noticed_on_a_server_that_states_no_version(store, llama, tmp_path):
    store.gives_etags = store.gives_dates = False
    store.push("run", llama)
    checkpoint = shardload.open_checkpoint(store.address("http", "run"))
    assert not shardload.from_pretrained(checkpoint, device="cpu").load_report.warnings
    tiny_model(seed=1).save_pretrained(tmp_path / "next")
    store.put("run/model.safetensors", (tmp_path / "next/model.safetensors").read_bytes())
    for job in (shardload.from_pretrained, lambda source: source.save(tmp_path / "out")):
        with pytest.raises(CheckpointError, match=r"run/model\.safetensors was replaced"):
            job(checkpoint)


def test_a_stopped_read_leaves_its_buffer_alone(store, remote):
    file, target, before = remote(), bytearray(MIB), set(threading.enumerate())
    store.fault = lambda request: store.release.wait() and None
    with pytest.raises(InterruptedError):
        file.fill(0, memoryview(target), lambda: bool(store.requests))
    ours = [t for t in set(threading.enumerate()) - before if "request_thread" not in t.name]
    store.release.set()
    assert ours and wait_until(lambda: not any(thread.is_alive() for thread in ours), 60)
    assert not any(target)


def test_ctrl_c_ends_a_command_that_waits_for_the_store(store):
    store.put("run/model.safetensors", save({"w": torch.ones(MIB)}))
    store.fault = lambda request: request.range and request.range[0] and Fault(stall_after=0)
    command = [sys.executable, "-m", "shardload", "verify", f"s3://{BUCKET}/run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert wait_until(lambda: any(r.range and r.range[0] for r in store.requests), 120)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode in (130, -signal.SIGINT)
    # It has not waited for a stall to end, or it would have asked again.
    ranges = [request.range for request in store.requests if request.range]
    assert len(set(ranges)) == len(ranges)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault(403, "AccessDenied"), "access to .*/run is denied"),
        (Fault(403, "SignatureDoesNotMatch"), "the credentials for .* were rejected"),
        (Fault(404, "NoSuchBucket"), "the bucket .* does not exist"),
    ],
)
def test_a_refusal_is_one_clear_message(store, scheme, fault, message):
    store.fault = lambda request: fault
    with pytest.raises(CheckpointError, match=message):
        shardload.open_checkpoint(store.address(scheme, "run"))


ELSEWHERE = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, body=ELSEWHERE),
        Fault(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-1"}),
    ],
)
def test_the_region_that_the_store_names_is_used(store, llama, fault):
    source = store.push("run", llama)
    store.fault = lambda r: "/eu-west-1/s3/" not in r.headers.get("authorization", "") and fault
    checkpoint = shardload.open_checkpoint(source)
    checkpoint.save(f"s3://{BUCKET}/out")
    assert shardload.open_checkpoint(f"s3://{BUCKET}/out").keys() == checkpoint.keys()


def test_a_wrong_region_is_named(store):
    for fault, last in (Fault(400, body=ELSEWHERE), "eu-west-1"), (Fault(301), "us-east-1"):
        store.fault = lambda request, fault=fault: fault
        with pytest.raises(CheckpointError, match=f"'{last}'; set AWS_REGION to its region"):
            shardload.open_checkpoint(f"s3://{BUCKET}/run")


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_listing_without_end_is_given_up(store, llama, monkeypatch, has_keys):
    monkeypatch.setattr(bucket, "_SLOW_LISTING_SECONDS", 0.01)
    if not has_keys:
        monkeypatch.setattr(remote_file, "STALL_SECONDS", 0.3)
    entry = "<Contents><Key>run/a</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z"
    entries = f"{entry}</LastModified></Contents>" * has_keys
    page = f"<Result>{entries}<NextContinuationToken>1</NextContinuationToken></Result>"
    store.fault = lambda request: Fault(body=page.encode())
    for action in (shardload.open_checkpoint, shardload.open_checkpoint(llama).save):
        with pytest.raises(CheckpointError, match="the listing of s3://models/run does not end"):
            action(f"s3://{BUCKET}/run")

    def has_stopped():
        store.requests.clear()
        return not wait_until(lambda: bool(store.requests), 0.2)

    assert wait_until(has_stopped, 60)


def test_a_slow_listing_of_many_pages_is_waited_for(store, llama, monkeypatch):
    monkeypatch.setattr(bucket, "_SLOW_LISTING_SECONDS", 0)
    store.page_size = 1
    for number in range(60):
        store.put(f"run/{number}.log", b"")
    assert "lm_head.weight" in shardload.open_checkpoint(store.push("run", llama))


@pytest.mark.parametrize("name", ["/train.log", "./train.log", "Icon\r", "notes\t1.txt"])
def test_an_object_with_an_odd_name_does_not_hide_the_model(store, llama, name):
    source, local = store.push("run", llama), shardload.open_checkpoint(llama)
    store.put(f"run/{name}", b"")
    for address in (source, f"{source}/model.safetensors"):
        found = shardload.open_checkpoint(address)
        assert (found.keys(), found.config) == (local.keys(), local.config)
    store.put(f"other/{name}", b"")
    for action in (shardload.open_checkpoint, local.save):
        with pytest.raises(CheckpointError, match=r"its object 'other/.*; rename or delete"):
            action(f"s3://{BUCKET}/other")


@pytest.mark.parametrize("scheme", ["s3", "az", "http"])
def test_a_config_never_meets_the_weights_of_a_later_save(store, scheme):
    """Whichever request the second save comes before."""
    saves = {}
    for theta in (10000.0, 10.0):
        tensors = {name: torch.full((2,), theta) for name in "ab"}
        index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
        saves[theta] = {f"{name}.safetensors": save({name: t}) for name, t in tensors.items()}
        saves[theta]["model.safetensors.index.json"] = json.dumps(index).encode()
        saves[theta]["config.json"] = json.dumps({"rope_theta": theta}).encode()

    def write(theta):
        for name, data in saves[theta].items():
            store.put(f"run/{name}", data)

    refused = 0
    for trigger in saves[10.0]:
        write(10000.0)
        store.fault = lambda request, key=f"run/{trigger}": request.key == key and write(10.0)
        try:
            found = shardload.open_checkpoint(store.address(scheme, "run"))
            assert {t.read()[0].item() for t in found.values()} == {found.config["rope_theta"]}
        except CheckpointError as error:
            assert "was replaced or deleted" in str(error)
            refused += 1
    assert refused


def test_a_store_may_list_other_etags_than_it_serves(store, llama):
    source, served = store.push("run", llama), dict(store.etags)
    listed = dict.fromkeys(served, '"other"')
    store.fault = lambda r: setattr(store, "etags", served if r.key else listed)
    assert shardload.open_checkpoint(source).config["model_type"] == "llama"


def read_or_refuse(_):
    try:
        return filled(INHERITED[0]) == DATA[7:]
    except CheckpointError as error:
        return str(error)


INHERITED = []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_its_own_connections_or_is_refused(store, remote):
    INHERITED[:] = [file := remote()]
    assert filled(file) == DATA[7:]
    (outcome,) = in_children(read_or_refuse, [None])
    if str(file).startswith("s3:"):
        assert "in a fork of a process that has used a bucket" in outcome
    else:
        assert outcome is True and store.requests[0].port != store.requests[1].port
    assert filled(file) == DATA[7:]


def test_a_folder_opens_with_no_thread_to_spare(store, llama, monkeypatch):
    source, start = store.push("run", llama), threading.Thread.start
    shardload.open_checkpoint(source)

    def start_only_the_stores(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_only_the_stores)
    assert shardload.open_checkpoint(source).keys() == shardload.open_checkpoint(llama).keys()


def load_with_few_addresses(source, spare):
    shardload.from_pretrained(source, device="cpu")  # The imports, and the threads that stay.
    limit = psutil.Process().memory_info().vms + spare
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        return shardload.from_pretrained(source, device="cpu").load_report.bytes_read
    except CheckpointError as error:
        return str(error)


def test_a_limit_on_addresses_gives_the_model_or_is_named(store, llama):
    store.push("run", llama)
    source = store.address("http", "run")
    roomy, tight = in_children(load_with_few_addresses, [source, 300 << 20], [source, 4 << 20])
    assert roomy == sum(value.nbytes for value in shardload.open_checkpoint(llama).values())
    assert "ulimit" in tight


def test_a_load_with_no_thread_to_spare_names_the_limit(store, llama, monkeypatch):
    checkpoint, start = shardload.open_checkpoint(store.push("run", llama)), threading.Thread.start

    def start_only_the_stores(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_only_the_stores)
    with pytest.raises(CheckpointError, match=r"can't start new thread.*ulimit"):
        shardload.from_pretrained(checkpoint, device="cpu")


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_an_endpoint_where_nothing_listens(store, monkeypatch, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store.url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        with pytest.raises(CheckpointError, match=r"no connection .*refused.* check the address"):
            shardload.open_checkpoint(store.address(scheme, "run"))


def test_secrets_are_neither_shown_nor_forwarded(store, llama, tmp_path, caplog):
    elsewhere = MockStore()
    elsewhere.push("run", llama)
    store.fault = lambda r: Fault(302, headers={"Location": elsewhere.address("http", r.key)})
    address = store.address("http", "run").replace("//", "//me:PASSWORD@") + "?sig=SIGNATURE"
    caplog.set_level(logging.DEBUG)
    done = cli("load", address, "--json", "--trace", tmp_path / "trace.json")
    assert json.loads(done.stdout)
    elsewhere.close()
    assert all(
        r.query == {"sig": "SIGNATURE"} and r.headers["authorization"] for r in store.requests
    )
    assert not any("authorization" in request.headers for request in elsewhere.requests)
    shown = [done.stdout, done.stderr, (tmp_path / "trace.json").read_text()]
    shown.append(repr(elsewhere.requests))
    echo = f"<Error><Message>{SECRET}</Message></Error>".encode()
    store.fault = lambda request: Fault(418, body=echo)
    for source in address, f"s3://{BUCKET}/run":
        with pytest.raises(CheckpointError, match="answered 418") as raised:
            shardload.open_checkpoint(source)
        shown += traceback.format_exception(raised.value)
    for secret in "PASSWORD", "SIGNATURE", SECRET:
        assert secret not in "".join(shown) + caplog.text


@pytest.fixture
def another_host(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closing(MockStore("127.0.0.2")) as server:
        yield server


@pytest.mark.parametrize("redirected", ["listings", "reads", "writes"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_buckets_credentials_go_to_no_other_host(
    store, another_host, llama, monkeypatch, redirected, scheme
):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummytoken")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=dummysignature")
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    store.push("run", llama)

    def redirect(request):
        kind = "writes" if request.method == "PUT" else "reads" if request.key else "listings"
        location = {"Location": another_host.address("http", request.key)}
        return Fault(303, headers=location) if kind == redirected else None

    store.fault = redirect
    with pytest.raises(CheckpointError, match="redirects to another host"):
        shardload.open_checkpoint(store.address(scheme, "run")).save(store.address(scheme, "out"))
    assert not another_host.requests


@pytest.mark.parametrize("is_public", [False, True])
def test_a_redirect_is_followed_within_a_host_or_without_credentials(
    store, another_host, monkeypatch, is_public
):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", str(is_public))
    holder = another_host if is_public else store
    store.put("run/data.bin", b"")
    holder.put("moved", DATA)
    moved = Fault(307, headers={"Location": holder.address("http", "moved")})
    store.fault = lambda request: request.key == "run/data.bin" and moved
    assert filled(file_at(f"s3://{BUCKET}/run/data.bin")) == DATA[7:]
    assert "dummy" not in repr(another_host.requests)


def test_a_token_is_still_got_from_another_host(store, another_host, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", f"{another_host.url}/identity")
    token = {"access_token": "dummymachine", "expires_on": "32000000000"}
    another_host.fault = lambda request: Fault(body=json.dumps(token).encode())
    store.put("run/data.bin", DATA)
    assert filled(file_at(f"az://{BUCKET}/run/data.bin")) == DATA[7:]
    assert store.requests[-1].headers["authorization"] == "Bearer dummymachine"


def test_the_users_proxy_is_still_used(store, another_host, monkeypatch):
    another_host.put("run/data.bin", DATA)  # A proxy is asked with whole addresses, which it takes.
    monkeypatch.setenv("http_proxy", another_host.url)
    assert filled(file_at(f"s3://{BUCKET}/run/data.bin")) == DATA[7:]
    assert not store.requests


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_no_redirect_is_followed_through_a_proxy_either(store, another_host, monkeypatch, scheme):
    proxy = another_host
    proxy.put("run/data.bin", DATA)
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:word@"))
    file = file_at(store.address(scheme, "run/data.bin"))
    assert filled(file) == DATA[7:]
    for target in ("http://127.0.0.3:1/moved", "https://127.0.0.3:1/moved"):
        proxy.fault = lambda request, target=target: Fault(307, headers={"Location": target})
        with pytest.raises(CheckpointError, match="redirects to another host"):
            filled(file)
    seen = {(r.headers["host"], r.headers["proxy-authorization"]) for r in proxy.requests}
    assert seen == {(store.url.removeprefix("http://"), "Basic bWU6d29yZA==")}


def test_a_secure_endpoint_is_reached_through_the_proxys_tunnel(store, another_host, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://store.invalid")
    monkeypatch.setenv("https_proxy", another_host.url)
    with pytest.raises(CheckpointError, match="no connection could be made"):
        file_at(f"s3://{BUCKET}/run/data.bin")
    asked = {(request.method, request.headers["host"]) for request in another_host.requests}
    assert asked == {("CONNECT", "store.invalid:443")}
