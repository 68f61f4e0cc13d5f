"""Long prompts, the templates of image-text models, and the bytes of tokens."""

import json
from unittest import mock

import pytest
from tokenizers import SentencePieceBPETokenizer, decoders
from transformers import PreTrainedTokenizerFast

from server_support import byte_tokenizer
from shardload.loader.storage.sources import locate
from shardload.serving.tokenizer import Tokenizer, TooLong


def opened(original, folder):
    original.save_pretrained(folder)
    return Tokenizer(locate(str(folder), {})[0])


def sentencepiece():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁ab", "<0xE2>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    model = SentencePieceBPETokenizer(vocabulary, [("▁", "a"), ("▁a", "b")])
    model.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return PreTrainedTokenizerFast(tokenizer_object=model._tokenizer)


def test_a_long_prompt_is_refused_before_most_of_it_is_tokenized(tmp_path):
    tokenizer = opened(byte_tokenizer(), tmp_path)
    with mock.patch.object(tokenizer, "_encode", wraps=tokenizer._encode) as encode:
        with pytest.raises(TooLong):
            tokenizer.encode("word " * 200_000, 4096)
        with pytest.raises(TooLong):
            tokenizer.encode_chat([{"role": "user", "content": "word " * 200_000}], 4096)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 50_000


def test_a_long_prompt_that_just_fits_has_the_tokens_of_the_whole(tmp_path):
    original, text = sentencepiece(), "ab " * 20_000
    expected = original.encode(text)
    assert opened(original, tmp_path).encode(text, len(expected)) == expected


def test_a_token_keeps_its_leading_space_and_its_part_of_a_character(tmp_path):
    tokenizer = opened(sentencepiece(), tmp_path)
    assert [tokenizer.token_bytes(token) for token in (5, 3, 6, 99)] == [b" ab", b"b", b"\xe2", b""]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_reads_only_parts_gets_the_text_as_one(tmp_path, file):
    template = (
        "{% for m in messages %}{% for p in m.content | selectattr('type', 'equalto', 'text') %}"
        "[{{ p.text }}]{% endfor %}{% endfor %}"
    )
    (tmp_path / file).write_text(json.dumps({"chat_template": template}))
    tokenizer = opened(byte_tokenizer(None), tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}])) == "[Hi]"
