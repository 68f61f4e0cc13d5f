"""Real weights, quantized and split by llama.cpp. `make test-gguf` installs it, and runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from gguf_files import quantized_as, transformers_model, vocabulary_of, write_model
from server_support import Server
from shardload.serving.tokenizer import Tokenizer
from support import DEMO_MODEL, cli_process, our_logits, reference_logits

pytestmark = pytest.mark.hub

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def run(program, *arguments):
    command = [Path(os.environ["LLAMA_CPP_BIN"], program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEMO_MODEL)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def whole(tokenizer, tmp_path_factory):
    """conda-forge's package has no converter from safetensors, so the first step is ours."""
    folder, model = (
        tmp_path_factory.mktemp("gguf"),
        AutoModelForCausalLM.from_pretrained(DEMO_MODEL),
    )
    keys = vocabulary_of(tokenizer, "smollm")
    floats = write_model(folder / "smol-F16.gguf", model, quantized_as("F16"), keys=keys)
    run("llama-quantize", floats, folder / "smol-Q4_K_M.gguf", "Q4_K_M")
    floats.unlink()
    return folder / "smol-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def split(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    run("llama-gguf-split", "--split-max-tensors", "100", whole, folder / whole.stem)
    assert len(list(folder.iterdir())) == 3
    return folder / f"{whole.stem}-00001-of-00003.gguf"


@pytest.fixture(scope="module")
def expected(whole, prompt):
    return reference_logits(transformers_model(whole), prompt)


def test_two_packed_ranks_answer_as_llama_cpp_does(split, tokenizer, prompt):
    flags = ["--tp", 2, "--device", "cpu", "--quantized", "packed"]
    done = cli_process("generate", split, *flags, "--prompt", CHAT[0]["content"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(ANSWER)
    # So the file is what llama.cpp expects, and not only what our reader does.
    assert ANSWER in run("llama-simple", "-m", split, "-n", "10", tokenizer.decode(prompt))


def test_the_server_needs_only_the_files(split, tmp_path):
    arguments = ["-m", "shardload", "serve", split, "--device", "cpu", "--port", 0, "--json"]
    with Server(arguments, tmp_path / "log") as server:
        options = {"model": server.name, "temperature": 0, "max_tokens": 8}
        [choice] = server.client.chat.completions.create(messages=CHAT, **options).choices
    assert choice.message.content.startswith(ANSWER)


@pytest.mark.parametrize("quantized", ["dequantize", "packed"])
def test_logits_equal_those_of_transformers_gguf_loader(split, prompt, expected, ranks, quantized):
    for logits in ranks.run(2, our_logits, split, prompt, dtype="float32", quantized=quantized):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def test_the_converted_folder_is_the_same_model(split, prompt, expected, tmp_path):
    done = cli_process("convert", split, "--output", tmp_path / "out", "--dtype", "float32")
    assert done.returncode == 0, done.stderr
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(reference_logits(model, prompt), expected, atol=1e-3, rtol=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    options = {"add_generation_prompt": True, "return_dict": False}
    assert tokenizer.apply_chat_template(CHAT, **options) == prompt


def test_tokens_equal_those_of_llama_cpp(split):
    text = "In 2024,  12345 cafés\n\n\tsold <|im_end|>東京's 🙂 ½  7.50"
    theirs = run("llama-tokenize", "-m", split, "--ids", "--log-disable", "-p", text)
    assert Tokenizer(shardload.open_checkpoint(split).folder).encode(text) == json.loads(theirs)
