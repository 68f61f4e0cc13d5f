"""Many clients against one server whose weights keep changing.

It fails if a request or a reload does, or if the memory of the ranks grows.
"""

import argparse
import itertools
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.checkpoints import DENSE, write_checkpoint

# 30 MB: a reload that leaked its staging memory would pass the tolerance at once.
SMALL = DENSE | {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "dtype": "float32",
}
TOLERANCE_BYTES = 20_000_000
SECONDS_BETWEEN_RELOADS = 1.0


def write_model(folder: Path, seed: int) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return write_checkpoint(folder, SMALL, seed)


def keep_asking(client: openai.OpenAI, seed: int, deadline: float) -> Counter[str]:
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
    url: str, key: str, folders: list[Path], server: psutil.Process, deadline: float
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tp", type=int, default=2)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # openai, on its completions route.
    key = secrets.token_hex()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_model(Path(scratch, str(seed)), seed) for seed in (0, 1)]
        command = [sys.executable, "-m", "shardload", "serve", str(folders[0]), "--name", "small"]
        command += ["--tp", str(arguments.tp), "--port", "0", "--json"]
        environment = os.environ | {"SHARDLOAD_ADMIN_KEY": key, "SHARDLOAD_API_KEY": key}
        server = psutil.Popen(command, env=environment, stdout=subprocess.PIPE)
        try:
            url = json.loads(server.stdout.readline())["url"]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
            start = time.monotonic()
            deadline = start + arguments.seconds
            with ThreadPoolExecutor(arguments.clients) as pool:
                results = pool.map(
                    lambda seed: keep_asking(client, seed, deadline), range(arguments.clients)
                )
                reloads, memory = keep_reloading(url, key, folders, server, deadline)
                counts = sum(results, Counter())
            elapsed = time.monotonic() - start
        finally:
            server.terminate()
            server.wait()

    print(
        f"{arguments.clients} clients, {arguments.tp} ranks, {elapsed:.0f} s: "
        f"{counts['answered']} requests answered, {counts['failed']} failed, "
        f"{counts['tokens'] / elapsed:.0f} tokens/s\n"
        f"{len(reloads)} reloads, median {statistics.median(reloads):.2f} s"
    )
    if len(memory) < 3:
        sys.exit("too few reloads to judge memory; raise --seconds")
    # The first third is warm-up: allocators and the KV cache are still touching new pages.
    third = len(memory) // 3
    early, late = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(f"memory: {early / 1e6:.1f} MB in the second third, {late / 1e6:.1f} MB in the last")
    if counts["failed"] or late - early > TOLERANCE_BYTES:
        sys.exit("requests failed, or memory grew")


if __name__ == "__main__":
    main()
