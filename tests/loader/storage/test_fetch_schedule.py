"""The schedule of fetches, played by ranks that move in any order."""

import random

import pytest

from shardload.loader.core.errors import UsageError
from shardload.loader.storage.fetch_schedule import (
    FETCH_VARIABLE,
    FetchBudget,
    host_bytes,
    make_schedule,
    merged,
)

MB = 1 << 20


def random_needs(rng):
    def ranges():
        starts = [rng.randrange(60 * MB) for _ in range(rng.randrange(4))]
        return merged((rng.choice("ab"), at, at + rng.randrange(1, 6 * MB)) for at in starts)

    return {
        rank: {("", batch): ranges() for batch in sorted(rng.sample(range(30), rng.randrange(20)))}
        for rank in rng.sample(range(16), rng.randint(1, 8))
    }


def play(schedule, needs, rng):
    """Yields (rank, wave, what is in its slots). A fetch may start as early as it is allowed to."""
    batches = {rank: sorted(of_rank) for rank, of_rank in needs.items()}
    queues = {rank: [f for f in schedule.fetches if f.owner == rank] for rank in needs}
    passed, slots, arrived = dict.fromkeys(needs, -1), {}, set()

    def held(rank):
        return schedule.held.get((rank, schedule.numbers[batches[rank][0]]), [])

    while any(batches.values()):
        running = [rank for rank in needs if batches[rank]]  # One that has left fetches no more.
        fetchers = [
            rank
            for rank in running
            if queues[rank]
            and all(passed[r] >= batch for r, batch in queues[rank][0].after.items())
        ]
        readers = [rank for rank in running if arrived.issuperset(held(rank))]
        assert fetchers or readers, "deadlock"
        if fetchers and (not readers or rng.random() < 0.8):
            arrived.add(fetch := queues[rng.choice(fetchers)].pop(0))
            slots[fetch.slot] = fetch
        else:
            rank = rng.choice([readers[0], rng.choice(readers)])
            yield rank, batches[rank][0], [slots[fetch.slot] for fetch in held(rank)]
            passed[rank] = schedule.numbers[batches[rank].pop(0)]


@pytest.mark.parametrize("slots", [1, 2, 5, 40, 400])
def test_no_order_of_the_ranks_deadlocks_or_overwrites_a_slot_that_is_needed(slots):
    for seed in range(30):
        rng = random.Random(seed)
        needs = random_needs(rng)
        schedule = make_schedule(needs, 2 * MB, slots)
        assert all(f.slot < slots and 0 < f.stop - f.start <= 2 * MB for f in schedule.fetches)
        for rank, batch, found in play(schedule, needs, rng):
            assert found == schedule.held.get((rank, schedule.numbers[batch]), [])
            if slots == 400:
                for file, start, stop in needs[rank][batch]:
                    parts = (
                        min(stop, f.stop) - max(start, f.start) for f in found if f.file == file
                    )
                    assert sum(max(part, 0) for part in parts) == stop - start


def test_tensors_that_are_used_out_of_order_are_still_fetched_once():
    order = random.Random(0).sample(range(100), 100)
    batches = {("", n): [("a", at * 11 * MB, (at + 1) * 11 * MB)] for n, at in enumerate(order)}
    fetches = make_schedule({0: batches}, 8 * MB, 10).fetches
    assert sum(fetch.stop - fetch.start for fetch in fetches) == 1100 * MB


def test_the_default_allows_forty_ranges_of_8_mib(monkeypatch):
    monkeypatch.delenv(FETCH_VARIABLE, raising=False)
    for ranks in 1, 4, 8:
        budget = FetchBudget.of(host_bytes(), ranks)
        assert budget.span_bytes == 8 * MB and budget.slots >= 40
        assert budget.slots * budget.span_bytes + ranks * budget.threads * 4 * MB < 512e6


@pytest.mark.parametrize("text", ["0", "15", "1.5", "1GB", "-1"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv(FETCH_VARIABLE, text)
    with pytest.raises(UsageError, match=f"{FETCH_VARIABLE} is .* from 16 up"):
        host_bytes()
