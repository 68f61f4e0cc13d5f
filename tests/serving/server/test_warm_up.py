"""The step that a server runs before it is ready."""

import socket

import pytest
import torch

import shardload
from server_support import TextModel, refuses_connections
from shardload.parallel.models.decoder import CausalLM
from shardload.serving.server.engine import Rank
from shardload.serving.server.runners import runner_for
from shardload.serving.server.settings import Limits
from shardload.serving.server.warm_up import warm_up
from support import cli


def new_rank(model):
    return Rank(runner_for(model, Limits(cache_tokens=256)))


def steps_of_a_warm_up(group, source):
    model = shardload.from_pretrained(source, group=group, device="cpu")
    rank, steps = new_rank(model), []
    model.model.register_forward_hook(lambda _, inputs, __: steps.append(inputs[1]))
    warm_up(rank)
    return [(batch.lengths, batch.totals) for batch in steps], rank.runner.cache.free_pages


def test_every_rank_prefills_and_decodes_and_keeps_no_page(ranks, llama_original):
    assert ranks.run(2, steps_of_a_warm_up, llama_original) == [([([8], [8]), ([1], [9])], 1)] * 2


def test_junk_in_some_embeddings_passes_but_logits_that_are_never_finite_do_not(llama_original):
    model = shardload.from_pretrained(llama_original, device="cpu")
    rank, embedding = new_rank(model), model.model.embed_tokens.weight.data
    embedding[:20] = torch.nan
    warm_up(rank)
    embedding[20:] = torch.nan
    with pytest.raises(shardload.CheckpointError, match=r"cannot run: .* not finite"):
        warm_up(rank)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError, "cannot run: RuntimeError: no kernel image"),
        (torch.OutOfMemoryError, "lower --cache-tokens"),
    ],
)
def test_a_model_that_cannot_run_fails_before_the_port_opens(tmp_path, monkeypatch, error, message):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    closed = []

    def step(*_):
        closed.append(refuses_connections(f"http://127.0.0.1:{port}"))
        raise error("no kernel image")

    monkeypatch.setattr(CausalLM, "step", step)
    monkeypatch.setattr("shardload.serving.server.run._Leader.run", lambda *_: pytest.fail("ready"))
    done = cli("serve", TextModel(tmp_path, seed=0).folder, "--port", port, "--device", "cpu")
    assert done.returncode == 1 and message in done.stderr
    assert closed == [True]
