"""A format, a dialect or a family is one module and one entry, and loads only when needed."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

import shardload
from shardload.loader.adapters.dialects import DIALECTS, Dialect
from shardload.loader.adapters.prepare import prepare
from shardload.loader.core.interpreter import deferred
from shardload.loader.formats.families import FAMILIES, Family
from shardload.loader.formats.registry import FORMATS, FileFormat
from support import cli, tiny_model
from torch_files import assert_holds

TOY_FORMAT = """
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.values import Stored
from shardload.loader.formats.shard import Shard

def read(file, start, key):
    if not start.startswith(b"TOY!"):
        return None
    return Shard(file, {"bias": Stored(file, 4, (file.size // 4 - 1,), (1,), FLOAT32)})
"""

TOY_DIALECT = """
from shardload.loader.adapters.edits import Delta, Edit, Translation

def translate(base, adapter):
    tensors = adapter.tensors.items()
    return Translation([Edit(key, key.removesuffix(".plus"), Delta(v)) for key, v in tensors])
"""

TOY_FAMILY = """
def on_open(checkpoint):
    return checkpoint.rename({"toy_bias": "bias"}).with_config({"model_type": "toy"})
"""

BIAS = torch.tensor([1.0, 2.0, 3.0])


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Adds the module `toy` with that text, and an entry to a table, for one test."""
    tables = []

    def add(text, table, entry):
        (tmp_path / "toy.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        table.append(entry)
        tables.append(table)

    yield add
    sys.modules.pop("toy", None)
    for table in tables:
        table.pop()


@pytest.fixture
def plain(tmp_path):
    save_file({"bias": BIAS}, tmp_path / "plain.safetensors")
    return tmp_path / "plain.safetensors"


def test_a_new_format(register, plain, tmp_path):
    register(TOY_FORMAT, FORMATS, FileFormat("toy", (".toy",), deferred("toy:read")))
    shardload.open_checkpoint(plain)
    assert "toy" not in sys.modules

    folder = tmp_path / "model"
    folder.mkdir()
    for name, values in ("model.toy", [4, 5, 6]), ("earlier.toy", [0, 0, 0]):
        (folder / name).write_bytes(b"TOY!" + numpy.array(values, "<f4").tobytes())
    model = torch.nn.ParameterDict({"bias": torch.zeros(3)})
    shardload.load_model(model, folder)
    assert model["bias"].tolist() == [4, 5, 6]
    notes = shardload.open_checkpoint(folder).notes
    assert [note[:2] for note in notes] == [("ignored_file", "earlier.toy")]

    # A merge keeps the base's format, and a reader alone cannot give it that.
    flags = ["--adapter", tmp_path / "lora", "--output", tmp_path / "out"]
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text('{"lora_alpha": 8}')
    save_file({"bias": BIAS}, tmp_path / "lora/adapter_model.safetensors")
    assert "cannot be written" in cli("merge", folder, *flags).stderr
    assert not (tmp_path / "out").exists()


def test_a_new_dialect(register, plain, tmp_path):
    def claims(adapter):
        return all(key.endswith(".plus") for key in adapter.tensors)

    register(TOY_DIALECT, DIALECTS, Dialect(claims, deferred("toy:translate")))
    base = shardload.open_checkpoint(plain)
    with pytest.raises(shardload.CheckpointError, match="is no LoRA"):
        prepare(base, [plain])
    assert "toy" not in sys.modules

    save_file({"bias.plus": torch.ones(3)}, tmp_path / "adapter.safetensors")
    adapter = shardload.Adapter(tmp_path / "adapter.safetensors", scale=0.5)
    assert_holds(prepare(base, [adapter]), {"bias": BIAS + 0.5})


def test_a_new_family(register, plain, tmp_path):
    family = Family(
        claims=lambda found: "toy_bias" in found or found.config == {"model_type": "toy"},
        on_open=deferred("toy:on_open"),
        weight_files=("brain.pt",),
        subfolders=("words",),
    )
    register(TOY_FAMILY, FAMILIES, family)
    assert shardload.open_checkpoint(plain).config is None
    assert "toy" not in sys.modules

    folder = tmp_path / "model"
    (folder / "words").mkdir(parents=True)
    (folder / "words/vocab.txt").write_text("a b c")
    torch.save({"toy_bias": BIAS}, folder / "brain.pt")
    torch.save({"other": BIAS}, folder / "vocoder.pt")
    checkpoint = shardload.open_checkpoint(folder)
    assert_holds(checkpoint, {"bias": BIAS})
    checkpoint.save(tmp_path / "out")
    assert (tmp_path / "out/words/vocab.txt").read_text() == "a b c"


def test_a_llama_meets_no_family(tmp_path):
    """Not when it is opened, verified, adapted, loaded, converted or merged."""
    tiny_model().save_pretrained(tmp_path / "base")
    module = "model.layers.0.mlp.up_proj"
    factors = {"lora_A": torch.ones(8, 27), "lora_B": torch.ones(41, 8)}
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text('{"lora_alpha": 8}')
    tensors = {f"{module}.{role}.weight": value for role, value in factors.items()}
    save_file(tensors, tmp_path / "lora/adapter_model.safetensors")
    code = """
import json, sys, shardload
from shardload.loader.tools.verify import verify
from shardload.loader.tools.merge import merge
base = shardload.open_checkpoint("./base")
verify(base).require_whole()
shardload.from_pretrained(base, adapters=["./lora"], device="cpu")
base.save("converted")
merge("./base", ["./lora"], "merged")
print(json.dumps([name for name in sys.modules if "flux" in name]))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=300)
    assert json.loads(printed) == []


@pytest.mark.parametrize("name", ["loader", "parallel", "serving"])
def test_a_folder_of_the_clone_is_not_imported_a_second_time(name):
    with pytest.raises(ImportError, match=f"import shardload.{name}"):
        runpy.run_path(str(Path(shardload.__file__).parent / name / "__init__.py"), run_name=name)


def test_a_plain_load_imports_only_what_it_uses(llama):
    code = "import sys, shardload; shardload.from_pretrained(sys.argv[1]); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, llama], text=True, timeout=300)
    ours = [name for name in printed.split() if name.startswith("shardload")]
    unused = ("capture", "tools", "reload", "adapters.apply", "quant.gptq", "storage.hub")
    assert len(ours) < 120
    assert not [name for name in ours if name.removeprefix("shardload.loader.").startswith(unused)]
