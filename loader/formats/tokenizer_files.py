"""The files that make up a tokenizer."""

from shardload.loader.core.files import Folder

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)


def has_tokenizer(folder: Folder) -> bool:
    return not set(_VOCABULARIES).isdisjoint(folder.names())
