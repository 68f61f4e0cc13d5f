"""Ranks reach one outcome."""

import shutil
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardload
from adapter_support import train
from shardload import CheckpointError, ParallelGroup
from shardload.loader.ranks import checks
from shardload.loader.ranks.agreement import Agreement
from support import TOKENS, assert_close, edit_json, our_logits, reference_logits, tiny_model


def load_own_folder(group, folders):
    return our_logits(group, folders[group.rank])


def test_one_rank_that_cannot_read_fails_all_and_the_group_stays_usable(ranks, llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    for error in ranks.attempt(3, load_own_folder, [llama, llama, broken]):
        assert isinstance(error, CheckpointError)
        assert "rank 2" in str(error) and "is empty" in str(error)
    assert len(ranks.run(3, our_logits, llama)) == 3


def fail_while_another_moves(group, folder):
    def progress(done, total):
        if group.rank == 1:
            raise OSError("the disk fell off")
        time.sleep(0.2)

    shardload.from_pretrained(folder, group=group, progress=progress)


def test_a_failure_while_moving_reaches_the_other_ranks(ranks, llama):
    first, second = ranks.attempt(2, fail_while_another_moves, llama)
    assert isinstance(first, CheckpointError) and isinstance(second, OSError)
    assert "rank 1" in str(first) and "the disk fell off" in str(first)


def test_ranks_that_see_different_checkpoints_are_refused(ranks, llama, tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path / "fine-tune")
    other_config = shutil.copytree(llama, tmp_path / "config")
    edit_json(other_config / "config.json", rms_norm_eps=0.1)
    for error in ranks.attempt(2, load_own_folder, [llama, tmp_path / "fine-tune"]):
        assert "ranks [1] see a different checkpoint" in str(error)
    for error in ranks.attempt(2, load_own_folder, [llama, other_config]):
        assert "config.json: rms_norm_eps is 1e-06 on rank 0, but 0.1 on ranks [1]" in str(error)


def test_copies_under_other_paths_are_the_same_checkpoint(ranks, llama, llama_reference, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    for logits in ranks.run(2, load_own_folder, [llama, copy]):
        assert_close(logits, reference_logits(llama_reference))


def count_samplings(group, folder):
    with mock.patch.object(checks, "gather", wraps=checks.gather) as gather:
        our_logits(group, folder)
    return gather.call_count


def test_files_that_the_ranks_share_are_not_sampled(ranks, llama):
    assert ranks.run(2, count_samplings, llama) == [0, 0]


def generate_in_pairs(world, folders):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    group = ParallelGroup.from_process_group(pairs[world.rank % 2])
    model = shardload.from_pretrained(folders[world.rank % 2], group=group, device="cpu")
    return model(torch.tensor(TOKENS)), shardload.generate(model, TOKENS, max_tokens=1).token_ids


def test_subgroups_load_different_models_side_by_side(ranks, llama, llama_reference, tmp_path):
    other = tiny_model(seed=1)
    other.save_pretrained(tmp_path / "other")
    results = ranks.run(4, generate_in_pairs, [llama, tmp_path / "other"])
    for (logits, tokens), reference in zip(results, [llama_reference, other] * 2, strict=True):
        assert_close(logits, reference_logits(reference))
        assert tokens == [logits[-1].argmax()]


def exchange_lengths(group, lengths):
    with Agreement(group) as agreement:
        return [len(text) for text in agreement.exchange("x" * lengths[group.rank])]


def test_reports_and_traces_may_exceed_one_message_of_the_store(ranks):
    lengths = [0, 9_000_000]
    assert ranks.run(2, exchange_lengths, lengths) == [lengths] * 2


def test_a_store_that_ends_with_its_rank_gives_a_message():
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    second = SimpleNamespace(rank=1, size=2, store=dist.TCPStore("127.0.0.1", host.port))
    with pytest.raises(CheckpointError, match="rank 1 lost"), Agreement(second) as agreement:
        del host
        agreement.exchange()


def load_with_own_scale(group, base, lora):
    return our_logits(group, base, adapters=[f"{lora}:{group.rank + 1}"])


def test_ranks_that_scale_an_adapter_differently_are_refused(
    ranks, llama, llama_reference, tmp_path
):
    train(llama_reference, tmp_path / "lora")
    for error in ranks.attempt(2, load_with_own_scale, llama, tmp_path / "lora"):
        assert "ranks [1] see a different checkpoint" in str(error)
