"""The parts of the server, without HTTP."""

import itertools
import os
import queue
import random
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardload
from shardload.loader.ranks.heartbeat import Heartbeat
from shardload.serving.sampling import Sampler
from shardload.serving.server.engine import Engine, Rank
from shardload.serving.server.job import Completion
from shardload.serving.server.runners import StepFailed, runner_for
from shardload.serving.server.scheduler import STEP_TOKENS
from shardload.serving.server.settings import Limits, Weights
from shardload.serving.text_stream import TextStream
from stepped_models import reference_tokens, stepped_model
from support import TOKENS, tiny_model


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


def streamed(stream, tokens):
    pieces = []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.add(token))
    return [*pieces, stream.finish()]


@given(st.text("aé€🦜 "))
def test_each_character_comes_whole_and_at_once(text):
    pieces = streamed(TextStream(decode_bytes), text.encode())
    assert [piece for piece in pieces if piece] == list(text)


@given(st.binary())
def test_broken_characters_decode_as_in_the_whole(data):
    assert "".join(streamed(TextStream(decode_bytes), data)) == decode_bytes(data)


@given(st.text("aé"), st.text("aé", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_is_sent(text, stop):
    stream = TextStream(decode_bytes, [stop])
    assert "".join(streamed(stream, text.encode())) == text.split(stop)[0]
    assert stream.stopped == (stop in text)


def test_a_completion_keeps_the_space_that_sentencepiece_drops_at_the_start():
    def decode(tokens):
        return decode_bytes(tokens).removeprefix(" ")

    assert "".join(streamed(TextStream(decode, prompt="é".encode()), b" a b")) == " a b"


@pytest.fixture(scope="module")
def model(llama_original):
    return shardload.from_pretrained(llama_original, device="cpu")


def new_job(prompt, max_tokens, emit, **scores):
    return Completion(prompt, max_tokens, Sampler(), TextStream(str), (), emit, **scores)


def assert_scores_its_prompt(job, logits):
    logprobs = logits[:-1].log_softmax(-1)
    assert [scored.token for scored in job.prompt_scores] == job.prompt[1:]
    expected = logprobs.gather(1, torch.tensor(job.prompt[1:])[:, None])[:, 0]
    found = torch.tensor([scored.logprob for scored in job.prompt_scores])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_jobs_that_lose_their_pages_give_the_same_tokens(model):
    draw, updates = random.Random(0), []
    prompts = [draw.choices(range(37), k=length) for length in (250, 245, 252, 600, 5)]
    jobs = [new_job(prompt, 20, updates.append, prompt_scores=[]) for prompt in prompts]
    runner = runner_for(model, Limits(cache_tokens=768, max_batch=4))
    scheduler, computed, widest = runner.scheduler, 0, 0
    scheduler.jobs += jobs
    while step := scheduler.next_step():
        tokens = [part.tokens for part in step.values()]
        assert sum(map(len, tokens)) <= STEP_TOKENS
        computed, widest = computed + sum(map(len, tokens)), max(widest, len(step))
        scheduler.finish_step(step, runner.step(list(step.values())))

    assert widest == 3
    assert computed > sum(job.length for job in jobs), "no job had to start again"
    for job in jobs:
        assert job.output == shardload.generate(model, job.prompt, max_tokens=20).token_ids
        assert_scores_its_prompt(job, model(job.prompt))
    assert [update.ending for update in updates if update.ending] == ["length"] * len(jobs)
    assert scheduler.free_tokens == 768


@pytest.mark.parametrize("kind", ["gpt2", "mamba", "qwen3_5"])
def test_a_model_with_its_own_cache_scores_a_long_prompt_in_passes(kind, monkeypatch):
    model, prompt = stepped_model(kind), list(range(3, 14))
    monkeypatch.setattr("shardload.serving.server.scheduler.MAX_LOGITS", 5 * 256)
    runner, rows = runner_for(model, Limits()), []
    runner.scheduler.jobs += (jobs := [new_job(prompt, 3, id, prompt_scores=[]) for _ in "ab"])
    with torch.inference_mode():
        while step := runner.scheduler.next_step():
            rows += [part.rows for part in step.values()]
            runner.scheduler.finish_step(step, runner.step(list(step.values())))
        assert rows == [5, 5, 1, 1, 1] * 2
        for job in jobs:
            assert job.output == reference_tokens(model, prompt, 3)
            assert_scores_its_prompt(job, model(input_ids=torch.tensor([prompt])).logits[0])


def endings_after_a_failure(group, failing):
    model, updates = stepped_model("gpt2"), []
    model.parallel_group = group

    def fail_once(*_):
        hook.remove()
        raise IndexError("no such position")

    if group.rank in failing:
        hook = model.register_forward_pre_hook(fail_once)
    rank = Rank(runner_for(model, Limits()))
    if len(failing) < group.size:
        with mock.patch("shardload.serving.server.runners._SAME_FAILURE_SECONDS", 0):
            try:
                rank.step(([1], [], 0))
            except (StepFailed, IndexError) as error:
                group.store.add("shardload/failed_steps", -1)  # The ranks serve other tests too.
                return type(error).__name__
    elif group.rank == 0:
        engine = Engine(rank)
        for _ in range(2):
            engine.submit(new_job([1, 2], 1, updates.append))
        engine.run(lambda: len(updates) < 2)
        group.store.delete_key("shardload/failed_steps")
    else:
        rank.follow()
    return [update.ending for update in updates]


def test_the_server_goes_on_only_if_the_model_failed_on_every_rank(ranks):
    assert ranks.run(2, endings_after_a_failure, [0, 1]) == [["failed", "length"], []]
    assert ranks.run(2, endings_after_a_failure, [1]) == [[], "IndexError"]


def test_logits_that_are_not_finite_fail_only_their_job(model):
    updates = []
    scheduler = runner_for(model, Limits(cache_tokens=512)).scheduler
    scheduler.jobs += [new_job([1], 1, updates.append) for _ in range(2)]
    scheduler.finish_step(scheduler.next_step(), torch.tensor([[torch.nan, 0], [0, 1]]))
    assert [update.ending for update in updates] == ["failed", "length"]


def test_a_commit_waits_for_the_jobs_that_were_accepted(llama, tmp_path):
    tiny_model("llama", seed=1).save_pretrained(tmp_path / "other")
    model = shardload.from_pretrained(llama, device="cpu")
    old = shardload.generate(model, TOKENS, max_tokens=10).token_ids
    engine = Engine(Rank(runner_for(model, Limits(cache_tokens=256, max_batch=1))))
    started = engine.stage(Weights(str(tmp_path / "other")))
    engine.run(lambda: not started.done())
    started.result().result.result()

    running, waiting = jobs = [new_job(TOKENS, 10, lambda _: None) for _ in range(2)]
    for job in jobs:
        engine.submit(job)
    engine.run(lambda: not running.output)
    committed = engine.commit()
    engine.run(lambda: not committed.done())
    assert running.output == waiting.output == old
    assert shardload.generate(model, TOKENS, max_tokens=10).token_ids != old


def test_a_rank_notices_that_its_torchrun_has_gone(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr(os, "getppid", itertools.chain([2], itertools.repeat(1)).__next__)
    reasons = queue.SimpleQueue()
    with Heartbeat(None, 0, 1, reasons.put):
        assert reasons.get(timeout=120) == "torchrun has gone"


def orders_while_idle(group, source):
    model = shardload.from_pretrained(source, group=group, device="cpu")
    rank = Rank(runner_for(model, Limits(cache_tokens=256)))
    with mock.patch.object(rank, "share", wraps=rank.share) as share:
        if group.rank == 0:
            Engine(rank).run(iter([True, True, False]).__next__)
        else:
            rank.follow()
    return share.call_count


def test_idle_ranks_keep_hearing_from_rank_0_so_that_no_wait_times_out(ranks, llama_original):
    assert ranks.run(2, orders_while_idle, llama_original) == [3, 3]
