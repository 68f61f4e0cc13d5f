"""Jobs on several hosts, of which one is cut off or dies. All timeouts are the defaults."""

import json
import shlex

import pytest
from namespaces import Network

from doc_blocks import doc_blocks

STORE_LOST = "rank 1 lost its connection to the ranks' store at '{}', so rank 0 or its launcher"
SLURM = """
scontrol() { printf 'node0\\nnode1\\n'; }
srun() { shift 4; "$@"; }
"""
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


def start_with_no_launcher(hosts, script):
    """Rank 0 then holds the store. Its own host takes its name for loopback."""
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


def cut_a_load_apart(script, model, folder):
    """Returns the logs. `script` is the number of one on the page about Slurm."""
    script = doc_blocks("internals/ranks.md", "Slurm", "bash")[script][1]
    script = script.replace("-per-node 8", "-per-node 1").replace(
        "/models/llama", "s3://models/base"
    )
    with Network(2, folder) as hosts:
        for number, host in enumerate(hosts):
            host.add_slow_bucket(model.folder)
            task = {"SLURM_NODEID": number, "SLURM_PROCID": number, "SLURM_LOCALID": 0}
            host.start(SLURM + script, SLURM_NTASKS=2, **task)
        for host in hosts:
            host.wait_for(host.fetching.exists)
        cut = hosts[0].cut()
        first, second = (host.failure_within_a_minute_of(cut) for host in hosts)
    assert_silent(first, 1)
    assert "error: " + STORE_LOST.format("node0") in second
    return first + second


def a_load_under_torchrun_whose_hosts_are_cut_apart(model, folder):
    assert "frame #" not in cut_a_load_apart(0, model, folder)


def a_load_with_no_launcher_whose_hosts_are_cut_apart(model, folder):
    logs = cut_a_load_apart(1, model, folder)
    assert "Traceback" not in logs and "frame #" not in logs


def a_server_that_loses_one_host_of_three(model, folder):
    with Network(3, folder) as (first, second, third):
        start_with_no_launcher((first, second, third), f"shardload serve {model.folder}")
        first.wait_for_line("Serving")
        first.run(f"python -c {shlex.quote(ASK)}; sleep 1")
        cut = second.cut()
        second.power_off()
        for survivor in (first, third):
            assert_silent(survivor.failure_within_a_minute_of(cut), 1)


def a_script_that_is_cut_off_before_its_load(model, folder):
    with Network(2, folder) as hosts:
        go = folder / "go"
        start_with_no_launcher(hosts, f"python -c {shlex.quote(LATE_LOAD)} {model.folder} {go}")
        for host in hosts:
            host.wait_for_line("met")
        cut = hosts[1].cut()
        go.touch()
        first, second = (host.failure_within_a_minute_of(cut) for host in hosts)
        assert "rank 1 is gone: its process has ended, or its host cannot be reached" in first
        assert STORE_LOST.format("node0") in second


SCENARIOS = (
    a_server_whose_hosts_are_cut_apart,
    a_load_under_torchrun_whose_hosts_are_cut_apart,
    a_load_with_no_launcher_whose_hosts_are_cut_apart,
    a_server_that_loses_one_host_of_three,
    a_script_that_is_cut_off_before_its_load,
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_survivor_ends_within_a_minute_and_names_the_loss(outcomes, scenario):
    outcomes[scenario].result()
