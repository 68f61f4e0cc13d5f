"""Everything in `released_names.py` still works.

Two kinds of names are held where their set-up is: the keys of vLLM's extra config in
tests/integration/vllm, and huggingface_hub's variables in tests/loader/sources.
"""

import functools
import importlib
import importlib.util
import inspect
import json
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import released_names as released
import torch
import typer.main
from prometheus_client.parser import text_string_to_metric_families

import shardload
from adapter_support import train
from server_support import ADMIN_KEY, API_KEY, Server, TextModel
from shardload import CheckpointError, ParallelGroup
from shardload.cli.app import build_app
from support import cli


def find(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def assert_has_keys(value, paths):
    for path in paths.split():
        found = [value]
        for key in path.split("."):
            items = [i for each in found for i in (each if isinstance(each, list) else [each])]
            assert items and all(key == "*" or key in item for item in items), path
            found = [v for item in items for v in (item.values() if key == "*" else [item[key]])]


@pytest.mark.parametrize(
    ("module", "call"), [(m, call) for m, calls in released.CALLS.items() for call in calls]
)
def test_calls_keep_their_arguments_with_their_places_and_defaults(module, call):
    name, _, arguments = call.partition("(")
    old = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters
    new = inspect.signature(find(module, name)).parameters
    for place, was in enumerate(old.values()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            assert was.kind in [now.kind for now in new.values()]
            continue
        now = new[was.name]
        assert now.kind in (was.kind, was.POSITIONAL_OR_KEYWORD)
        assert was.kind is was.KEYWORD_ONLY or list(new).index(was.name) == place
        assert was.default is was.empty or now.default == was.default
    for now in new.values():
        if now.name not in old and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD):
            assert now.default is not now.empty, f"{now.name} is new and required"


def test_names_are_importable_and_exported():
    for module in {*released.CALLS, *released.OTHER_NAMES}:
        calls = [call.partition("(")[0] for call in released.CALLS.get(module, ())]
        for name in (*calls, *released.OTHER_NAMES.get(module, ())):
            assert callable(find(module, name))
            if module in ("shardload", "shardload.parallel"):
                assert name.partition(".")[0] in find(module, "__all__")


def test_layers_take_a_placement_and_load_in_a_loop_of_your_own():
    placement = dict(zip(released.PLACEMENT, (ParallelGroup(1, 2), torch.half, "cpu"), strict=True))
    layer = find("shardload.parallel", "MergedColumnParallelLinear")(1, [2, 2], **placement)
    for shard_id in (0, 1):
        layer.weight.weight_loader(layer.weight, torch.tensor([[9.0], [shard_id]]), shard_id)
    assert layer.weight.dtype == torch.half and layer.weight.tolist() == [[0], [1]]


def test_calls_take_the_keywords_of_a_source_and_their_results_keep_their_attributes(llama):
    keywords = released.OPEN_KEYWORDS
    checkpoint = shardload.open_checkpoint(llama, **keywords)
    assert (checkpoint.source, checkpoint.config["model_type"]) == (str(llama), "llama")
    rows = checkpoint["lm_head.weight"].narrow(0, 0, 2)
    assert (rows.shape, rows.dtype) == (rows.read().shape, torch.float32)

    model = shardload.from_pretrained(llama, device="cpu", **keywords)
    stage = functools.partial(find("shardload.loader.reload", "stage_reload"), **keywords)
    stage(model, llama).discard()
    for report in (
        model.load_report,
        shardload.load_model(model, llama, **keywords),
        shardload.reload(model, llama, **keywords),
        stage(model, llama).commit(),
    ):
        assert isinstance(report, shardload.LoadReport)
        assert all(hasattr(report, name) for name in released.REPORT_ATTRIBUTES.split())
    result = shardload.generate(model, [1, 2], max_tokens=1)
    assert (len(result.token_ids), len(result.logprobs), result.finish_reason) == (1, 1, "length")
    with pytest.raises(CheckpointError) as refusal:
        shardload.load_model(model, llama, ignore=["model.norm"])
    assert "model.norm.weight" in refusal.value.problems[0]


@pytest.mark.parametrize("verb", released.FLAGS)
def test_verbs_keep_their_flags_and_defaults(verb):
    parameters = typer.main.get_command(build_app()).commands[verb].params
    defaults = {flag: str(parameter.default) for parameter in parameters for flag in parameter.opts}
    for flag, _, default in (word.partition("=") for word in released.FLAGS[verb].split()):
        assert flag in defaults and default in ("", defaults[flag]), flag


@pytest.mark.parametrize("verb", released.JSON_KEYS)
def test_verbs_keep_their_json_keys(verb, llama, llama_reference, tmp_path):
    (llama / "pytorch_model.bin").touch()  # It is ignored, so there is a note.
    if verb == "merge":
        train(llama_reference, tmp_path / "lora")
    arguments = {
        "convert": [llama, "--output", tmp_path / "out"],
        "doctor": ["--device=cpu"],
        "generate": [llama, "--device=cpu", "--token-ids=1,2", "--max-tokens=1"],
        "load": [llama, "--device=cpu"],
        "merge": [llama, "--adapter", tmp_path / "lora", "--output", tmp_path / "out"],
    }
    done = cli(verb, *arguments.get(verb, [llama]), "--json")
    assert done.returncode == 0, done.stderr
    assert_has_keys(json.loads(done.stdout), released.JSON_KEYS[verb])


def test_the_server_keeps_its_routes_fields_metrics_and_keys(tmp_path):
    folder = TextModel(tmp_path / "model", seed=0).folder
    arguments = ["-m", "shardload", "serve", folder, "--device=cpu", "--name=tiny"]
    keys = {"SHARDLOAD_API_KEY": API_KEY, "SHARDLOAD_ADMIN_KEY": ADMIN_KEY}
    with Server([*arguments, "--port=0", "--json"], tmp_path / "log", **keys) as server:
        for route, (body, paths) in released.ROUTES.items():
            status, answer = server.http(route, body, ADMIN_KEY if "admin" in route else API_KEY)
            assert status == 200, answer
            assert_has_keys(answer, paths)
            assert server.http(route, body)[0] == (200 if route == "/health" else 401)
        families = text_string_to_metric_families(server.http("/metrics")[1])
    labels = {sample.name: list(sample.labels) for family in families for sample in family.samples}
    assert {name: labels.get(f"shardload_{name}") for name in released.METRICS} == released.METRICS


@pytest.mark.parametrize("path", ["map", "read"])
def test_the_read_path_can_be_forced(llama, monkeypatch, path):
    monkeypatch.setenv("SHARDLOAD_READ_PATH", path)
    assert path in shardload.from_pretrained(llama, device="cpu").load_report.backends["read path"]


def test_the_ring_can_be_sized(monkeypatch):
    from shardload.loader.system.devices import ring_bytes

    monkeypatch.setenv("SHARDLOAD_RING_MIB", "8")
    assert ring_bytes() == 8 << 20


def test_the_package_keeps_its_extras_and_entry_points():
    package = metadata.distribution("shardload")
    assert set(package.metadata.get_all("Provides-Extra")) >= released.EXTRAS
    points = {point.group: point for point in package.entry_points if point.name == "shardload"}
    assert all(callable(points[g].load()) for g in ("console_scripts", "vllm.general_plugins"))


def test_make_targets_and_benchmarks_exist():
    for target in released.MAKE_TARGETS.split():
        done = subprocess.run(["make", "--question", target], cwd=Path(__file__).parents[2])
        assert done.returncode == 1, target  # It has work to do. An unknown target gives 2.
    for name in released.BENCHMARKS.split():
        assert importlib.util.find_spec(f"benchmarks.{name}"), name
