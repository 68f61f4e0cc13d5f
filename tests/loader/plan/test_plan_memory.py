"""`plan --gpu-memory`, against what real loads hold."""

import json

import pytest

import shardload
from shardload import ParallelGroup
from support import cli


def fitting(folder, memory, *options):
    result = cli("plan", folder, "--gpu-memory", memory, "--json", *options)
    return json.loads(result.stdout)["smallest_fitting_tp"]


@pytest.fixture(scope="module")
def held(llama_original):
    """For each TP size, the bytes of its fullest rank."""

    def on(group):
        model = shardload.from_pretrained(llama_original, group=group, device="cpu")
        return sum(parameter.nbytes for parameter in model.parameters())

    return {n: max(on(ParallelGroup(rank, n)) for rank in range(n)) for n in range(1, 10)}


def test_it_names_the_smallest_size_at_which_every_rank_fits(llama_original, held):
    for budget in {limit - short for limit in held.values() for short in (0, 1)}:
        expected = min((size for size in held if held[size] <= budget), default=None)
        assert fitting(llama_original, f"{budget}B") == expected


def test_the_dtype_counts(llama_original, held):
    assert fitting(llama_original, f"{held[1] // 2}B", "--dtype", "bfloat16") == 1
    assert fitting(llama_original, f"{held[1] // 2}B") > 1


def test_units(llama_original, held):
    assert fitting(llama_original, f"{held[1] / 1010:.3f} KiB") == 1
    assert fitting(llama_original, f"{held[1] / 1010:.3f}kb") == 2
    assert fitting(llama_original, f"{held[1] / 1.01e9:.9f}") == 2
    assert "fit in 1kB: none" in cli("plan", llama_original, "--gpu-memory", "1kB").stdout
    result = cli("plan", llama_original, "--gpu-memory", "plenty")
    assert result.returncode == 1
    assert "give a size such as 80GB" in result.stderr
