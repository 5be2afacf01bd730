"""Appends, narrowings, `set_weights`, edits and layouts drawn together, and checked on the delivered tokens."""

import itertools
import random
from collections import Counter

import pytest

import streamshard as ss
from tests.full import cases, slow
from tests.internals.order import no_room_for_marks
from tests.loading.test_recipe_appends import all_tokens, tokens_in, write
from tests.loading.test_recipes import ranks_of, take
from tests.specified import cursor_message

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.
FIXED = [{"batch_size": 2}, {"batch_size": 5}]
BUDGET = [{"max_tokens": 40}, {"max_tokens": 70}]
KINDS = {
    "fixed": FIXED,
    "packed": [{"pack": 16, "batch_size": 2}, {"pack": 40, "batch_size": 1}, {"pack": 7, "batch_size": 3}],
    "whole": [{"pack": 20, "batch_size": 2, "pack_whole": True}, {"pack": 48, "batch_size": 1, "pack_whole": True}],
    "budget": BUDGET,
    "bucketed": [{"batch_size": 4, "bucket": True}],
    "groups": [{"batch_size": 4, "group_by": "label"}],
    "any": [*FIXED, *BUDGET, {"batch_size": 4, "bucket": True}],
}
PHASE_OPTIONS = ("pack", "batch_size", "max_tokens")
FIRST_SIZE = 30
FIRST_IDS = {"one": 0, "two": 5000}


class Growing:
    """A source that gains and loses samples, and the tokens that it has given."""

    def __init__(self, url, first_id):
        self.url, self.first_id, self.size = url, first_id, 0
        self.removed, self.wanted, self.new, self.counts = set(), set(), set(), Counter()
        self.append(FIRST_SIZE)

    def opened(self):
        return ss.open(self.url).exclude(sorted(self.removed)) if self.removed else ss.open(self.url)

    def append(self, count):
        write(self.url, range(self.first_id + self.size, self.first_id + self.size + count))
        self.size += count
        known, self.wanted = self.wanted, all_tokens(self.opened())
        self.new |= self.wanted - known if self.counts else set()

    def remove(self, ids):
        self.removed |= set(ids)
        self.wanted = all_tokens(self.opened())
        self.new &= self.wanted

    def check(self, tokens, may_repeat):
        own = [token for token in tokens if 0 <= token // 100 - 1 - self.first_id < self.size]
        assert self.wanted.issuperset(own)
        self.counts.update(own)
        self.new -= set(own)
        assert may_repeat or not self.new or all(self.counts[token] == 1 for token in own)

    def check_even(self):
        """Between two rounds, none of the first samples is a pass ahead of another."""
        counts = [self.counts[token] for token in self.wanted if token // 100 <= self.first_id + FIRST_SIZE]
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("seed", range(cases(8)))
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[slow] * (kind not in ("packed", "any"))) for kind in KINDS])
def test_new_samples_come_first_and_nothing_is_lost_whatever_else_changes(tmp_path, kind, seed):
    check_drawn_changes(tmp_path, kind, seed)


@slow
@pytest.mark.parametrize("seed", range(8, 11))
@pytest.mark.parametrize("kind", ["budget", "bucketed", "groups", "any"])
def test_the_same_holds_in_rounds_that_are_too_large_to_mark(tmp_path, kind, seed):
    with no_room_for_marks():
        check_drawn_changes(tmp_path, kind, seed)


def check_drawn_changes(tmp_path, kind, seed):
    draw, state = random.Random(f"{kind} {seed}"), None
    sources = {name: Growing(tmp_path / name, first) for name, first in FIRST_IDS.items()}

    def weights():
        return {"one": draw.choice([1, 4]), "two": draw.choice([1, 2])}

    def advance(ranks, steps, more=0):
        """Takes steps of all virtual ranks, and `more` batches."""
        microsteps = options["virtual_ranks"] // len(ranks)
        first, taken = ranks[0].step, take(ranks, -ranks[0].step % microsteps + steps * microsteps + more)
        for _, own in itertools.groupby(enumerate(taken, first), lambda one: one[0] // microsteps):
            numbers, batches = zip(*own, strict=True)
            cursor = cursor_message(ranks[0].dataset.state_dict(numbers[0])["cursor"])
            # The step in which the new samples end may be spread over several by an edit in its midst.
            is_spread = not cursor.so_far and cursor.rounds[0].steps == 1
            tokens = [token for step in batches for token in tokens_in(step)]
            for source in sources.values():
                source.check(tokens, may_repeat=is_spread or len(batches) < microsteps)

    for leg in range(5):
        for source in sources.values() if leg else ():
            if draw.random() < 0.6:
                source.append(draw.choice([1, 12, 60]))
            if draw.random() < 0.3:
                source.remove(draw.sample(range(source.size), draw.choice([1, 5])))
        later = {name: value for name, value in draw.choice(KINDS[kind]).items() if name in PHASE_OPTIONS}
        phases = [ss.Phase(steps=25, weights=weights()), ss.Phase(steps=5000, weights=weights(), **later)]
        recipe = ss.Recipe({name: source.opened() for name, source in sources.items()}, phases, by="samples")
        world_size = draw.choice([1, 2, 3])
        options = {"seed": seed, "buffer_size": draw.choice([1500, 6000]), **draw.choice(KINDS[kind])}
        options["virtual_ranks"] = world_size * draw.choice([1, 1, 2])
        ranks = ranks_of(recipe, world_size, state, **options)
        for _ in range(draw.choice([0, 0, 2])):
            advance(ranks, draw.choice([0, 1, 3]))
            wanted = weights()
            assert len({loader.set_weights(wanted) for loader in ranks}) == 1
        advance(ranks, draw.choice([0, 1, 4, 15]), more=draw.choice([0, 1]))
        state = ranks[0].state_dict()
    again = ranks_of(recipe, world_size, state, **options)[-1]
    assert list(map(tokens_in, take([again], 5))) == list(map(tokens_in, take(ranks[-1:], 5)))
    ranks = ranks_of(recipe, world_size, state, **options)
    for _ in range(50):
        if not all(source.wanted <= source.counts.keys() for source in sources.values()):
            advance(ranks, 20)
    assert all(source.wanted <= source.counts.keys() for source in sources.values())
    if kind in ("budget", "bucketed", "groups"):
        advance(ranks, 40)  # A round that an append ended may have been uneven, which its leftover makes up for.
        while any(leg.steps for leg in cursor_message(ranks[0].state_dict()["cursor"]).rounds[0].legs):
            advance(ranks, 1)
        for source in sources.values():
            source.check_even()
