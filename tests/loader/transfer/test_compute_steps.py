"""Compute steps: their overflows, and what they ask of a device that is not the CPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from adapter_support import adapted, train
from meta_device import OneDevice
from quantized_models import ASYMMETRIC, FP8, INT4, groups_of, save_quantized, scheme
from shardload import CheckpointError
from shardload.loader.core.copies import Copy
from shardload.loader.core.tensors import store
from shardload.loader.core.values import BLOCK_ELEMENTS, Computed
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import BlockSizes
from shardload.loader.transfer.compute import run_in_blocks
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.moving import move
from support import tiny_model
from transfer_cases import Cases


def test_only_the_steps_that_overflow_are_named(tmp_path):
    cases = Cases(tmp_path / "data")
    for first in (1e5, torch.inf, torch.nan, 65519, -65520):
        values = torch.ones(2, BLOCK_ELEMENTS // 2 + 1)
        values[0, 0], values[1, -1] = first, torch.inf  # A later block must not clear the flag.
        cases.add(values)
    turned = {piece.name: piece.source.permute((1, 0)) for piece in cases.pieces()}
    with pytest.raises(CheckpointError, match="too large for float16") as raised:
        move(Copy.whole(n, v, torch.empty(v.shape, dtype=torch.half)) for n, v in turned.items())
    assert [problem.split()[0] for problem in raised.value.problems] == ["'t0'", "'t4'"]


def test_foreign_loaders_may_store_into_any_dtype():
    for dtype in (torch.int32, torch.float8_e4m3fn):
        store("w", target := torch.zeros(2, dtype=dtype), torch.tensor([3.0, 448.0]))
        assert target.float().tolist() == [3, 448]
    with pytest.raises(CheckpointError, match="'w' has values too large for float8_e4m3fn"):
        store("w", target, torch.tensor([3.0, 1000.0]))


def test_steps_stay_on_the_device_and_wait_for_it_once(tmp_path):
    """On the meta device, `item` and `bool` raise."""
    model = tiny_model("qwen3", intermediate_size=48)
    blocks = FP8 | {"strategy": "block", "block_structure": [7, 12]}
    save_quantized(
        model,
        tmp_path / "base",
        scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized", ["re:.*self_attn.*_proj"]),
        scheme(blocks, "naive-quantized", ["re:.*mlp.*_proj"]),
    )
    train(model, tmp_path / "dora", use_dora=True)
    checkpoint = adapted(tmp_path / "base", tmp_path / "dora")
    pieces = [
        Copy.whole(name, value, torch.empty(value.shape, dtype=torch.half, device="meta"))
        for name, value in checkpoint.items()
        if isinstance(value, Computed)
    ]
    assert len(pieces) == 14
    reading = ReadContext()
    transfer = mock.Mock(device=torch.device("meta"), job=SimpleNamespace(reading=reading))
    transfer.block_sizes.return_value = BlockSizes(BLOCK_ELEMENTS, 4096, 2)
    transfer.operands.return_value = None
    magnitudes = [[1.0, 1.0]] * 13 + [[1e5, 1e5]]
    with (
        mock.patch.object(torch.Tensor, "tolist", return_value=magnitudes) as read,
        OneDevice(),
        pytest.raises(CheckpointError, match="too large") as raised,
    ):
        run_in_blocks(pieces, transfer)
        reading.check_values()
    assert read.call_count == len(raised.value.problems) == 1
    last = max(pieces, key=lambda piece: next(piece.source.stored_parts()).offset)
    assert last.name in raised.value.problems[0]


def test_reads_run_ahead_of_the_arithmetic_in_file_order(tmp_path):
    cases = Cases(tmp_path / "data")
    for _ in range(6):
        cases.add(cases.values((16, 16), torch.float32))
    pieces = [Copy.whole(p.name, p.source.permute((1, 0)), p.tensor) for p in cases.pieces()]
    with CpuTransfer(ReadContext(), lambda _: None) as transfer:
        transfer.block_sizes = lambda: BlockSizes(256, 1024, 1)
        spy = mock.Mock(wraps=transfer, device=transfer.device, job=transfer.job)
        run_in_blocks(pieces[::-1], spy)
    calls = [call for call in spy.mock_calls if call[0] in ("start", "wait")]
    assert [call[0] for call in calls[:5]] == ["start", "start", "wait", "start", "wait"]
    read = [piece.name for call in calls if call[0] == "start" for piece in call.args[0]]
    assert read == [piece.name for piece in pieces]
    assert not cases.wrong(piece.tensor.T for piece in pieces)
