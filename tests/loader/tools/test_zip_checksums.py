"""A torch file is verified by its own checksums, as Python's zipfile does it."""

import json
import zipfile

import torch
from torch.utils.serialization import config

from support import cli

VALUES = torch.arange(1000.0)


def verdict_on(path):
    return json.loads(cli("verify", path, "--json").stdout)


def test_a_flipped_bit_is_found(tmp_path):
    torch.save({"a": torch.ones(3), "b": VALUES}, path := tmp_path / "model.pt")
    whole = verdict_on(path)
    assert (whole["ok"], whole["unchecked"], whole["files"][0]["matches"]) == (True, [], True)
    data = bytearray(path.read_bytes())
    data[data.index(VALUES.numpy().tobytes()) + 400] ^= 1
    path.write_bytes(data)
    with zipfile.ZipFile(path) as reference:
        member = reference.testzip()
    damaged = verdict_on(path)
    assert damaged["files"][0]["matches"] is False
    assert [f"{member!r} in {path} does not match" in text for text in damaged["problems"]] == [
        True
    ]


def test_a_file_without_checksums_is_not_checked(tmp_path):
    with config.patch("save.compute_crc32", False):
        torch.save({"b": VALUES}, path := tmp_path / "model.pt")
    verdict = verdict_on(path)
    assert verdict["ok"] and "no digest is known" in verdict["unchecked"][0]
