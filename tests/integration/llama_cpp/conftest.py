import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """Runs probe.c, which is built against the installed llama.cpp."""
    root = Path(os.environ["LLAMA_CPP_BIN"]).resolve().parent
    program = tmp_path_factory.mktemp("probe") / "probe"
    linking = [f"-L{root}/lib", "-lllama", f"-Wl,-rpath,{root}/lib,--allow-shlib-undefined"]
    source = Path(__file__).with_name("probe.c")
    subprocess.run(["cc", source, "-o", program, f"-I{root}/include", *linking], check=True)

    def run(*arguments):
        command = [program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
