"""Runs of the command line, as forks of a process that has imported torch and nothing has used."""

import multiprocessing
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import shardload

SECONDS = 120

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "torch.distributed.run",
        "transformers.modeling_utils",
        "transformers.models.auto.tokenization_auto",
        "transformers.tokenization_utils_tokenizers",
        "shardload.parallel.pretrained",
        "shardload.serving.server.run",
    ]
)


class Run:
    """A `with` block. The first one fixes the environment of all."""

    def __init__(self, launcher, arguments, folder):
        self._paths = folder / "stdout", folder / "stderr"
        for path in self._paths:
            path.touch()
        self.process = _FORKS.Process(target=_main, args=(launcher, arguments, self._paths))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.is_alive():
            root = psutil.Process(self.process.pid)
            for member in (*root.children(recursive=True), root):
                with suppress(psutil.NoSuchProcess):
                    member.kill()

    @property
    def stdout(self):
        return self._paths[0].read_text()

    @property
    def stderr(self):
        return self._paths[1].read_text()

    def wait(self):
        self.process.join(SECONDS)
        assert not self.process.is_alive(), f"it hangs: {self.stderr}"
        return self.process.exitcode


def _main(launcher, arguments, paths):
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    script = str(Path(shardload.__file__).with_name("__main__.py"))
    if launcher == "torchrun":
        from torch.distributed.run import main

        flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        flags.append("--shutdown-timeout=1")  # A forked rank that has ended waits for the agent.
        main([*flags, "--start-method=fork", "--run-path", script, *arguments])
    else:
        sys.argv = [script, *arguments, *["--tp=2"] * (launcher == "--tp")]
        runpy.run_path(script, run_name="__main__")
