"""Tokens from vLLM's whole engine."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import vllm_on_cpu
from vllm_on_cpu import PROMPT, greedy, in_children, reference_tokens

from doc_blocks import doc_blocks
from engine_models import write_lora, write_model


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("model_type", "backed"), [("qwen3", False), ("llama", True)])
def test_tokens_equal_those_of_the_default_loader(tmp_path, model_type, backed, size):
    vllm_on_cpu.import_models()
    model = write_model(tmp_path, model_type)
    runs = [{"load_format": name, "tensor_parallel_size": size} for name in ("auto", "shardload")]
    default, ours = in_children(greedy, *((tmp_path, settings) for settings in runs))
    assert ours == default == (reference_tokens(model), backed)


def test_the_documented_server_merges_an_adapter_into_a_model_in_a_store(tmp_path, bucket):
    model = write_model(tmp_path / "my-model", "qwen3")
    plain = reference_tokens(model)
    for name, delta in write_lora(tmp_path / "my-lora", model, ["q_proj", "down_proj"]).items():
        model.get_parameter(name).data += 0.5 * delta
    ((_, command),) = doc_blocks("guides/vllm.md", "Adapters in vLLM", "sh")
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    assert program == "vllm"
    address = arguments[arguments.index("my-model")] = bucket.push("run", tmp_path / "my-model")
    shutil.rmtree(tmp_path / "my-model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments += ["--host", "127.0.0.1", "--port", str(port)]
    for key, value in vllm_on_cpu.SETTINGS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        arguments += [f"--{key.replace('_', '-')}", *([] if value is True else [text])]
    server = subprocess.Popen(
        [sys.executable, vllm_on_cpu.__file__, *arguments], cwd=tmp_path, start_new_session=True
    )
    try:
        question = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
        answer = ask_when_ready(server, f"http://127.0.0.1:{port}/v1/completions", question)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert answer["choices"][0]["token_ids"] == reference_tokens(model) != plain
    assert answer["model"] == address


def ask_when_ready(server, url, question):
    request = urllib.request.Request(url, json.dumps(question).encode())
    request.add_header("Content-Type", "application/json")
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with client.open(request, timeout=600) as response:
                return json.load(response)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionError):
                raise
            time.sleep(0.2)
    pytest.fail("the server did not start")
