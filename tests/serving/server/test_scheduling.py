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
from shardload.parallel.kv_cache import CachedSequence
from shardload.serving.sampling import Sampler
from shardload.serving.server.engine import Engine, Rank
from shardload.serving.server.liveness import Liveness
from shardload.serving.server.scheduler import STEP_TOKENS, Job, Scheduler
from shardload.serving.server.settings import Weights
from shardload.serving.text_stream import TextStream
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


def new_job(prompt, max_tokens, emit):
    return Job(prompt, max_tokens, Sampler(), TextStream(decode_bytes), (), emit)


def test_jobs_that_lose_their_pages_give_the_same_tokens(model):
    draw, updates = random.Random(0), []
    prompts = [draw.choices(range(37), k=length) for length in (250, 245, 252, 600, 5)]
    jobs = [new_job(prompt, 20, updates.append) for prompt in prompts]
    cache = model.new_cache(3)
    scheduler, computed, widest = Scheduler(cache, max_batch=4), 0, 0
    scheduler.jobs += jobs
    while step := scheduler.next_step():
        tokens = list(step.values())
        assert sum(map(len, tokens)) <= STEP_TOKENS
        computed, widest = computed + sum(map(len, tokens)), max(widest, len(step))
        sequences = [CachedSequence(list(job.cached.pages), job.cached.length) for job in step]
        scheduler.finish_step(step, model.step(tokens, cache, sequences))

    assert widest == 3
    assert computed > sum(job.length for job in jobs), "no job had to start again"
    for job in jobs:
        assert job.output == shardload.generate(model, job.prompt, max_tokens=20).token_ids
    assert [update.ending for update in updates if update.ending] == ["length"] * len(jobs)
    assert cache.free_pages == 3


def test_logits_that_are_not_finite_fail_only_their_job(model):
    updates = []
    scheduler = Scheduler(model.new_cache(2), max_batch=2)
    scheduler.jobs += [new_job([1], 1, updates.append) for _ in range(2)]
    scheduler.finish_step(scheduler.next_step(), torch.tensor([[torch.nan, 0], [0, 1]]))
    assert [update.ending for update in updates] == ["failed", "length"]


def test_a_commit_waits_for_the_jobs_that_were_accepted(llama, tmp_path):
    tiny_model("llama", seed=1).save_pretrained(tmp_path / "other")
    model = shardload.from_pretrained(llama, device="cpu")
    old = shardload.generate(model, TOKENS, max_tokens=10).token_ids
    engine = Engine(Rank(model, model.new_cache(1)), max_batch=1)
    started = engine.stage(Weights(str(tmp_path / "other")))
    engine.run(lambda: not started.done())
    started.result().result()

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
    with Liveness(shardload.ParallelGroup(), reasons.put):
        assert reasons.get(timeout=120) == "torchrun has gone"


def orders_while_idle(group, source):
    model = shardload.from_pretrained(source, group=group, device="cpu")
    rank = Rank(model, model.new_cache(1))
    with mock.patch.object(rank, "share", wraps=rank.share) as share:
        if group.rank == 0:
            Engine(rank, max_batch=1).run(iter([True, True, False]).__next__)
        else:
            rank.follow()
    return share.call_count


def test_idle_ranks_keep_hearing_from_rank_0_so_that_no_wait_times_out(ranks, llama_original):
    assert ranks.run(2, orders_while_idle, llama_original) == [3, 3]
