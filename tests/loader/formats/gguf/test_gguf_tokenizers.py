"""Tokenizers from a GGUF header, against transformers' reading of the same header."""

import json

import pytest
from transformers import AutoTokenizer

import shardload
from gguf_files import write_model
from gguf_vocabularies import (
    ADDED,
    TEMPLATE,
    TEXTS,
    byte_level,
    gemma4,
    keys_of,
    sentencepiece,
    with_tokens,
)
from shardload import CheckpointError
from shardload.serving.tokenizer import Tokenizer as OurTokenizer
from support import cli, tiny_model


@pytest.fixture
def write(tmp_path):
    def write(vocabulary, family="llama", template=TEMPLATE):
        keys = keys_of(vocabulary)
        keys["tokenizer.chat_template"] = template
        model = tiny_model(family, vocab_size=420, hidden_size=72)
        return write_model(tmp_path / "tiny.gguf", model, keys=keys)

    return write


@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [
        ("llama", sentencepiece),
        ("llama", lambda: byte_level("llama-bpe", add_bos_token=True)),
        ("llama", lambda: byte_level("tekken", add_eos_token=True)),
        ("llama", lambda: byte_level("gpt-4o")),
        ("llama", lambda: byte_level("gpt-2")),
        ("qwen2", lambda: byte_level("qwen2")),
    ],
)
def test_tokens_equal_those_of_transformers_gguf_loader(write, tmp_path, family, vocabulary):
    path = write(vocabulary(), family)
    theirs = AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    ours = OurTokenizer(shardload.open_checkpoint(path).folder)
    assert cli("convert", path, "--output", tmp_path / "out").returncode == 0
    converted = AutoTokenizer.from_pretrained(tmp_path / "out")
    is_pieces = vocabulary is sentencepiece  # There, transformers spaces a text in its own way.
    for text in TEXTS[::2] if is_pieces else TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == converted.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    chat = [{"role": "user", "content": TEXTS[0]}]
    ids = converted.apply_chat_template(chat, return_dict=False)
    assert ours.encode_chat(chat) == ids
    assert is_pieces or ids == theirs.apply_chat_template(chat, return_dict=False)


CONTENT = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "adds", "text"),
    [
        (CONTENT, True, "a b"),
        (CONTENT, False, "a b"),
        ("{{ bos_token }}" + CONTENT, True, "a b"),
        ("{% for m in messages %}{{ bos_token + m.content }}{% endfor %}", True, "a b"),
        ("<s>" + CONTENT + "\n", True, "a b"),
        ("\n" + CONTENT + "a\n  ", True, "\na ba\n  "),
        ("{% set messages = messages[:1] %}" + CONTENT + "a\n", True, "a ba"),
    ],
)
def test_a_chat_has_one_start_token_as_in_llama_cpp(write, template, adds, text):
    path = write({**sentencepiece(), "add_bos_token": adds}, template=template)
    ours = OurTokenizer(shardload.open_checkpoint(path).folder)
    plain = ours.encode(text, add_special_tokens=False)
    assert ours.encode_chat([{"role": "user", "content": "a b"}]) == [1] * adds + plain


def test_each_text_between_special_tokens_gets_a_space_as_in_llama_cpp(write):
    vocabulary = sentencepiece()
    ours = OurTokenizer(shardload.open_checkpoint(write(vocabulary)).folder)
    pieces = [vocabulary["tokens"][token] for token in ours.encode(" fox<|im_end|>fox")]
    assert "".join(pieces) == "<s>\u2581\u2581fox<|im_end|>\u2581fox"


def test_generation_ends_at_every_end_token(write):
    model = shardload.from_pretrained(write(byte_level("qwen2", eot_token_id=9)), device="cpu")
    assert model.text_limits.stop_tokens == {1, 9, list(ADDED).index("<|endoftext|>")}


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["</s>", "<|end|>", "<end_of_turn>", "<EOT>", "<|file_sep|>"], ["<|user|>"]),
        (["</s>", "<|return|>", "<|call|>"], ["<|end|>", "<|channel|>"]),
    ],
)
def test_the_usual_end_tokens_are_known_by_their_text(write, ends, others):
    vocabulary = with_tokens(sentencepiece(), dict.fromkeys(ends[1:] + others, 4))
    config = shardload.open_checkpoint(write(vocabulary)).config
    found = {vocabulary["tokens"][index] for index in config["eos_token_id"]}
    assert found == {*ends, "<|im_end|>", "<|endoftext|>"}


def test_gemma_4_always_has_a_start_token_and_keeps_its_suppressed_tokens(write):
    vocabulary = gemma4() | {"suppress_tokens": [5, 9999]}
    folder = shardload.open_checkpoint(write(vocabulary)).folder
    ours = OurTokenizer(folder)
    for text in TEXTS[:3]:
        assert ours.encode(text)[0] == 1 and ours.decode(ours.encode(text)) == text
    settings = folder.file("generation_config.json")
    assert json.loads(bytes(settings.read(0, settings.size)))["suppress_tokens"] == [5]


def test_an_unknown_splitting_needs_the_original_tokenizer_beside_the_file(write, tmp_path):
    known = shardload.open_checkpoint(write(byte_level("qwen2"))).folder
    expected, content = OurTokenizer(known).encode(TEXTS[0]), known.file("tokenizer.json")
    checkpoint = shardload.open_checkpoint(write(byte_level("invented")))
    assert any("pre is 'invented'" in note.reason for note in checkpoint.notes)
    with pytest.raises(CheckpointError, match="has no tokenizer files"):
        OurTokenizer(checkpoint.folder)
    (tmp_path / "tokenizer.json").write_bytes(content.read(0, content.size))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    assert OurTokenizer(checkpoint.folder).encode(TEXTS[0]) == expected


@pytest.mark.parametrize("merge", ["no tokens", "T", "é é"])
def test_a_merge_of_unknown_tokens_is_refused(write, merge):
    path = write(byte_level("qwen2", merges=[merge]))
    with pytest.raises(CheckpointError, match=r"the tokenizer in the header of .* is damaged"):
        OurTokenizer(shardload.open_checkpoint(path).folder)
