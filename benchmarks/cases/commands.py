"""Whole commands: the import, starting ranks, the first token, `plan`, `convert` and `merge`."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from safetensors.torch import save_file

import shardload
from benchmarks import checkpoints, machine
from benchmarks.case import OURS, TINY, Case, Contender, Files, Target
from benchmarks.cases.common import DENSE, LORA, SHORT, WITH_TRANSFORMERS, timed
from benchmarks.cases.formats import TORCH_FILE
from benchmarks.run import Run

_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
_TORCHRUN += ["--nproc-per-node=2"]
_GENERATE = ["-m", "shardload", "generate", "SOURCE", "--token-ids=1,2,3,4", "--max-tokens=1"]
_WITH_TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], tp_plan="auto")
with torch.no_grad():
    token = model(torch.tensor([[1, 2, 3, 4]])).logits[0, -1].argmax()
if torch.distributed.get_rank() == 0:
    print(int(token), flush=True)
"""
_COUNT_MODULES = """
import sys, shardload
shardload.from_pretrained(sys.argv[1], device="cpu")
print(sum(name.partition(".")[0] == "shardload" for name in sys.modules))
"""


def python(name: str, *arguments: str, number: str = "", **fields: object) -> Contender:
    """A new interpreter, timed until it ends. SOURCE, OTHER and OUTPUT stand for paths.

    Where it prints a line that is one number, `number` says what that is: the "token", at which
    the clock stops, or a figure.
    """

    def run_it(run: Run) -> None:
        command = ["timeout", "--foreground", str(run.case.timeout - 10), sys.executable]
        paths = {"SOURCE": run.source, "OUTPUT": run.scratch / "out"}
        paths |= dict(zip(["OTHER"], run.others, strict=False))
        command += [paths.get(word, word) for word in arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        os.environ["CUDA_VISIBLE_DEVICES"], log, found = "", [], {}
        with run.timed():
            start = time.perf_counter()
            with subprocess.Popen(command, **pipes) as job:
                for line in job.stdout:
                    log.append(line)
                    if number and not found and re.fullmatch(r"\d+\n", line):
                        seconds = {"seconds": time.perf_counter() - start}
                        found = seconds if number == "token" else {number: int(line)}
        if not found if number else job.returncode:
            raise RuntimeError(f"it ended with {job.returncode}:\n{''.join(log[-20:])}")
        run.figures |= found
        del run.figures["extra_bytes"]  # That is the fork's, and not the command's.

    return Contender(name, run_it, **fields)


def command_line(*arguments: object) -> None:
    """`shardload` in this process, which has its imports."""
    from shardload.cli import main

    argv = mock.patch("sys.argv", ["shardload", *map(str, arguments)])
    try:
        with argv, contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            main()
    except SystemExit as end:
        if end.code:
            raise RuntimeError(f"shardload {arguments[0]} ended with {end.code}") from None


def convert(run: Run) -> None:
    command_line("convert", run.source, "--output", run.scratch / "out")


def resave(run: Run) -> None:
    save_file(torch.load(run.source), run.scratch / "out")
    machine.sync([run.scratch / "out"])


def copy_and_sync(run: Run) -> None:
    files = [run.source] if run.source.is_file() else machine.files_in(run.source)
    machine.sync([shutil.copy(file, run.scratch) for file in files])


def merge_with_shardload(run: Run) -> None:
    command_line("merge", run.source, "--adapter", run.others[0], "--output", run.scratch / "out")


def merge_with_peft(run: Run) -> None:
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(run.source), run.others[0])
    model.merge_and_unload().save_pretrained(run.scratch / "out")
    machine.sync(list((run.scratch / "out").iterdir()))


def merge_and_check(run: Run, merge: Callable[[Run], None]) -> None:
    """peft rounds the change to bfloat16 before it adds it, so no checksum can compare the two."""
    with run.timed():
        merge(run)
    base, merged = map(shardload.open_checkpoint, (run.source, run.scratch / "out"))
    factors = shardload.open_checkpoint(run.others[0] / "adapter_model.safetensors")
    if merged.keys() != base.keys():
        raise AssertionError("the output has other keys than the base")
    for name in (name for name in base if ".layers.0." in name and checkpoints.is_linear(name)):
        module = f"base_model.model.{name.removesuffix('.weight')}"
        a, b = (factors[f"{module}.lora_{factor}.weight"].read().float() for factor in "AB")
        expected = base[name].read().float() + 2 * b @ a
        torch.testing.assert_close(merged[name].read().float(), expected, rtol=2**-7, atol=2**-12)


def merging(name: str, merge: Callable[[Run], None], **fields: object) -> Contender:
    return Contender(name, partial(merge_and_check, merge=merge), others=[LORA], **fields)


def first_token(state: str) -> Case:
    theirs = ["--no-python", sys.executable, "-c", _WITH_TRANSFORMERS, "SOURCE"]
    contenders = [
        python(OURS, *_TORCHRUN, *_GENERATE, number="token"),
        python("transformers", *_TORCHRUN, *theirs, number="token", peer=True),
    ]
    target = Target("transformers", at_most=1 / 1.5)
    return command(f"first token, {state}", DENSE, contenders, [target], state=state)


command = partial(Case, spare=None, warm_up=False)
SMALLEST = Files("dense", checkpoints.DENSE | TINY)
TORCH = python("import torch", "-c", "import torch")
RESAVE = Contender("torch.load, save_file", timed(resave), peer=True)
PEFT = merging("peft", merge_with_peft, needs=["peft"], host=WITH_TRANSFORMERS, peer=True)
LITTLE_MEMORY = Target(None, at_most=128e6, figure="extra_bytes")
COPY = Contender("copy and sync", timed(copy_and_sync))

CASES = [
    # The round that is not counted fills the page cache and Python's bytecode cache.
    command(
        "start, import and launch",
        SMALLEST,
        [
            python("import shardload", "-c", "import shardload"),
            python("a plain load", "-c", _COUNT_MODULES, "SOURCE", number="modules"),
            python("generate --tp 2", *_GENERATE, "--tp=2", "--device=cpu"),
            TORCH,
        ],
        [
            Target(None, at_most=119, contender="a plain load", figure="modules"),
            Target(TORCH.name, at_most=1.5, contender="generate --tp 2"),
        ],
        uncounted=1,
    ),
    first_token("warm"),
    first_token("cold"),
    Case(
        "convert, a torch file, without the imports",
        TORCH_FILE,
        [Contender(OURS, timed(convert)), RESAVE],
        [LITTLE_MEMORY],
    ),
    Case(
        "merge, a LoRA, without the imports",
        SHORT,
        [merging(OURS, merge_with_shardload), PEFT],
        [LITTLE_MEMORY],
    ),
]
