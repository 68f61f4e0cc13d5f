"""Stock nginx before a web source, set up as the guide prints it. `make test-nginx` runs these."""

import os
import shutil
import socket
import subprocess
import time

import pytest
import torch
from safetensors.torch import save

import shardload
from doc_blocks import doc_blocks
from forks import in_children
from mock_store import BUCKET
from shardload.loader.core.waiting import wait_until

KEY = "m/model.safetensors"


@pytest.fixture
def proxy(store, tmp_path):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "install nginx, with `apt-get install nginx`"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    ((_, printed),) = doc_blocks("guides/object-storage.md", "A proxy for many hosts", "nginx")
    for theirs, ours in {
        "/var/cache/nginx/models": str(tmp_path / "slices"),
        "listen 8080": f"listen 127.0.0.1:{port}",
        "http://models.example.com": store.url,
    }.items():
        assert theirs in printed
        printed = printed.replace(theirs, ours)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
    (config := tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; {'user root;' * (os.geteuid() == 0)}"
        f"events {{}} http {{ access_log off; {paths} {printed} }}"
    )

    def is_up():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-c", config, "-e", "stderr"]) as server:
        try:
            assert wait_until(lambda: server.poll() is not None or is_up(), 60) and is_up()
            yield f"http://127.0.0.1:{port}/{BUCKET}/m"
        finally:
            server.kill()


def put(store, seed):
    values = torch.rand(3000, 2048, generator=torch.Generator().manual_seed(seed))
    store.put(KEY, save({"m": values}))
    return values.numpy().tobytes()


def read_as_a_host(address):
    return shardload.open_checkpoint(address)["m"].read().numpy().tobytes()


def test_hosts_fetch_the_model_once_and_see_its_replacement(store, proxy):
    def times_fetched():
        return store.bytes_sent(".safetensors") / len(store.objects[KEY])

    expected = put(store, 0)
    assert all(got == expected for got in in_children(read_as_a_host, *[(proxy,)] * 3))
    assert 1 <= times_fetched() < 1.1
    time.sleep(2.1)  # nginx counts in whole seconds.
    store.requests.clear()
    assert read_as_a_host(proxy) == expected and times_fetched() < 0.02
    expected = put(store, 1)
    time.sleep(2.1)
    assert read_as_a_host(proxy) == expected
