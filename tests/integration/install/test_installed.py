"""The wheels of `make wheel`, installed outside the checkout. `make test-install` runs this."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml

from doc_blocks import doc_blocks
from server_support import ADMIN_KEY, Server, TextModel
from support import DEMO_MODEL

ROOT = Path(__file__).parents[3]
PAGE = "guides/deployment.md"
UV = [sys.executable, "-m", "uv", "--quiet", "pip"]


def wheel(tag):
    (found,) = ROOT.glob(f"dist/shardload-*-{tag}-manylinux_2_28_x86_64.whl")
    return found


def environment(python, folder, *options):
    subprocess.run([python, "-m", "venv", "--without-pip", *options, folder], check=True)
    return folder / "bin" / "python"


def borrowing(folder, *package):
    """Python 3.11, with our dependencies. It does not follow their .pth files to the checkout."""
    python = environment(sys.executable, folder)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, *package], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return borrowing(tmp_path_factory.mktemp("older"), wheel("cp311-cp311"))


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """Python 3.12 with torch, after the Dockerfile's line. No compiler is on its path."""
    base = ROOT / "build/conda/torch3.12/bin/python"
    python = environment(base, tmp_path_factory.mktemp("container"), "--system-site-packages")
    ((_, dockerfile),) = doc_blocks(PAGE, "A container", "dockerfile")
    line = re.search(r"(?m)^RUN (pip .*)", dockerfile)[1].replace("/wheels", str(ROOT / "dist"))
    command = f"python -m {line} --quiet --no-compile --only-binary :all:"
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": str(python.parent)})
    return python


@pytest.mark.hub
@pytest.mark.parametrize("installed", ["older", "container"])
def test_an_installed_wheel_generates_on_two_ranks(request, tmp_path, installed):
    python = request.getfixturevalue(installed)
    where = [python, "-c", "import shardload._engine as module; print(module.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(
        str(python.parents[1])
    )
    command = [python.with_name("shardload"), "generate", DEMO_MODEL, "--tp=2", "--json"]
    command += ["--device=cpu", "--prompt", "What is the capital of France?"]
    assert "Paris" in json.loads(subprocess.check_output(command, cwd=tmp_path))["text"]


@pytest.mark.parametrize("tag", ["cp311-cp311", "cp312-abi3"])
def test_a_wheel_has_one_engine_that_names_no_folder_of_the_build(tag):
    with zipfile.ZipFile(wheel(tag)) as files:
        (engine,) = (name for name in files.namelist() if name.endswith(".so"))
        assert b"build/conda/compiler/lib\0" not in files.read(engine)


def test_a_git_url_brings_the_wheels_python_files(tmp_path):
    """They come through links. The engine is left out, since the wheels have built it."""
    no_engine = ["-C", "wheel.cmake=false", "-C", "wheel.py-api=py3"]
    borrowing(tmp_path, f"git+{ROOT.as_uri()}", "--no-compile", *no_engine)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    installed = {str(path.relative_to(packages)) for path in packages.glob("shardload/**/*.py")}
    with zipfile.ZipFile(wheel("cp312-abi3")) as files:
        assert installed == {name for name in files.namelist() if name.endswith(".py")}


def test_the_wheel_resolves_with_each_engines_own_pins(tmp_path):
    """From metadata alone. Mirrors often lack SGLang's native packages, which we do not share."""
    native = "sgl-deep-ep sgl-deep-gemm sgl-fa3 sgl-flash-mla sgl-deepseek-recipe sglang-kernel"
    (tmp_path / "left-out").write_text("\n".join([*native.split(), "tml-renderers"]))
    command = [*UV, "compile", "--no-build", "--excludes", tmp_path / "left-out"]
    command += ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39"]
    running = {}
    for engine in ("vllm==0.35.0", "vllm==0.36.0", "sglang==1.0.1"):
        (tmp_path / engine).write_text(f"{engine}\nshardload[all] @ {wheel('cp312-abi3').as_uri()}")
        running[engine] = subprocess.Popen([*command, tmp_path / engine], stdout=subprocess.PIPE)
    results = {engine: process.communicate()[0].decode() for engine, process in running.items()}
    for engine, pins in results.items():
        assert engine in pins and "shardload @" in pins


def test_the_manifest_serves_and_a_restart_keeps_a_rollout(container, store, tmp_path):
    ((_, manifest),) = doc_blocks(PAGE, "Kubernetes", "yaml")
    pod = yaml.safe_load(manifest)["spec"]["template"]["spec"]
    (fetch,), (serve,) = pod["initContainers"], pod["containers"]
    stated = {each["name"]: each["value"] for each in serve["env"]}
    assert stated["SHARDLOAD_CACHE"] == serve["volumeMounts"][0]["mountPath"]
    variables = {"SHARDLOAD_CACHE": str(tmp_path / "cache"), "SHARDLOAD_ADMIN_KEY": ADMIN_KEY}
    old, new = (TextModel(tmp_path / f"step-{seed}", seed) for seed in (0, 1))
    for model in old, new:
        store.push(model.folder.name, model.folder)

    def arguments(part, model):
        here = {"$(MODEL)": store.address("s3", model.folder.name), "0.0.0.0": "127.0.0.1"}
        return ["-m", "shardload", *((here | {"8000": "0"}).get(a, a) for a in part["args"])]

    def start(model):
        subprocess.run(
            [container, *arguments(fetch, model)], check=True, env=os.environ | variables
        )
        # The launcher puts our own Python before the arguments, and this drops it.
        within = ["sh", "-c", 'shift; exec "$0" "$@"', str(container)]
        command = [*arguments(serve, model), "--json", "--device=cpu"]
        return Server(command, tmp_path / "log", within, **variables)

    with start(old) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http(serve[probe]["httpGet"]["path"])[0] == 200
        before = server.complete("a", 8)
        assert server.reload(source=store.address("s3", new.folder.name))[0] == 200
        reloaded = server.complete("a", 8)
    with start(new) as server:
        restarted = server.complete("a", 8)
    assert before.choices[0].text == old.greedy("a", 8)
    assert reloaded.choices[0].text == restarted.choices[0].text == new.greedy("a", 8)
    assert reloaded.system_fingerprint == restarted.system_fingerprint != before.system_fingerprint
