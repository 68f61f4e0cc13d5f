import functools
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
