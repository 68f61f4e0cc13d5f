"""DeepSpeed's layouts. `make test-deepspeed` has the same from DeepSpeed itself."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardload import CheckpointError, load_model, open_checkpoint
from shardload.loader.core.values import Stored
from support import assert_close, our_logits, reference_logits, tiny_model
from trainer_saves import assert_same_tensors
from zero_saves import save_zero

FROZEN = "model.layers.0.mlp.up_proj.weight"
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def model():
    return tiny_model(tie_word_embeddings=True)


def edit(path, change):
    state = torch.load(path)
    change(state.get("optimizer_state_dict", state))
    torch.save(state, path)


@pytest.mark.parametrize(
    ("stage", "size", "paddings"), [(1, 1, False), (2, 3, False), (2, 11, True), (3, 11, False)]
)
def test_the_float32_weights_load(model, ranks, tmp_path, stage, size, paddings):
    step = save_zero(model, tmp_path, stage, size, [FROZEN], paddings)
    model.config.save_pretrained(tmp_path)
    assert_same_tensors(open_checkpoint(tmp_path), model.state_dict())
    for logits in ranks.run(2, our_logits, step):
        assert_close(logits, reference_logits(model))


def test_seams_inside_rows_cost_a_few_parts_and_no_arithmetic(tmp_path):
    layer = torch.nn.Conv1d(50, 1000, 7)
    layer.register_buffer("count", torch.arange(3))
    checkpoint = open_checkpoint(save_zero(layer, tmp_path, 3, 3))
    assert_same_tensors(checkpoint, layer.state_dict())
    parts = list(checkpoint["weight"].stored_parts())
    assert len(parts) <= 11 and sum(map(Stored.numel, parts)) == layer.weight.numel()


@pytest.mark.parametrize("stage", [2, 3])
def test_activation_checkpointing_doubles_and_loses_no_name(tmp_path, stage):
    model = torch.nn.Sequential(checkpoint_wrapper(torch.nn.BatchNorm1d(5)), torch.nn.Linear(5, 2))
    checkpoint = open_checkpoint(save_zero(model, tmp_path, stage, 2))
    assert len(checkpoint) == len(model.state_dict()) and not checkpoint.notes
    model[0].weight.data.zero_()
    load_model(model, checkpoint)
    assert model[0].weight.all()


def test_the_model_file_of_stage_2_alone_is_an_ordinary_torch_file(model, tmp_path):
    path = save_zero(model, tmp_path, 2, 2) / "mp_rank_00_model_states.pt"
    assert open_checkpoint(path)[FROZEN].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("stage", "file", "cause"),
    [
        (2, OPTIMIZER.format(0), "the first piece"),
        (2, OPTIMIZER.format(2), "model.embed_tokens.weight"),
        (2, "mp_rank_00_model_states.pt", "the names and shapes"),
        (3, OPTIMIZER.format(1), "model.embed_tokens.weight"),
        (3, "zero_pp_rank_2_mp_rank_00_model_states.pt", FROZEN),
    ],
)
def test_a_missing_file(model, tmp_path, stage, file, cause):
    (save_zero(model, tmp_path, stage, 3, [FROZEN]) / file).unlink()
    with pytest.raises(CheckpointError, match=f"{file}' is missing, with .*{cause}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("stage", "rank", "cause"),
    [(2, 1, "is shorter"), (2, 2, "ends before 'model.layers.1"), (3, 1, "in another way")],
)
def test_a_short_partition(model, tmp_path, stage, rank, cause):
    def shorten(state):
        groups = state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"]
        groups[0] = groups[0][:-1].clone()

    edit(save_zero(model, tmp_path, stage, 3) / OPTIMIZER.format(rank), shorten)
    with pytest.raises(CheckpointError, match=f"{OPTIMIZER.format(rank)}.*{cause}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_shapes_of_another_model(model, tmp_path, stage):
    path = min(save_zero(model, tmp_path, stage, 3).glob("*_model_states.pt"))
    edit(path, lambda state: state["param_shapes"][0].pop(FROZEN))
    with pytest.raises(CheckpointError, match="goes on after"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (OPTIMIZER.format(3), "a save of 3 ranks, but also"),
        ("mp_rank_01_model_states.pt", "parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "parallelism"),
    ],
)
def test_a_file_too_many(model, tmp_path, file, cause):
    (save_zero(model, tmp_path, 2, 3) / file).touch()
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


def test_latest_as_editors_leave_it_and_where_it_leads_nowhere(model, tmp_path):
    save_zero(model, tmp_path / "run", 2, 2)
    (tmp_path / "run/latest").write_text("global_step7\r\n", encoding="utf-8-sig")
    assert FROZEN in open_checkpoint(tmp_path / "run")
    for text in ("global_step8", "../run/global_step7", ""):
        (tmp_path / "run/latest").write_text(text)
        with pytest.raises(CheckpointError, match="latest leads to"):
            open_checkpoint(tmp_path / "run")


@pytest.mark.parametrize(
    ("stage", "counters"),
    [
        (2, lambda n: {"base_optimizer_state": {"state": {0: {"step": torch.tensor(float(n))}}}}),
        (2, lambda n: {"base_optimizer_state": {"param_groups": [{"step": 3}, {"step": n}]}}),
        (1, lambda n: {"base_optimizer_state_step": n}),
        (3, lambda n: {"optimizer_state_dict": {"state": {0: {"step": 3}, 1: {"step": n}}}}),
    ],
)
def test_files_of_two_steps(model, tmp_path, stage, counters):
    folder = save_zero(model, tmp_path, stage, 3)
    for rank in (1, 2):  # The first has no counter.
        edit(folder / OPTIMIZER.format(rank), lambda state: state.update(counters(100)))
    assert_same_tensors(open_checkpoint(folder), model.state_dict())
    edit(folder / OPTIMIZER.format(2), lambda state: state.update(counters(200)))
    with pytest.raises(CheckpointError, match=r"rank_1.*rank_2.*step' is 100 and 200"):
        open_checkpoint(folder)
