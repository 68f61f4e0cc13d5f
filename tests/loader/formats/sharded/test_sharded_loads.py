"""What real FSDP2 and DCP wrote loads on any number of ranks, with every verb."""

import pytest

import shardload
from support import assert_close, our_logits
from trainer_saves import assert_same_tensors

FORMATS = ["dcp", "safetensors", "verl"]
LAYOUTS = ["fsdp", "hsdp", "fsdp+tp"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_number_of_ranks_gets_the_trainers_logits(trained, ranks, layout, name):
    run = trained(layout)
    expected = dict(run.weights)
    if (layout, name) == ("fsdp", "safetensors"):
        del expected["lm_head.weight"]
    assert_same_tensors(shardload.open_checkpoint(run.root / name), expected)
    for size in (1, 2, 4):
        for logits in ranks.run(size, our_logits, run.root / name):
            assert_close(logits, run.logits)
