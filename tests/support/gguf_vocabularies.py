"""Small vocabularies, as the keys `tokenizer.ggml.*` of a GGUF header."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "The quick brown fox. It's 12345 o'clock, WE'LL see!",
    "  two  spaces\n\n\tand a tab/path\r\n",
    "naïve café 東京 🙂 camelCaseWords",
    "<|im_start|>user\nthe <think> fox<|im_end|> the end",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"
ADDED = {"<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "<|endoftext|>": 3}


def trained(pre_tokenizer, alphabet, texts, size=330):
    """Its merges cross any boundary of words, so that a wrong splitting shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"initial_alphabet": alphabet, "max_token_length": 4, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def byte_level(splitting, texts=TEXTS, size=330, **more):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(spelling, spelling.alphabet(), texts, size)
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


def gemma4():
    """SentencePiece's pieces, with merges in place of scores."""
    _, merges = trained(pre_tokenizers.Metaspace(split=False), [], TEXTS[:2])
    stated = {"merges": [" ".join(pair) for pair in merges], "add_bos_token": False}
    return sentencepiece() | {"model": "gemma4", **stated}


def with_tokens(vocabulary, types):
    added = {"tokens": types, "token_type": types.values(), "scores": [0.0] * len(types)}
    return vocabulary | {k: [*vocabulary[k], *new] for k, new in added.items() if k in vocabulary}


def keys_of(vocabulary):
    return {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
