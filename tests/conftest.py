import importlib.util
import os
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `make test-sanitizers` runs the engine's tests against another build of it.
if engine_path := os.environ.get("SHARDLOAD_TEST_ENGINE"):
    spec = importlib.util.spec_from_file_location("shardload._engine", engine_path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        rehearses = os.environ.get("SHARDLOAD_TEST_REHEARSAL") and not marker.kwargs.get("real")
        if not torch.cuda.is_available() and not rehearses:
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def ranks():
    from rank_pool import RankPool

    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture
def job():
    from rank_jobs import jobs

    yield from jobs()


@pytest.fixture(scope="session")
def llama_reference():
    from support import tiny_model

    return tiny_model("llama")


@pytest.fixture(scope="session")
def llama_original(llama_reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama_reference.save_pretrained(folder)
    return folder


@pytest.fixture
def llama(llama_original, tmp_path):
    """The folder of `llama_reference`, as a copy that the test may change."""
    return shutil.copytree(llama_original, tmp_path / "llama")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    """Also for processes that the test starts. No token of the user's can reach it."""
    from huggingface_hub import constants

    from mock_hub import MockHub

    server = MockHub()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.close()


@pytest.fixture
def store(monkeypatch):
    """Also for processes that the test starts, but the shared ranks need `store.environment()`."""
    from mock_store import MockStore, use_environment
    from shardload.loader.storage import retry

    server = MockStore()
    use_environment(server.environment(), monkeypatch)
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)
    yield server
    server.close()


def pytest_generate_tests(metafunc):
    if "instruction_set" in metafunc.fixturenames:
        from shardload import _engine

        metafunc.parametrize("instruction_set", _engine.instruction_sets(), indirect=True)


@pytest.fixture
def instruction_set(request):
    """The engine decodes with each one that this CPU has, in turn."""
    from shardload import _engine

    fastest = _engine.instruction_sets()[0]
    _engine.use_instruction_set(request.param)
    yield
    _engine.use_instruction_set(fastest)
