import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.full import cases
from tests.internals.order import Epoch, Layout, Settings, pack
from tests.order import epochs
from tests.order.epochs import offsets_of


def places_of(samples, starts, sizes, lengths):
    """Each token as its position among all tokens."""
    assert (starts + sizes <= lengths[samples]).all()
    firsts = offsets_of(lengths)[samples] + starts
    return np.repeat(firsts - offsets_of(sizes)[:-1], sizes) + np.arange(sizes.sum())


@given(epochs.lengths(), st.sampled_from([1, 7, 64, 256, 1000]), st.booleans(), st.booleans())
def test_every_token_lies_in_one_row(lengths, width, whole, vary):
    rows, samples, starts, sizes = pack(lengths, width, whole, vary)
    assert np.array_equal(np.sort(places_of(samples, starts, sizes, lengths)), np.arange(lengths.sum()))
    assert (sizes > 0).all()
    assert (np.diff(rows) >= 0).all()
    used = np.bincount(rows, sizes)
    assert ((used > 0) & (used <= width)).all()
    if whole:
        assert np.array_equal(np.bincount(samples, minlength=len(lengths)), -(-lengths // width))
    else:
        assert len(used) == -(-lengths.sum() // width)


def test_few_samples_that_fit_are_cut():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.9, 4096).clip(8, 4096).astype(np.int64)
    cut = np.bincount(pack(lengths, 2048, False)[1]) > 1
    assert cut[lengths <= 2048].mean() < 0.02


def delivered(epoch, lengths, stop=None):
    places = [np.zeros(0, np.int64)]
    for rank in range(epoch.layout.world_size):
        assert epoch.length(rank) == epoch.length(0)
        for load in epoch.loads(rank, stop):
            real = ~load.filler
            places.append(places_of(load.ids[real], load.starts[real], load.lengths[real], lengths))
    return places


@settings(max_examples=cases(80))
@given(
    st.data(),
    st.sampled_from([0, 5, 900, 13_000]),
    st.sampled_from(sorted(epochs.SHAPES)),
    st.booleans(),
    st.booleans(),
    epochs.orders,
)
def test_every_token_comes_once_through_changes_of_layout(data, count, shape, shuffle, whole, order):
    lengths = epochs.SHAPES[shape](np.random.default_rng(1), count).astype(np.int64) // 8
    sources, fixed = [epochs.even_source(lengths, 300)], Settings(3, shuffle, pack=24, pack_whole=whole, order=order)
    legs, places = (), []
    for last in (False, False, True):
        ranks = data.draw(st.sampled_from([1, 2, 3]))
        layout = Layout(
            ranks, (data.draw(st.sampled_from([3, 50])),) * ranks, 0, data.draw(st.sampled_from([0, 500_000]))
        )
        epoch = Epoch(sources, fixed, 0, layout, legs)
        stop = epoch.length(0) if last else data.draw(st.integers(epoch.first_step, epoch.length(0)))
        places += delivered(epoch, lengths, stop)
        legs += ((layout, stop - epoch.first_step),)
    assert np.array_equal(np.sort(np.concatenate(places)), np.arange(lengths.sum()))


@settings(max_examples=cases(100))
@given(epochs.samples(by_tokens=st.just(True)), st.sampled_from([50, 300]), st.booleans(), st.sampled_from([1, 3]))
def test_a_mix_by_tokens_gives_each_source_exactly_its_tokens_in_every_epoch(samples, width, shuffle, ranks):
    sources, steps = samples.sources, set()
    first_tokens = offsets_of(samples.lengths)[samples.first_ids]
    for number in range(2):
        epoch = Epoch(sources, Settings(3, shuffle, pack=width, order=2), number, Layout(ranks, (4,) * ranks))
        places = np.concatenate(delivered(epoch, samples.lengths))
        given_tokens = np.diff([(places < first).sum() for first in first_tokens]).tolist()
        assert given_tokens == [source.tokens or 0 for source in sources]
        steps.add(epoch.length(0))
    assert len(steps) == 1
