"""Tiny models that have a tokenizer, and real servers for them."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from stepped_models import reference_tokens
from support import tiny_model

API_KEY, ADMIN_KEY = "for-clients", "for-admins"
CONTEXT = 1 << 18
"""Filling it takes far longer than any test, so a request for all of it stays open."""
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}{% if thinking %}<think>{% endif %}"
)


def byte_tokenizer(template=TEMPLATE):
    """One token for each byte, so that random tokens split characters all the time."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


class TextModel:
    """A saved checkpoint, and what transformers generates with it."""

    def __init__(self, folder, seed, template=TEMPLATE, model=None):
        self.folder, self.tokenizer = folder, byte_tokenizer(template)
        self.model = model or tiny_model(
            "llama", seed, vocab_size=256, max_position_embeddings=2 * CONTEXT
        )
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def tokens(self, prompt, count, **settings):
        return reference_tokens(self.model, self.tokenizer.encode(prompt), count, **settings)

    def greedy(self, prompt, count, **settings):
        return self.tokenizer.decode(self.tokens(prompt, count, **settings))

    @torch.no_grad()
    def logprobs(self, tokens):
        """A row for each token but the first."""
        return self.model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def assert_logprobs_of(reference, tokens, found, top):
    """`found` is from a completion with `echo`."""
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    rows = zip(reference.logprobs(tokens), tokens[1:], found.top_logprobs[1:], strict=True)
    for place, (row, token, alternatives) in enumerate(rows, 1):
        assert found.token_logprobs[place] == pytest.approx(float(row[token]), abs=1e-3)
        expected = sorted(row[list({token, *row.topk(top).indices.tolist()})].tolist())
        assert sorted(alternatives.values()) == pytest.approx(expected, abs=1e-3)


def launch(arguments, log, within=(), **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    with log.open("w") as errors:
        command = [*within, sys.executable, *map(str, arguments)]
        return psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors)


def kill_tree(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def ranks_of(*launchers):
    """In rank order, which is the order in which each launcher starts them."""
    return [
        child
        for launcher in launchers
        for child in sorted(launcher.children(), key=lambda c: (c.create_time(), c.pid))
    ]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refuses_connections(url):
    try:
        socket.create_connection(("127.0.0.1", urlsplit(url).port)).close()
    except ConnectionError:
        return True
    return False


class Server:
    """`python ARGUMENTS`, which must start a server with `--port 0 --json`."""

    def __init__(self, arguments, log, within=(), **environment):
        self.log, self.process = log, launch(arguments, log, within, **environment)
        line = self.process.stdout.readline()
        assert line, log.read_text()
        self.url, self.name = (json.loads(line)[key] for key in ("url", "model"))
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0, timeout=120
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_tree(self.process)

    def complete(self, prompt, max_tokens, **options):
        options = {"model": self.name, "temperature": 0, **options}
        return self.client.completions.create(prompt=prompt, max_tokens=max_tokens, **options)

    def endless(self):
        """A stream that runs until it is closed."""
        return self.complete("a", CONTEXT - 1, stream=True)

    def text(self, prompt, max_tokens, **options):
        return self.complete(prompt, max_tokens, **options).choices[0].text

    def http(self, path, body=None, key=None, method=None, **headers):
        """The status and the body of the answer."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        try:
            answer = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=120
            )
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            is_json = answer.headers.get_content_type() == "application/json"
            return answer.status, json.load(answer) if is_json else answer.read().decode()

    def reload(self, **body):
        return self.http("/admin/reload", json.dumps(body, default=str).encode(), ADMIN_KEY)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http("/metrics")[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"shardload_{name}" and labels.items() <= sample.labels.items()
        )
