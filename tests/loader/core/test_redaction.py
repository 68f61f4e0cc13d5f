"""Secrets in text."""

import logging
import pickle
from pathlib import Path

import pytest

from shardload import Adapter, CheckpointError
from shardload.loader.core import errors, trace
from shardload.loader.core.errors import keep_secret, quote, redacted, redacting_logs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:SECRET@host/a", "https://***@host/a"),
        ("https://SECRET@host:8080/a", "https://***@host:8080/a"),
        ("s3://KEY:SE/CR@ET@bucket/a", "s3://***@bucket/a"),
        ("https://host/a?X-Amz-Signature=SECRET&b=1 is gone", "https://host/a?*** is gone"),
        ("for url 'https://me:x@host/a?sig=SECRET%3D'.", "for url 'https://***@host/a?***'."),
        ("az://a/b?sig=SECRET: no, nor gs://c?k=SECRET", "az://a/b?***: no, nor gs://c?***"),
        (str(Path("https://me:SECRET@host/a?SECRET")), "https:/***@host/a?***"),
        (r"Illegal header b'Bearer hf_SECRET_1\n'", r"Illegal header b'Bearer ***\n'"),
    ],
)
def test_urls_and_headers_lose_their_secrets(text, expected):
    assert redacted(text) == redacted(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/models/a@v2/model.safetensors",
        "s3://bucket/run@3/a",
        "file:///home/me@corp/model",
        "/data/what?/a@b:0.5",
        "is it at https://host/a? It is not",
        "https://host/a?***/vae",
    ],
)
def test_other_text_stays(text):
    assert redacted(text) == text


def test_a_known_secret_goes_in_any_spelling(monkeypatch):
    monkeypatch.setattr(errors, "_secrets", ())
    for secret in ("made/up+key\n", "a", "", None):
        keep_secret(secret)
    assert redacted("a b'made/up+key\\n' made%2Fup%2Bkey") == "a b'***\\n' ***"


def test_errors_quotes_and_traces_hide_them():
    url = f"https://host/{'a' * 150}?sig={'SECRET' * 30}"
    error = pickle.loads(pickle.dumps(CheckpointError(f"{url} failed:", [f"{url} too"])))
    with trace.recording() as events, trace.span(url, "files"):
        pass
    for text in (str(error), repr(error.problems), quote(url), quote([url]), repr(events)):
        assert "?***" in text and "SECRET" not in text


def test_an_adapter_hides_its_address():
    adapter = Adapter("https://me:SECRET@host/lora?sig=SECRET", 0.5)
    assert str(adapter) == "https://***@host/lora?***"
    assert repr(adapter).startswith(f"Adapter(source='{adapter}', scale=0.5, ")


def test_a_library_is_redacted_only_while_it_works_for_us(caplog):
    logger = logging.getLogger("made_up.http")
    with redacting_logs("made_up"):
        logger.warning("GET %s", "https://host/a?SECRET", exc_info=OSError("s3://a:SECRET@b"))
    logger.warning("GET https://host/b?page=2")
    assert "SECRET" not in caplog.text and "s3://***@b" in caplog.text
    assert caplog.messages == ["GET https://host/a?***", "GET https://host/b?page=2"]
