"""Released datasets and cursors give the same batches for good. On a failure, mend the code and never the pins."""

import itertools
import shutil

import numpy as np
import pytest

import streamshard as ss
from tests.full import slow
from tests.golden import cases, orders
from tests.golden.pins import FIRST, command, pinned, remove

PINS, DRAWS = pinned("orders"), pinned("draws")
QUICK = orders.QUICK + orders.QUICK_2
RUNS = [pytest.param(run, marks=[slow] * (run not in QUICK)) for run in orders.RUNS + orders.RUNS_2]
BUDGETS = ["budget", "budget with a row limit"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@pytest.mark.parametrize("run", RUNS)
def test_a_run_keeps_its_batches_ids_and_length(run):
    assert orders.batches(orders.datasets(run, 2)) == PINS[run]["batches"]
    assert orders.planned(run) == PINS[run]["planned"]


def test_a_released_cursor_takes_a_narrower_source_of_its_mix_once_it_is_saved_again():
    run = "mix, budget"
    tokens, *others = orders.three()
    narrow = ss.mix([tokens.exclude([3]), *others], [6, 0.5, 4], size=500)
    (dataset, _), state = orders.datasets(run, 2, resuming=True), {"cursor": PINS[run]["cursor"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(orders.SOURCES, "mix", lambda: narrow)
        narrowed, _ = orders.datasets(run, 2, resuming=True)
    with pytest.raises(ss.CursorMismatchError, match="save it again"):
        narrowed.load_state_dict(state)
    dataset.load_state_dict(state)
    narrowed.load_state_dict(dataset.state_dict())
    assert narrowed.state_dict() != dataset.state_dict()


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"max_tokens": 600}, {"batch_size": 2, "pack": 64}], ids=str)
def test_a_run_of_the_first_order_can_exclude_samples(options):
    def pieces(batches):
        return [
            (int(n), int(size))
            for one in batches
            for n, size in zip(one["_id"].flatten(), one["tokens_lengths"].flatten(), strict=True)
        ]

    source = orders.stored("tokens")
    first = ss.Loader(ss.Dataset(source, order=1, with_ids=True, **options))
    seen = pieces(itertools.islice(first, 3))
    rest = ss.Loader(ss.Dataset(source.exclude(range(0, len(source), 2)), with_ids=True, **options))
    rest.load_state_dict(first.state_dict())
    later = pieces(rest)
    assert all(n % 2 for n, size in later if size)
    ids, sizes = np.array([(n, size) for n, size in seen + later if size]).T
    assert np.bincount(ids, sizes, len(source))[1::2].tolist() == source.lengths[1::2].tolist()


@pytest.mark.parametrize("run", RUNS)
def test_a_cursor_of_three_legs_resumes_alike_whichever_version_wrote_it(run):
    for cursor in {PINS[run]["cursor"], orders.cursor_of_three_legs(run)}:
        assert orders.rest_of_epoch(run, cursor) == PINS[run]["rest"]


@slow
@pytest.mark.parametrize("run", orders.LONG_RUNS + orders.LONG_RUNS_2)
def test_a_long_run_keeps_its_ids_before_and_after_a_cursor(run):
    assert orders.planned(run) == PINS[run]["planned"]
    assert orders.planned_after(run, PINS[run]["cursor"]) == PINS[run]["rest"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "lanes")) for name in cases.PLANS_2])
def test_a_large_plan_keeps_order_2(name):
    assert cases.planned(name, order=2) == pinned("plans")[name]


@pytest.mark.parametrize("name", orders.ODD_RANKS)
def test_ranks_that_get_unequal_shares_keep_their_batches(name):
    assert orders.odd_ranks(name) == PINS[name]


@pytest.mark.parametrize("name", orders.MODEL_INPUTS)
def test_a_ready_made_transform_gives_a_model_the_same_inputs(name):
    assert orders.model_inputs(name) == PINS[name]


def test_a_released_cursor_keeps_its_order_on_a_new_conversion_of_the_same_file(tmp_path):
    pin = PINS["converted anew"]
    assert orders.batches([orders.converted_anew(tmp_path)], pin["cursor"]) == pin["rest"]


@pytest.fixture
def phrases(tmp_path, monkeypatch):
    """A copy of `phrases`, which its runs read in place of the golden one."""
    url = shutil.copytree(FIRST / "phrases", tmp_path / "phrases")
    monkeypatch.setitem(orders.SOURCES, "phrases", lambda: ss.open(url))
    return url


@pytest.mark.parametrize(("how", "flags"), [("budget", []), ("budget with a row limit", ["--batch-size", 120])])
def test_costs_saved_anew_give_the_released_length_without_reading_any_shard(how, flags, phrases):
    run = f"phrases, {how}, small buffer"
    command("plan", phrases, "--max-tokens", 600, *flags, "--save")
    remove(phrases, "shard-*")
    assert len(orders.datasets(run, 2)[0]) == PINS[run]["planned"][0]
    remove(phrases, "plan-*")
    with pytest.raises(ss.NotFoundError):
        len(orders.datasets(run, 2)[0])


@slow
@pytest.mark.parametrize("how", BUDGETS)
def test_the_order_is_the_same_with_and_without_released_costs(how, phrases):
    run = f"phrases, {how}, small buffer"
    assert orders.planned(run) == PINS[run]["planned"]
    remove(phrases, "costs-*")
    assert orders.planned(run) == PINS[run]["planned"]


def test_released_costs_are_cleaned_away_once_they_are_outdated(phrases):
    current = sorted(phrases.glob("costs-*"))
    shutil.copy(current[0], phrases / f"costs-{'0' * 32}-600-0.bin")
    command("clean", phrases)
    assert sorted(phrases.glob("costs-*")) == current


@pytest.mark.parametrize("name", orders.DRAWS | orders.DRAWS_2)
def test_transforms_draw_the_same_random_numbers(name):
    assert orders.drawn(name) == DRAWS[name]


@slow
@pytest.mark.parametrize("name", orders.DRAWS | orders.DRAWS_2)
def test_transforms_draw_the_same_random_numbers_in_workers(name):
    assert orders.drawn(name, workers=2) == DRAWS[name]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("name", ["single samples", "single samples, order 2"])
def test_transforms_draw_the_same_random_numbers_under_a_stock_dataloader(name, workers):
    assert orders.drawn(name, workers, stock=True) == DRAWS[name]
