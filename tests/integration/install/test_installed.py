"""The main job, installed outside the checkout. `make test-install` runs this."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import DEMO_MODEL

ROOT = Path(__file__).parents[3]


def wheel_from_sdist(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.hub
@pytest.mark.parametrize(
    "package", [wheel_from_sdist, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git URL"]
)
def test_an_installed_copy_generates_on_two_ranks(tmp_path, package):
    venv.create(environment := tmp_path / "venv")
    python = environment / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, package(tmp_path / "dist")], check=True)
    # The dependencies are borrowed. Python does not follow their .pth files to the checkout.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = [python, "-c", "import shardload.loader.load as module; print(module.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(environment))
    command = [environment / "bin" / "shardload", "generate", DEMO_MODEL, "--tp=2", "--json"]
    command += ["--device=cpu", "--prompt", "What is the capital of France?"]
    assert "Paris" in json.loads(subprocess.check_output(command, cwd=tmp_path))["text"]
