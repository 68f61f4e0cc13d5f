"""ZeRO checkpoints that DeepSpeed writes on three gloo ranks. `make test-deepspeed` runs this."""

import os
from unittest import mock

import pytest
import torch

from shardload import CheckpointError, open_checkpoint
from support import TOKENS, assert_close, our_logits, tiny_model
from trainer_saves import assert_same_tensors
from zero_saves import save_zero

pytest.importorskip("deepspeed")

FROZEN = "model.layers.0.mlp.up_proj.weight"
RANKS = 3


@pytest.fixture(scope="module")
def trainers():
    """DeepSpeed takes all ranks of the job, and keeps state in their processes."""
    import rank_pool

    pool = rank_pool.RankPool(RANKS)
    yield pool
    pool.close()


def train(group, folder, stage, bfloat16):
    import deepspeed

    rank, size = str(group.rank), str(group.size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    # Else it compiles collectives of its own, which takes minutes.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, dist_init_required=False)
    model = tiny_model(tie_word_embeddings=True)
    model.get_parameter(FROZEN).requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == dims]} for dims in (2, 1)]
    sizes = {"sub_group_size": 3000, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": bfloat16}}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups, lr=0.01),
        config={**settings, "zero_optimization": {"stage": stage, **sizes}},
        dist_init_required=False,
    )
    tokens = torch.tensor([TOKENS])
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(str(folder))
    if group.rank == 0:
        model.config.save_pretrained(folder)
    with torch.no_grad():
        logits = engine(tokens).logits[0]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(str(folder / "later"), tag="step")
    return logits


def zero_to_fp32(folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(str(folder))


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_deepspeed_saved(trainers, ranks, tmp_path, stage, bfloat16):
    expected = trainers.run(RANKS, train, tmp_path, stage, bfloat16)[0]
    checkpoint, theirs = open_checkpoint(tmp_path), zero_to_fp32(tmp_path)
    assert not checkpoint.notes
    # At stage 1, DeepSpeed's script leaves the frozen parameter out.
    assert_same_tensors(checkpoint.ignore(FROZEN) if stage == 1 else checkpoint, theirs)
    for size in () if bfloat16 else (1, 2, 4):
        for logits in ranks.run(size, our_logits, tmp_path):
            assert_close(logits, expected)
    (later,) = tmp_path.glob("later/step/*rank_1_*optim_states.pt")
    later.replace(tmp_path / "global_step1" / later.name)
    with pytest.raises(CheckpointError, match="of different steps"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("stage", "paddings"), [(2, False), (2, True), (3, False)])
def test_deepspeed_reads_the_files_that_the_other_tests_write(tmp_path, stage, paddings):
    model = tiny_model(tie_word_embeddings=True)
    save_zero(model, tmp_path, stage, RANKS, [FROZEN], paddings)
    torch.testing.assert_close(dict(zero_to_fp32(tmp_path)), dict(model.state_dict()))
