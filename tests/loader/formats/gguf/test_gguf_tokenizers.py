"""Tokenizers from a GGUF header, against transformers' reading of the same header."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

import shardload
from gguf_files import write_model
from shardload import CheckpointError
from shardload.serving.tokenizer import Tokenizer as OurTokenizer
from support import cli, tiny_model

TEXTS = [
    "The quick brown fox. It's 12345 o'clock, WE'LL see!",
    "  two  spaces\n\n\tand a tab/path\r\n",
    "naïve café 東京 🙂 camelCaseWords",
    "<|im_start|>user\nthe <think> fox<|im_end|> the end",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"
ADDED = {"<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "<|endoftext|>": 3}


def trained(pre_tokenizer, alphabet, texts):
    """Its merges cross any boundary of words, so that a wrong splitting shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"initial_alphabet": alphabet, "max_token_length": 4, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=330, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def byte_level(splitting, **more):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(spelling, spelling.alphabet(), TEXTS)
    return {
        "model": "gpt2",
        "pre": splitting,
        "tokens": [*ADDED, *tokens],
        "token_type": [*ADDED.values(), *[1] * len(tokens)],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": False,
        **more,
    }


def sentencepiece():
    pieces, _ = trained(pre_tokenizers.Metaspace(split=False), [], TEXTS[:2])
    types = {"<unk>": 2, "<s>": 3, "</s>": 3, **ADDED, **{f"<0x{n:02X}>": 6 for n in range(256)}}
    return {
        "model": "llama",
        "tokens": [*types, *pieces],
        "token_type": [*types.values(), *[1] * len(pieces)],
        "scores": [0.0] * len(types) + [-float(index) for index in range(len(pieces))],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


@pytest.fixture
def write(tmp_path):
    def write(vocabulary, family="llama", template=TEMPLATE):
        keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        keys["tokenizer.chat_template"] = template
        model = tiny_model(family, vocab_size=400, hidden_size=72)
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
