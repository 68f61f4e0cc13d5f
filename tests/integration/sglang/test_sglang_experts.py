"""Layers with many experts, of which SGLang's own loader sees only a sample where that is safe."""

import pytest
from sglang.srt.eplb import expert_location
from sglang.srt.runtime_context import get_parallel
from sglang_loading import compare
from sglang_on_cpu import import_models, on_ranks

from engine_models import EXPERTS, experts_seen, write_many_experts, write_model

SPLIT = ["--ep-size", "2"]


def placed_and_compared(model_config):
    """As in a server, whose model runner says where each expert lies."""
    placement = expert_location.compute_initial_expert_location_metadata(
        model_config, get_parallel().moe_ep_rank
    )
    expert_location.set_global_expert_location_metadata(placement)
    return experts_seen(model_config, compare)


@pytest.mark.parametrize(
    ("scheme", "flags", "seen"),
    [
        (None, [], 3),
        (None, SPLIT, 4),
        ("fp8 blocks", [], 3),
        ("fp8 blocks", SPLIT, 4),
        (None, [*SPLIT, "--ep-num-redundant-experts", "4"], 16),
        (None, ["--quantization", "fp8"], 16),
    ],
    ids=["bfloat16", "split", "fp8", "fp8 split", "redundant", "quantized while loading"],
)
def test_parameters_equal_those_of_the_default_loader(tmp_path, scheme, flags, seen):
    import_models("qwen3_moe")
    folder, flags = write_many_experts(tmp_path / "model", scheme), [*flags, "--dtype", "bfloat16"]
    assert on_ranks(placed_and_compared, folder, size=2, flags=flags) == [seen] * 2


def test_a_model_that_counts_its_experts_gets_them_all(tmp_path):
    import_models("laguna")
    write_model(folder := tmp_path / "model", "laguna", **EXPERTS | {"num_experts": 16})
    assert on_ranks(placed_and_compared, folder, size=1, flags=["--dtype", "bfloat16"]) == [16]
