import json
import math
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
import torch
from benchmarks import checkpoints, report
from benchmarks.case import ROOT, Case, Contender, Files, Options, Target
from benchmarks.cases import CASES
from benchmarks.run import RunFailed, in_forks
from benchmarks.runner import Hosts, check_values, run_case, take_turns
from benchmarks.slices import digest

PUBLISHED = json.loads(report.PAGE.with_suffix(".json").read_text())["cases"]
NOTHING = Files("nothing", checkpoints.DENSE, lambda folder, _: (folder / "file").write_text("x"))


def test_the_tables_of_the_page_are_those_of_its_json():
    page = report.PAGE.read_text()
    assert report.with_tables(page, PUBLISHED) == page
    for name, record in PUBLISHED.items():
        assert record["results"].keys() <= {each.name for each in CASES[name].contenders}
        without = {other: each for other, each in PUBLISHED.items() if other != name}
        assert report.with_tables(page, without) != page, f"no table shows {name}"


def test_targets_name_contenders_of_their_case():
    for case in CASES.values():
        names = {each.name for each in case.contenders}
        assert len(names) == len(case.contenders)
        for target in case.targets:
            assert {target.contender, target.reference or target.contender} <= names, case.name
            assert target.figure in report.FIGURES, case.name


def test_publishing_replaces_only_the_cases_that_ran(tmp_path):
    for suffix in (".md", ".json"):
        shutil.copy(report.PAGE.with_suffix(suffix), tmp_path)
    page, name = tmp_path / report.PAGE.name, "general_path, 2 real ranks"
    new = PUBLISHED[name] | {"results": {"shardload": {"seconds": 987.654}}, "commit": "abc1234"}
    others = {"first token, warm": {"failed": "it died"}, "first token, cold": {"skipped": "late"}}
    report.publish({name: new} | others, list(CASES), page)
    assert json.loads(page.with_suffix(".json").read_text())["cases"] == PUBLISHED | {name: new}
    assert "| shardload | 987.654 s |" in page.read_text()
    assert re.search("Measured at .*abc1234", page.read_text())


def test_a_case_that_no_table_names_is_shown_once():
    results = {"plain": {"seconds": 2}, "new": {"seconds": 3, "small_seconds": 0.125}}
    targets = check_values([Target("plain", contender="new")], results)
    record = PUBLISHED["first token, warm"] | {"results": results, "targets": targets}
    page = report.with_tables(report.PAGE.read_text(), PUBLISHED | {"unheard of": record})
    assert page.count("| unheard of | plain | 2.000 s |") == 1
    assert "| new | 3.000 s | 0.125 s |  |  | 1.50 of plain |" in page


def test_some_cases_from_the_command_line(tmp_path):
    cold, ring = "load, dense, 2 real ranks, cold", "ring, dense, one rank of TP 8, warm"
    command = [sys.executable, "-m", "benchmarks", "--small", "--repeats=1", "--no-peers"]
    command += ["--cases", f"^({cold}|{ring}|gpu, dense)$", "--folder", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert "no GPU" in cases["gpu, dense"]["skipped"]
    assert cases[cold]["same_values"] == ["shardload", "plain loop", "tuned loop"]
    (target,), results = cases[ring]["targets"], cases[ring]["results"]
    share = results["shardload"]["rate"] / results["memcpy"]["rate"]
    assert target["value"] == pytest.approx(share, abs=1e-4)
    assert target["met"] == (share >= 0.6)


def returning(value):
    def load(run):
        with run.timed():
            pass
        return [torch.full((2, 4), value)]

    return load


def record_of(tmp_path, *contenders):
    case = Case("a case", NOTHING, contenders, spare=None, warm_up=False)
    return run_case(case, contenders, Options(tmp_path, True, None, "cpu"), Hosts(), 1, math.inf)


def test_different_values_fail_a_case(tmp_path):
    record = record_of(tmp_path, Contender("a", returning(1)), Contender("b", returning(2)))
    assert "different values" in record["failed"]
    assert "results" not in record


@pytest.mark.parametrize("peer", [False, True])
def test_a_contender_that_dies_costs_only_itself(tmp_path, peer):
    dying = Contender("dying", lambda run: os._exit(1), peer=peer)
    record = record_of(tmp_path, dying, Contender("sound", returning(1)))
    assert record["failures"] == {"dying": "its process died"}
    assert list(record["results"]) == ["sound"]
    assert ("failed" in record) != peer


def test_a_rank_that_fails_ends_those_that_wait_for_it():
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        in_forks([lambda: time.sleep(600), lambda: 1 / 0])


def test_turns():
    seconds, order = {"ours": 1, "slow": 3, "reference": 3, "tuned": 1}, []

    def run(contender, setting, wants_checksum):
        order.append(f"{contender.name}{setting or ''}")
        return {"seconds": seconds[contender.name] / (setting or 1)}

    contenders = [Contender("ours", None), Contender("tuned", None, settings=(1, 4, 2))]
    contenders += [Contender(name, None, peer=True) for name in ("slow", "reference")]
    case = Case("a case", NOTHING, contenders, [Target("reference", 1, contender="ours")])
    take_turns(case, contenders, run, 2, math.inf)
    assert " ".join(order) == "ours tuned1 tuned4 tuned2 slow reference ours tuned4 reference"


def test_the_checksum_ignores_grouping_but_no_value_or_place_in_a_row():
    rows = torch.randn(6, 10, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert digest([rows]) == digest([rows[4:], rows[:4].reshape(2, 2, 10)])
    assert digest([rows]) != digest([rows.roll(4, 1)])
    for column in range(10):
        changed = rows.clone()
        changed[3, column] *= -1
        assert digest([changed]) != digest([rows])
