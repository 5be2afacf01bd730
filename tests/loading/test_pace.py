"""The pauses between blocks, on a clock that only the pauses move."""

import itertools
import types

import pytest

from streamshard.loading import pace as pacing

STEP = 0.02


class Loop:
    """A training loop that takes a step every STEP seconds. It stands in for the event that pauses wait on."""

    def __init__(self, monkeypatch, steps=10_000):
        self.now, self.taken = 0.0, 0
        monkeypatch.setattr(pacing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        self.pace = pacing.Pace(steps, ["lane"], self)

    def wait(self, seconds):
        self.now += seconds
        self.taken += len(list(itertools.islice(self.pace.ticks, int(self.now / STEP) - self.taken)))

    def load(self, blocks, pace=None, seconds_a_block=0):
        """The steps that go by while a window loads."""
        before = self.taken
        for _ in range(blocks):
            self.wait(seconds_a_block)
            (pace or self.pace).pause(blocks)
        return self.taken - before


@pytest.mark.parametrize(("stock", "blocks"), [(20, 64), (200, 128), (5000, 128), (5000, 20_000)])
def test_a_window_loads_over_many_steps_and_well_before_it_is_needed(monkeypatch, stock, blocks):
    loop = Loop(monkeypatch)
    loop.wait(STEP * 2.5)
    loop.pace.due["lane"] = loop.taken + stock
    assert min(stock / 5, blocks - 2) <= loop.load(blocks) <= stock / 2


def test_nothing_pauses_while_the_loop_waits(monkeypatch):
    loop = Loop(monkeypatch)
    loop.wait(STEP * 50)
    loop.pace.due["lane"] = loop.taken
    assert (loop.load(1000), loop.now) == (0, STEP * 50)


def test_slow_storage_is_not_slowed_further(monkeypatch):
    loop = Loop(monkeypatch)
    loop.wait(STEP * 2.5)
    loop.pace.due["lane"] = 100
    loop.load(100, seconds_a_block=0.015)
    assert loop.now == pytest.approx(STEP * 2.5 + 1.5)


def test_the_next_epoch_loads_over_the_last_steps_of_this_one(monkeypatch):
    loop = Loop(monkeypatch, steps=300)
    loop.wait(STEP * 100)
    loop.pace.due.clear()
    coming = pacing.Pace(300, ["lane"], loop)
    coming.follow(loop.pace)
    assert 40 <= loop.load(128, coming) <= 100


def test_a_pause_ends_soon_after_the_loop_has_caught_up(monkeypatch):
    loop = Loop(monkeypatch)
    loop.wait(STEP * 2.5)
    loop.pace.due["lane"] = 5000
    loop.load(10)
    began = loop.now
    loop.wait = lambda seconds: (Loop.wait(loop, seconds), loop.pace.due.update(lane=0))[0]
    loop.pace.pause(10)
    assert loop.now - began == pytest.approx(0.02)
