"""An object store on loopback, for tests that run without tests/conftest.py."""

import contextlib

import pytest

from mock_store import MockStore, use_environment


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    with contextlib.closing(MockStore()) as store:
        use_environment(store.environment(), monkeypatch)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield store
