from concurrent.futures import ThreadPoolExecutor

import pytest
from namespaces import require_namespaces

from server_support import TextModel
from support import tiny_model


@pytest.fixture(scope="session")
def make_model():
    require_namespaces()
    sizes = {"vocab_size": 256, "hidden_size": 192, "intermediate_size": 768}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 6}
    return lambda folder, seed: TextModel(folder, seed, model=tiny_model("llama", seed, **sizes))


@pytest.fixture(scope="session")
def model(make_model, tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), 0)
    model.answer = model.greedy("Hello", 8)
    return model


@pytest.fixture(scope="session", autouse=True)
def outcomes(request, model, tmp_path_factory):
    """The selected tests' scenarios mostly wait, so they run beside each other and the rest."""
    items = [item for item in request.session.items if item.path.name == "test_hosts.py"]
    with ThreadPoolExecutor(max(1, len(items))) as pool:
        yield {
            scenario: pool.submit(scenario, model, tmp_path_factory.mktemp(scenario.__name__))
            for scenario in [item.callspec.params["scenario"] for item in items]
        }
