"""An append also ends a round whose marks do not fit in a cursor, which then holds that round instead."""

from collections import Counter

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import plain, write_samples
from tests.full import slow
from tests.internals.order import no_room_for_marks
from tests.loading.test_recipe_appends import loaders, tokens_in, write
from tests.loading.test_recipes import take
from tests.specified import cursor_message, cursor_text

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@slow
def test_new_samples_come_first_in_a_round_of_hundreds_of_thousands(tmp_path):
    def append(name, ids):
        mode = "append" if (tmp_path / name).exists() else "create"
        write_samples(tmp_path / name, ({"tokens": [n] * (1 + n % 2)} for n in ids), mode=mode)

    def run(state, world_size):
        sources = {name: tmp_path / name for name in ("own", "other")}
        return loaders(sources, 150, state, world_size, {"own": 3, "other": 1}, max_tokens=1500)

    def ids_by_step(steps):
        return [np.concatenate([batch["tokens"][:, 0] for batch in step]) for step in steps]

    append("own", range(50_000))
    append("other", range(100_000, 120_000))
    earlier = ids_by_step(take(before := run(None, 2), 70))
    append("own", range(50_000, 55_000))
    after = run(before[0].state_dict(), 3)
    state = after[0].state_dict()
    assert cursor_message(state["cursor"]).ended
    assert len(state["cursor"]) < 700
    batches = take(after)
    assert plain(take(run(state, 3), 10)) == plain(batches[:10])
    later = ids_by_step(batches)
    first_repeat = next(number for number, ids in enumerate(later) if ids.min() < 50_000)
    assert np.isin(np.arange(50_000, 55_000), np.concatenate(later[: first_repeat + 1])).all()
    counts = np.bincount(np.concatenate(earlier + later))
    assert np.ptp(counts[:50_000]) <= 1
    assert np.ptp(counts[100_000:]) <= 1


class Run:
    """Two sources, of which `own` has grown at step 10, in a round that the cursor holds."""

    def __init__(self, folder):
        self.own, self.other = write(folder / "own", range(150)), write(folder / "other", range(5000, 5070))
        take(before := self.resumed(None), 10)
        write(self.own, range(150, 170))
        with no_room_for_marks():
            self.state = self.resumed(before[0].state_dict())[0].state_dict()
        assert cursor_message(self.state["cursor"]).ended

    def resumed(self, state, weights=None, **sources):
        sources = sources or {"own": self.own, "other": self.other}
        return loaders(sources, 150, state, 2, weights, max_tokens=100)


def test_a_source_of_a_stored_round_stays_listed_until_the_others_have_given_their_rest(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(ss.CursorMismatchError, match=r"ended a round at step 10.*'other'\. Keep that listed"):
        run.resumed(run.state, own=run.own)
    take(ranks := run.resumed(run.state, {"own": 1}))
    longer = loaders({"own": run.own}, 160, ranks[0].state_dict(), 2, max_tokens=100)
    assert len(take(longer)) == 10


def test_a_source_of_a_stored_round_may_be_narrowed(tmp_path):
    run = Run(tmp_path)
    sources = {"own": run.own, "other": ss.open(run.other).where("label", "!=", 1)}
    take(ranks := run.resumed(run.state, **sources), 2)
    again = run.resumed(ranks[0].state_dict(), **sources)
    batches = take(ranks)
    assert plain(batches) == plain(take(again))
    others = {token // 100 - 1 for step in batches for token in tokens_in(step) if token > 500_000}
    assert others == {n for n in range(5000, 5070) if n % 3 != 1}


def test_a_stored_round_is_refused_without_the_views_that_its_sources_had(tmp_path):
    run = Run(tmp_path)
    message = cursor_message(run.state["cursor"])
    message.ended[0].sources[0].data = bytes(8)
    with pytest.raises(ss.CursorMismatchError, match="needs the view that 'other' had then"):
        run.resumed({"cursor": cursor_text(message)})


def test_a_stored_round_that_comes_out_differently_is_refused(tmp_path):
    run = Run(tmp_path)
    message = cursor_message(run.state["cursor"])
    assert run.resumed({"cursor": cursor_text(message)})
    message.ended[0].sources[0].offset += 1
    with pytest.raises(ss.CursorMismatchError, match="came out differently"):
        run.resumed({"cursor": cursor_text(message)})


def test_a_stored_round_that_was_grouped_by_replaced_values_is_refused(tmp_path):
    def group(url, replace):
        ss.add_fields(url, lambda sample: {"kind": sample["label"] % (2 + replace)}, index=["kind"], replace=replace)

    def run(state, **options):
        return loaders({"own": own, "other": other}, 150, state, 2, batch_size=6, **options)

    own, other = write(tmp_path / "own", range(150)), write(tmp_path / "other", range(5000, 5070))
    for url in (own, other):
        group(url, replace=False)
    take(before := run(None, group_by="kind"), 10)
    samples = ({"tokens": [n], "label": 0, "kind": 0} for n in range(20))
    write_samples(own, samples, mode="append")
    with no_room_for_marks():
        state = run(before[0].state_dict())[0].state_dict()
    group(other, replace=True)
    with pytest.raises(ss.CursorMismatchError, match='formed by "kind", whose values have been replaced'):
        run(state)


@slow
def test_stored_rounds_may_rest_on_each_other(tmp_path):
    state, counts = None, Counter()
    for number, size in enumerate(range(40, 64, 2)):
        write(tmp_path, range(size - 2 if state else 0, size))
        with no_room_for_marks():
            ranks = loaders({"own": tmp_path}, 100, state, max_tokens=100)
        counts.update(token for step in take(ranks, 3) for token in tokens_in(step))
        assert not state or (100 * size in counts and 100 * size - 100 in counts)
        state = ranks[0].state_dict()
        assert len(cursor_message(state["cursor"]).ended) == number
    counts.update(token for step in take(ranks) for token in tokens_in(step))
    assert np.ptp([counts[100 * n] for n in range(1, 41)]) <= 1
