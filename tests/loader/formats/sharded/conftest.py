import functools
import shutil
from types import SimpleNamespace

import pytest

from trainer_saves import train_and_save


@pytest.fixture(scope="session")
def trained(ranks, tmp_path_factory):
    """`trained(layout)` has the `root` of the saves, and the trainer's `weights` and `logits`."""

    @functools.cache
    def run(layout="fsdp"):
        root = tmp_path_factory.mktemp("trained")
        weights, logits = ranks.run(3 if layout == "fsdp" else 4, train_and_save, root, layout)[0]
        return SimpleNamespace(root=root, weights=weights, logits=logits)

    return run


@pytest.fixture
def saved(trained, tmp_path):
    """`saved(name)` is the folder with the pieces of one format, as a copy to damage."""

    def copy(name):
        inner = "verl/global_step_1/actor" if name == "verl" else name
        return shutil.copytree(trained().root / inner, tmp_path / name)

    return copy
