"""The example on a real Ray, against transformers. `make test-ray` runs this."""

import json
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stepped_models import reference_tokens
from support import TINY, tiny_model

EXAMPLE = Path(__file__).parents[3] / "examples/ray_actors.py"


@pytest.fixture
def local_ray(tmp_path, monkeypatch):
    """It stays on loopback. A proxy that only listens would get any request that it still made."""
    # Without a cluster's config, Ray asks the clouds' metadata servers, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as proxy, tempfile.TemporaryDirectory() as short:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        variables |= {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Its address is then 127.0.0.1.
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        ray = pytest.importorskip("ray")
        # Stated counts keep it from looking for accelerators.
        none = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20}
        try:
            ray.init("local", num_cpus=2, include_dashboard=False, _temp_dir=short, **none)
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield
        finally:
            ray.shutdown()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_actors_load_their_shards_and_reload_them(local_ray, tmp_path, monkeypatch, capsys):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(TINY["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(tmp_path / "first")
    expected = []
    for seed, name in enumerate(("first", "second")):
        (model := tiny_model(seed=seed)).save_pretrained(tmp_path / name)
        expected.append(tokenizer.decode(reference_tokens(model, [1, 5, 17], 8)))

    arguments = [tmp_path / "first", "--then", tmp_path / "second", "--prompt", "w1 w5 w17"]
    monkeypatch.setattr(sys, "argv", [str(each) for each in (EXAMPLE, *arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line[:1] == "{"]
    assert [line["text"] for line in lines] == expected and expected[0] != expected[1]
    whole = 4 * model.num_parameters()
    assert all(0 < read < 0.7 * whole for line in lines for read in line["bytes_read"])
