"""Starting two ranks: the first token beside transformers, and `--tp` beside importing torch."""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import checkpoints, machine
from benchmarks.loading.slices import Layout

PROMPT = [1, 2, 3, 4]
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
_TINY = checkpoints.DENSE | {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 8,
    "num_hidden_layers": 2,
}


def first_token_with_transformers(folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    with torch.no_grad():
        token = model(torch.tensor([PROMPT])).logits[0, -1].argmax()
    if os.environ["RANK"] == "0":
        print(int(token), flush=True)


def seconds_to_first_token(program: list[str]) -> float:
    command = [sys.executable, *_TORCHRUN, "--nproc-per-node=2", "-m", *program]
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | quiet, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        log, seconds = [], None
        for line in job.stdout:
            log.append(line)
            if seconds is None and re.fullmatch(r"\d+\n", line):
                seconds = time.perf_counter() - start
    if seconds is None:
        raise SystemExit(f"{program[0]} gave no token:\n{''.join(log[-40:])}")
    return seconds


def measure(folder: Path, repeats: int) -> dict:
    ids = ",".join(map(str, PROMPT))
    programs = {
        "shardload": ["shardload", "generate", str(folder), f"--token-ids={ids}", "--max-tokens=1"],
        "transformers": ["benchmarks.startup", str(folder)],
    }
    files, results = Layout(folder).files, {}
    for state, prepare in (("warm", machine.fill_cache), ("cold", machine.evict)):
        runs = {name: [] for name in programs}
        for _ in range(repeats):
            for name, program in programs.items():
                prepare(files)
                runs[name].append(seconds_to_first_token(program))
        ours, theirs = (statistics.median(seconds) for seconds in runs.values())
        results[state] = {"shardload": ours, "transformers": theirs}
        print(
            f"\nfirst token, {state}: {ours:.2f} s; transformers {theirs:.2f} s; "
            f"{theirs / ours:.2f}x (target 1.5x)"
        )
    return results


def seconds_to_exit(arguments: list[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def measure_launch(root: Path, repeats: int) -> dict:
    """The whole of `generate --tp 2`, on a model so small that only starting and ending count."""
    folder = checkpoints.write_checkpoint(root / "launch", _TINY)
    flags = ["--tp=2", "--device=cpu", "--token-ids=1,2,3,4", "--max-tokens=1"]
    programs = [["-m", "shardload", "generate", str(folder), *flags], ["-c", "import torch"]]
    # The first round only fills the page cache and Python's bytecode cache.
    _, *rounds = ([seconds_to_exit(program) for program in programs] for _ in range(repeats + 1))
    ours, torch_alone = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"\ngenerate --tp 2: {ours:.2f} s; import torch {torch_alone:.2f} s; "
        f"{ours / torch_alone:.2f}x (target: at most 1.5x)"
    )
    return {"shardload": ours, "import torch": torch_alone, "ratio": ours / torch_alone}


if __name__ == "__main__":
    first_token_with_transformers(sys.argv[1])
