"""Every verb, with every kind of source, under every launcher. `make test-matrix` runs this."""

import json
import pkgutil
import shutil
import urllib.request
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from matrix_runs import Run
from safetensors.torch import load_file

from adapter_support import train
from mock_hub import MockHub
from mock_store import MockStore, use_environment
from server_support import TextModel, wait_until
from shardload.cli import verbs

PROMPT, COUNT = "Hello", 6
SOURCES = ("folder", "hub", "hf", "s3", "gs", "az", "web")
RANKS = {"alone": 1, "--tp": 2, "torchrun": 2}
WITH_TP = ("generate", "load", "plan", "serve")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A model and an adapter in every kind of source, and what transformers and peft give."""
    root = tmp_path_factory.mktemp("matrix")
    model = TextModel(root / "model", seed=0)
    merged = train(model.model, root / "lora").merge_and_unload().state_dict()
    with (
        closing(MockHub()) as hub,
        closing(MockStore()) as store,
        pytest.MonkeyPatch.context() as patch,
    ):
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(root / "home"),
            "HF_HUB_CACHE": str(root / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "OMP_NUM_THREADS": "1",
        }
        use_environment(store.environment() | variables, patch)
        for name in ("model", "lora"):
            hub.push(f"someone/{name}", root / name)
            store.push(name, root / name)
        places = {"folder": f"{root}/", "hub": "someone/", "hf": "hf://someone/"}
        places |= {scheme: store.address(scheme, "") for scheme in ("s3", "gs", "az")}
        places["web"] = store.address("http", "")
        weights = load_file(model.folder / "model.safetensors")
        yield SimpleNamespace(
            model=model, weights=weights, merged=merged, places=places, cache=root / "cache"
        )


def result_of(run):
    """Scripts parse the output, so several ranks must give one."""
    assert run.wait() == 0, run.stderr
    return json.loads(run.stdout)


def check_convert(run, world, ranks, output):
    result_of(run)
    torch.testing.assert_close(
        load_file(output / "model.safetensors"), world.weights, atol=0, rtol=0
    )
    assert (output / "tokenizer.json").exists()


def check_generate(run, world, ranks, output):
    assert result_of(run)["token_ids"] == world.model.tokens(PROMPT, COUNT)


def check_inspect(run, world, ranks, output):
    shapes = {name: tensor["shape"] for name, tensor in result_of(run)["tensors"].items()}
    assert shapes == {name: list(tensor.shape) for name, tensor in world.weights.items()}


def check_load(run, world, ranks, output):
    assert_shared(result_of(run)["ranks"], world, ranks)


def check_merge(run, world, ranks, output):
    result_of(run)
    torch.testing.assert_close(load_file(output / "model.safetensors"), dict(world.merged))


def check_plan(run, world, ranks, output):
    result = result_of(run)
    assert not result["missing"] and not result["unexpected"]
    assert_shared(result["ranks"], world, result["tp"])


def check_serve(run, world, ranks, output):
    wait_until(lambda: run.stdout.endswith("\n") or not run.process.is_alive())
    assert run.stdout, run.stderr
    body = json.dumps({"prompt": PROMPT, "max_tokens": COUNT, "temperature": 0}).encode()
    url = f"{json.loads(run.stdout)['url']}/v1/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as answer:
        assert json.load(answer)["choices"][0]["text"] == world.model.greedy(PROMPT, COUNT)
    run.process.terminate()
    assert (run.wait() == 0) == (ranks == 1)  # A launcher reports the signal.


def check_verify(run, world, ranks, output):
    result = result_of(run)
    assert result["ok"] and result["tensors_scanned"] == len(world.weights)


def assert_shared(reports, world, ranks):
    whole = sum(tensor.nbytes for tensor in world.weights.values())
    held = [report["bytes_held"] for report in reports]
    assert len(held) == ranks and sum(held) >= whole and (ranks == 1 or max(held) < whole)


VERBS = {
    "convert": (check_convert, "--output={output}"),
    "generate": (check_generate, f"--device=cpu --prompt={PROMPT} --raw --max-tokens={COUNT}"),
    "inspect": (check_inspect, ""),
    "load": (check_load, "--device=cpu"),
    "merge": (check_merge, "--adapter={place}lora --output={output}"),
    "plan": (check_plan, ""),
    "serve": (check_serve, "--device=cpu --port=0 --cache-tokens=256 --max-context=128"),
    "verify": (check_verify, ""),
}


def test_the_table_has_every_verb_that_takes_any_source():
    """`fetch` is only for stores, and the tests of the cache have it."""
    names = {verb.name for verb in pkgutil.iter_modules(verbs.__path__)}
    assert names == {*VERBS, "doctor", "fetch"}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("verb", "launcher"),
    [(v, each) for v in VERBS for each in RANKS if each != "--tp" or v in WITH_TP],
)
def test_a_verb(world, tmp_path, verb, launcher, source):
    shutil.rmtree(world.cache, ignore_errors=True)
    (check, flags), place, output = VERBS[verb], world.places[source], tmp_path / "out"
    flags = [flag.format(place=place, output=output) for flag in flags.split()]
    with Run(launcher, [verb, f"{place}model", "--json", *flags], tmp_path) as run:
        check(run, world, RANKS[launcher], output)


@pytest.mark.parametrize("source", SOURCES)
def test_forked_ranks_take_their_config_from_any_source(world, tmp_path, source):
    weights = shutil.copy(world.model.folder / "model.safetensors", tmp_path)
    arguments = ["generate", weights, f"--config={world.places[source]}model", "--json"]
    with Run("--tp", [*arguments, *VERBS["generate"][1].split()], tmp_path) as run:
        check_generate(run, world, 2, None)
