"""No secret appears in a message, a repr, a report, a trace or a log.

A secret is what `keep_secret` was told of, the user and password in a URL, a URL's query (which
is where signatures go), and the value of an Authorization header. `redacted` removes them all.
Errors, `quote`, `printable` and a checkpoint's `source` call it, so a source has three duties:

- Give `keep_secret` each credential that it handles.
- Return `redacted` text from the `str` and `repr` of its files and folders.
- Call its library under `redacting_logs`, and raise `from None`: a traceback prints the cause.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote as percent_encoded

HIDDEN = "***"

_MIN_SECRET_CHARACTERS = 8  # Anything shorter would also be found in ordinary words.
_SCHEME = r"(?<=[A-Za-z0-9]{2}):/{1,2}"  # `Path` folds the two slashes into one.
# Lengths are bounded, so that the time stays in proportion to the text.
_PATTERNS = (
    # People paste passwords that hold a slash or an @. Digits and a slash are a port.
    re.compile(rf"({_SCHEME})(?:[^\s/?:]{{0,256}}:(?!\d*/)[^\s?]{{0,512}}|[^\s/?]{{1,512}})(?=@)"),
    re.compile(rf"({_SCHEME}[^\s?]{{0,2048}}\?)(?!\*\*\*(?:\W|$))\S*[^\s'\"),.:;>\]]"),
    re.compile(r'("GET /[^\s?]{0,2048}\?)\S+'),  # As urllib3 logs a request, apart from its host.
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
)

_secrets: tuple[str, ...] = ()
_in_library = ContextVar("in_library", default=False)


def keep_secret(secret: str | None) -> None:
    """From now on, `redacted` removes it wherever it stands."""
    global _secrets
    words = (secret or "").split()  # A repr spells the white space between them otherwise.
    spellings = {*words, *(percent_encoded(word, "", errors="replace") for word in words)}
    if new := {text for text in spellings if len(text) >= _MIN_SECRET_CHARACTERS} - {*_secrets}:
        _secrets = tuple(sorted({*_secrets, *new}, key=len, reverse=True))


def redacted(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, HIDDEN)
    if ":/" in text or "Bearer " in text:
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


@contextmanager
def redacting_logs(*packages: str) -> Iterator[None]:
    """Redact what these imported packages log on this thread, such as the URL of a retry."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in packages and isinstance(logger, logging.Logger):
            logger.addFilter(_redact_record)  # Only once, however often it is added.
    before = _in_library.set(True)
    try:
        yield
    finally:
        _in_library.reset(before)


def _redact_record(record: logging.LogRecord) -> bool:
    if _in_library.get():
        record.msg, record.args = redacted(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None
    return True
