"""Tokenizer files as editors leave them."""

import json

import pytest
from transformers import AutoTokenizer, GPT2Tokenizer

from shardload import CheckpointError, open_checkpoint
from shardload.loader.formats.companions import TOKENIZER_FILES, load_tokenizer
from support import edit_json


@pytest.fixture
def folder(llama):
    (llama / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "é": 3}))
    (llama / "merges.txt").write_text("#version: 0.2\na b\n")
    tokenizer = GPT2Tokenizer.from_pretrained(llama)
    tokenizer.chat_template = "ab{{ messages[0].content }}é"
    tokenizer.save_pretrained(llama)
    return llama


def ours(path):
    names = [*TOKENIZER_FILES, "config.json"]
    return load_tokenizer(open_checkpoint(path).folder, names, AutoTokenizer.from_pretrained)


def behaviour(tokenizer):
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    return chat, tokenizer.encode("aba<|endoftext|>")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_byte_order_mark_changes_nothing(folder, name, encoding):
    expected = behaviour(AutoTokenizer.from_pretrained(folder))
    (folder / name).write_text((folder / name).read_text("utf-8"), encoding)
    assert behaviour(ours(folder)) == expected


def test_a_comment_changes_nothing_and_faults_are_named(folder):
    expected = behaviour(AutoTokenizer.from_pretrained(folder))
    (folder / "config.json").write_text("// mine\n" + (folder / "config.json").read_text())
    assert behaviour(ours(folder)) == expected
    edit_json(folder / "tokenizer_config.json", model_max_length="2048")
    with pytest.raises(CheckpointError, match="'model_max_length' is '2048'"):
        ours(folder)
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is a git-LFS pointer"):
        ours(folder)
