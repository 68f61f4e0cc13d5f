"""Jobs on several hosts, of which one is cut off or dies. All timeouts are the defaults.

The scenarios mostly wait, so they run side by side.
"""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from namespaces import Network, require_namespaces

from doc_blocks import doc_blocks
from server_support import TextModel
from support import tiny_model

STORE_LOST = "rank 1 lost its connection to the ranks' store at '{}', so rank 0 or its launcher"
ASK = """
import sys, urllib.request as web
body = b'{"prompt": "Hello", "max_tokens": 8, "temperature": 0}'
opener = web.build_opener(web.ProxyHandler({}))
print(opener.open("http://127.0.0.1:8000/v1/completions", body).read().decode())
"""
# The hosts are cut apart after the ranks have met, and before they load.
LATE_LOAD = """
import os, sys, time, shardload
shardload.ParallelGroup.from_env("cpu")
print("met", flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
shardload.from_pretrained(sys.argv[1], device="cpu")
"""


def documented_commands(verb):
    ((_, block),) = doc_blocks("guides/serving.md", "Several machines", "sh")
    return block.replace("-per-node 8", "-per-node 1").replace("serve /models/big", verb)


def start_as_slurm_does(hosts, script):
    """With no launcher, so rank 0 holds the store. Its own host takes its name for loopback."""
    for rank, host in enumerate(hosts):
        ranks = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": len(hosts)}
        host.start(script, MASTER_ADDR="node0", MASTER_PORT=29500, **ranks)


def assert_silent(log, rank):
    assert f"error: rank {rank} is gone: it has given no sign of life" in log, log
    assert f"its host 'node{rank}'" in log, log


def a_server_whose_hosts_are_cut_apart(model, folder):
    with Network(2, folder) as (first, second):
        commands = documented_commands(f"serve {model.folder}").splitlines()
        for host, command in zip((first, second), commands, strict=True):
            host.start(command)
        first.wait_for_line("Serving")
        answer = json.loads(first.run(f"python -c {shlex.quote(ASK)}"))
        assert answer["choices"][0]["text"] == model.answer
        cut = first.cut()
        assert_silent(first.failure_within_a_minute_of(cut), 1)
        assert "error: " + STORE_LOST.format("10.0.0.1") in second.failure_within_a_minute_of(cut)


def a_load_whose_hosts_are_cut_apart(model, folder):
    with Network(2, folder) as hosts:
        for host in hosts:
            host.add_slow_bucket(model.folder)
        start_as_slurm_does(hosts, "shardload load s3://models/base")
        for host in hosts:
            host.wait_for(host.fetching.exists)
        cut = hosts[0].cut()
        first, second = (host.failure_within_a_minute_of(cut) for host in hosts)
        assert_silent(first, 1)
        assert "error: " + STORE_LOST.format("node0") in second
        assert "Traceback" not in first + second and "frame #" not in first + second


def a_server_that_loses_one_host_of_three(model, folder):
    with Network(3, folder) as (first, second, third):
        start_as_slurm_does((first, second, third), f"shardload serve {model.folder}")
        first.wait_for_line("Serving")
        first.run(f"python -c {shlex.quote(ASK)}; sleep 1")
        cut = second.cut()
        second.power_off()
        for survivor in (first, third):
            assert_silent(survivor.failure_within_a_minute_of(cut), 1)


def a_script_that_is_cut_off_before_its_load(model, folder):
    with Network(2, folder) as hosts:
        go = folder / "go"
        start_as_slurm_does(hosts, f"python -c {shlex.quote(LATE_LOAD)} {model.folder} {go}")
        for host in hosts:
            host.wait_for_line("met")
        cut = hosts[1].cut()
        go.touch()
        first, second = (host.failure_within_a_minute_of(cut) for host in hosts)
        assert "rank 1 is gone: its process has ended, or its host cannot be reached" in first
        assert STORE_LOST.format("node0") in second


SCENARIOS = (
    a_server_whose_hosts_are_cut_apart,
    a_load_whose_hosts_are_cut_apart,
    a_server_that_loses_one_host_of_three,
    a_script_that_is_cut_off_before_its_load,
)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    require_namespaces()
    sizes = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 6}
    llama = tiny_model("llama", vocab_size=256, intermediate_size=768, **sizes)
    model = TextModel(tmp_path_factory.mktemp("model"), 0, model=llama)
    model.answer = model.greedy("Hello", 8)
    items = (item for item in request.session.items if item.module is request.module)
    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        yield {
            scenario: pool.submit(scenario, model, tmp_path_factory.mktemp(scenario.__name__))
            for scenario in [item.callspec.params["scenario"] for item in items]
        }


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_survivor_ends_within_a_minute_and_names_the_loss(outcomes, scenario):
    outcomes[scenario].result()
