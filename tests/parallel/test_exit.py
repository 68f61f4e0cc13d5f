"""How the ranks of a script end. The scripts are in exit_scripts.py."""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardload import ParallelGroup
from shardload.parallel import world


@pytest.fixture(scope="module")
def ending(llama_original, tmp_path_factory):
    """For a script: its ranks' exit statuses, and what rank 0 saw just before Python shut down."""
    folder, scripts = tmp_path_factory.mktemp("exit"), Path(__file__).with_name("exit_scripts.py")
    command = [sys.executable, scripts, llama_original, folder]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    statuses = json.loads(output)
    return lambda name: (statuses[name], json.loads((folder / f"{name}-0").read_text()))


@pytest.mark.parametrize("script", ["no_clean_up", "destroys_our_world"])
def test_a_model_in_a_global_keeps_no_gloo_worker_alive(ending, script):
    statuses, facts = ending(script)
    assert statuses == [0, 0]
    assert facts["workers before"] > 0 and facts["workers"] == 0


@pytest.mark.parametrize(
    "script", ["keeps_our_world", "starts_its_own_world", "starts_and_destroys_its_own_world"]
)
def test_workers_that_the_script_keeps_alive_are_idle_when_python_shuts_down(ending, script):
    statuses, facts = ending(script)
    assert statuses == [0, 0] and facts["worker"] == "done"


@pytest.mark.parametrize(
    ("script", "status"), [("one_raises", 1), ("one_exits", 3), ("one_has_bad_input", 1)]
)
def test_a_failing_rank_leaves_while_the_other_waits_in_a_collective(ending, script, status):
    assert ending(script)[0] == [1, status]


def test_a_collective_times_out_where_a_load_goes_on_waiting(ending):
    statuses, facts = ending("one_is_late")
    assert statuses == [0, 0] and "Timed out waiting 50ms" in facts["collective"]


@pytest.mark.parametrize(("crashed", "calls"), [(False, ["sync", "abort"]), (True, ["abort"])])
def test_only_a_rank_that_has_not_crashed_finishes_its_gpu_work(monkeypatch, crashed, calls):
    started, made = mock.Mock(), []
    monkeypatch.setattr(world.dist, "group", mock.Mock(WORLD=started))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: made.append("sync"))
    monkeypatch.setattr(world, "abort_world", lambda: made.append("abort"))
    monkeypatch.setattr(sys, "last_value", OSError(), raising=False)
    if not crashed:
        monkeypatch.delattr(sys, "last_value")
    world._leave_world(weakref.ref(started), torch.device("cuda", 0), lambda _: None)
    assert made == calls


def test_groups_are_values():
    ours, another = object(), object()
    assert ParallelGroup(1, 2, ours).process_group is ours
    assert len({ParallelGroup(1, 2, group) for group in (ours, ours, another, None)}) == 3
