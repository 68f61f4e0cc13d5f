"""Keys of lazy tensors: equal across openings, and different wherever the values may be."""

import os

import pytest
import torch

import shardload
from adapter_support import adapted, edit_tensors, train
from shardload import Adapter
from shardload.loader.core.values import Computed

QUERY, KEY = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qk")


@pytest.fixture(scope="module")
def dora(llama_reference, tmp_path_factory):
    train(llama_reference, folder := tmp_path_factory.mktemp("dora"), use_dora=True)
    return folder


def tensors_of(base, adapter):
    plain = shardload.open_checkpoint(base)
    whole = [
        plain[QUERY],
        plain.join("both", [QUERY, KEY])["both"],
        plain.join("both", [KEY, QUERY])["both"],
        adapted(base, adapter)[QUERY],
        adapted(base, Adapter(adapter, scale=0.5))[QUERY],
    ]
    return [*whole, *(value.narrow(1, start, 2) for value in whole for start in (0, 1))]


def test_keys_are_equal_exactly_where_values_are(llama, dora):
    first, second = (
        [(value.key(), value.read()) for value in tensors_of(llama, dora)] for _ in range(2)
    )
    for key, values in first:
        for other_key, other_values in second:
            assert (key == other_key) == torch.equal(values, other_values)
    assert len({key for key, _ in first + second}) == len(first)


def test_a_key_follows_the_file_and_not_its_path(llama, dora, tmp_path):
    def keys(folder):
        return {value.key() for value in tensors_of(folder, dora)}

    (linked := tmp_path / "linked").mkdir()
    for file in llama.iterdir():
        os.symlink(file, linked / file.name)
    before = keys(llama)
    assert keys(linked) == before
    edit_tensors(llama / "model.safetensors", lambda old: old | {QUERY: -old[QUERY]})
    assert keys(llama).isdisjoint(before)


def test_a_recipe_that_cannot_be_looked_into_equals_only_itself(llama):
    class Opaque:
        pass

    like, recipe = shardload.open_checkpoint(llama)[QUERY], Opaque()

    def key(recipe):
        return Computed.whole(recipe, like.shape, like.element).key()

    assert key(recipe) == key(recipe)
    assert key(Opaque()) != key(Opaque())
