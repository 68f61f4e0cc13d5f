"""Many clients against one server whose weights keep changing.

It fails if a request or a reload does, or if the memory of the ranks grows.
"""

import itertools
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import checkpoints
from benchmarks.case import OURS, Case, Contender, Files
from benchmarks.run import Run

CLIENTS, SECONDS_BETWEEN_RELOADS, TOLERANCE_BYTES = 32, 1.0, 20_000_000
# 30 MB: a reload that leaked its staging memory would pass the tolerance at once.
CONFIG = checkpoints.DENSE | {"hidden_size": 512, "intermediate_size": 2048, "dtype": "float32"}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}


def write_model(folder: Path, config: checkpoints.Config, seed: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    checkpoints.write_checkpoint(folder, config | {"vocab_size": len(alphabet)}, seed)


def keep_asking(client: Any, deadline: float, seed: int) -> Counter[str]:
    import openai

    draw, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        wanted = draw.randint(4, 24)
        request = {"model": "small", "prompt": "x" * draw.randint(1, 32), "max_tokens": wanted}
        try:
            if seed % 2:
                usage = {"include_usage": True}
                *_, answer = client.completions.create(**request, stream=True, stream_options=usage)
            else:
                answer = client.completions.create(**request)
            counts["tokens"] += answer.usage.completion_tokens
            counts["answered" if answer.usage.completion_tokens == wanted else "failed"] += 1
        except openai.OpenAIError as error:
            print(error, file=sys.stderr)
            counts["failed"] += 1
    return counts


def keep_reloading(
    url: str, key: str, folders: list[Path], server: Any, deadline: float
) -> tuple[list[float], list[int]]:
    """The seconds of each reload, and the memory of all the server's processes after it."""
    seconds, memory, turns = [], [], itertools.cycle(reversed(folders))
    while (start := time.monotonic()) < deadline:
        body = json.dumps({"source": str(next(turns))}).encode()
        headers = {"Authorization": f"Bearer {key}"}
        urllib.request.urlopen(urllib.request.Request(f"{url}/admin/reload", body, headers)).close()
        seconds.append(time.monotonic() - start)
        time.sleep(SECONDS_BETWEEN_RELOADS)
        memory.append(sum(p.memory_info().rss for p in (server, *server.children())))
    return seconds, memory


def serve(run: Run) -> None:
    import openai
    import psutil

    key, folders = secrets.token_hex(), [run.source, *run.others]
    command = [sys.executable, "-m", "shardload", "serve", run.source, "--name=small", "--tp=2"]
    command += ["--device=cpu", "--port=0", "--json"]
    environment = os.environ | {"SHARDLOAD_ADMIN_KEY": key, "SHARDLOAD_API_KEY": key}
    server = psutil.Popen(command, env=environment, stdout=subprocess.PIPE)
    try:
        url = json.loads(server.stdout.readline())["url"]
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        with run.timed(), ThreadPoolExecutor(CLIENTS) as pool:
            start = time.monotonic()
            deadline = start + (20 if run.options.small else 60)
            results = pool.map(partial(keep_asking, client, deadline), range(CLIENTS))
            reloads, memory = keep_reloading(url, key, folders, server, deadline)
            counts = sum(results, Counter())
            run.figures["tokens_per_second"] = counts["tokens"] / (time.monotonic() - start)
    finally:
        server.terminate()
        server.wait()

    # The first third is warm-up: allocators and the KV cache are still touching new pages.
    if not (third := len(memory) // 3):
        raise RuntimeError("there were too few reloads to judge memory")
    early, late = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    if counts["failed"] or late - early > TOLERANCE_BYTES:
        raise RuntimeError(f"{counts['failed']} requests failed; memory grew by {late - early:,} B")
    run.figures |= {"answers": counts["answered"], "early_bytes": early, "late_bytes": late}
    run.figures |= {"reloads": len(reloads), "reload_seconds": statistics.median(reloads)}
    del run.figures["extra_bytes"]  # That is the clients'.


FIRST, SECOND = (Files(f"served-{n}", CONFIG, partial(write_model, seed=n)) for n in (0, 1))
SERVER = Contender(OURS, serve, others=[SECOND], needs=["openai", "psutil"])
CASES = [
    Case("serve, with reloads", FIRST, [SERVER], spare=None, warm_up=False, rounds=lambda _: 1)
]
