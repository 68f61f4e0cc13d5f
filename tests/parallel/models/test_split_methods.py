"""Methods of transformers that assume a whole model."""

import copy
import pickle

import pytest
import torch

import shardload
from shardload import CheckpointError, ParallelGroup
from stepped_models import reference_tokens, stepped_model
from support import TOKENS, assert_close

SAMPLING = {"do_sample": True, "min_new_tokens": 12, "temperature": 5.0}


@pytest.fixture(scope="module", params=["gemma3", "t5"])
def saved(request, tmp_path_factory):
    folder, reference = tmp_path_factory.mktemp(request.param), stepped_model(request.param)
    reference.save_pretrained(folder)
    return folder, reference


def sampled(group, folder):
    model = copy.deepcopy(shardload.from_pretrained(folder, group=group, device="cpu"))
    before = torch.manual_seed(group.rank).get_state()
    tokens = [reference_tokens(model, TOKENS, 12, **SAMPLING) for _ in range(2)]
    assert torch.get_rng_state().equal(before) == (group.rank > 0)
    with pytest.raises(CheckpointError, match="max_time"):
        reference_tokens(model, TOKENS, 12, max_time=1.0)
    with pytest.raises(CheckpointError, match="the prompt"):
        reference_tokens(model, [5 + group.rank], 12)
    return tokens


def test_all_ranks_sample_what_transformers_would_with_the_seed_of_the_first(ranks, saved):
    torch.manual_seed(0)
    expected = [reference_tokens(saved[1], TOKENS, 12, **SAMPLING) for _ in range(2)]
    assert expected[0] != expected[1]
    assert ranks.run(2, sampled, saved[0]) == [expected] * 2


def test_a_split_model_refuses_what_needs_a_whole_one(saved, tmp_path):
    built = shardload.from_pretrained(saved[0], group=ParallelGroup(0, 2), device="cpu")
    model = pickle.loads(pickle.dumps(built))
    assert type(model) is type(built)
    for owner in (built, model, model.get_decoder()):
        for name in ("save_pretrained", "resize_token_embeddings", "load_adapter"):
            with pytest.raises(CheckpointError, match=f"{name} needs the whole model"):
                getattr(owner, name)(tmp_path)
    assert not list(tmp_path.iterdir())


def test_one_rank_saves_what_transformers_loads(saved, tmp_path):
    folder, reference = saved
    shardload.from_pretrained(folder, device="cpu").save_pretrained(tmp_path)
    for again in (type(reference).from_pretrained(tmp_path), shardload.from_pretrained(tmp_path)):
        assert_close(again.state_dict(), reference.state_dict())


def gradient(group, folder):
    model = shardload.from_pretrained(folder, group=group, device="cpu")
    inputs = torch.linspace(-1, 1, 96).reshape(1, 3, 32).requires_grad_()
    trunk = model.encoder if model.config.is_encoder_decoder else model.get_decoder()
    trunk(inputs_embeds=inputs).last_hidden_state.sum().backward()
    return inputs.grad


def test_a_gradient_through_a_split_model_is_refused(ranks, saved):
    assert gradient(ParallelGroup(), saved[0]).any()
    for outcome in ranks.attempt(2, gradient, saved[0]):
        assert "no backward pass" in str(outcome)
