"""Equal weights have one fingerprint, however they were loaded, and all others have their own."""

import pytest
import torch

import shardload
from adapter_support import train
from packed_models import packable_model, save_packed
from shardload.serving.server.fingerprint import Fingerprinter
from support import tiny_model


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_every_bit_and_its_place_count(llama, monkeypatch, as_on_a_gpu):
    model = shardload.from_pretrained(llama, device="cpu")
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    fingerprinter = Fingerprinter(model)
    original = fingerprinter.take()
    seen = [original]
    for parameter in model.parameters():
        words = parameter.detach().view(-1).view(torch.int32)
        for places, bit in (([0], 1), ([-1], 1), ([1, 3], -(2**31))):
            words[places] ^= bit
            seen.append(fingerprinter.take())
            words[places] ^= bit
    head = model.lm_head.weight.detach()
    head[[0, 1]] = head[[1, 0]]
    seen.append(fingerprinter.take())
    head[[0, 1]] = head[[1, 0]]
    assert len(set(seen)) == len(seen)
    assert fingerprinter.take() == original


@pytest.mark.parametrize("scheme", [None, "awq", "nf4"])
def test_reloads_end_at_the_fingerprint_of_a_fresh_start(tmp_path, scheme):
    for seed in (0, 1):
        if scheme:
            reference = save_packed(packable_model(), tmp_path / f"v{seed}", scheme, seed)
        else:
            (reference := tiny_model("llama", seed)).save_pretrained(tmp_path / f"v{seed}")
    train(reference, lora := tmp_path / "lora")
    steps = [("v0", []), ("v0", [f"{lora}"]), ("v0", [f"{lora}:0.5"]), ("v1", []), ("v0", [])]

    def load(source, adapters):
        options = {"quantized": "packed"} if scheme else {}
        return shardload.from_pretrained(
            tmp_path / source, device="cpu", adapters=adapters, **options
        )

    fresh = [Fingerprinter(load(*step)).take() for step in steps]
    assert len(set(fresh)) == 4 and fresh[0] == fresh[-1]
    model = load(*steps[0])
    fingerprinter = Fingerprinter(model)
    for (source, adapters), expected in zip(steps, fresh, strict=True):
        shardload.reload(model, tmp_path / source, adapters=adapters)
        assert fingerprinter.take() == expected
        model(torch.tensor([1, 2, 3]))
