import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from streamshard.format.nested import offsets_of, spans
from streamshard.order.epoch import Epoch
from streamshard.order.packing import pack
from streamshard.order.settings import Layout, Leg, Settings
from tests.full import cases
from tests.order import epochs


def places_of(samples, starts, sizes, lengths):
    """Each token as its position among all tokens."""
    assert (starts + sizes <= lengths[samples]).all()
    return spans(offsets_of(lengths)[samples] + starts, sizes)


@given(epochs.lengths(), st.sampled_from([1, 7, 64, 256, 1000]), st.booleans(), st.booleans())
def test_every_token_lies_in_one_row(lengths, width, whole, vary):
    pieces = pack(lengths, width, whole, vary)
    assert np.array_equal(
        np.sort(places_of(pieces.samples, pieces.starts, pieces.lengths, lengths)), np.arange(lengths.sum())
    )
    assert (pieces.lengths > 0).all()
    assert (np.diff(pieces.rows) >= 0).all()
    used = np.bincount(pieces.rows, pieces.lengths)
    assert ((used > 0) & (used <= width)).all()
    if whole:
        assert np.array_equal(np.bincount(pieces.samples, minlength=len(lengths)), -(-lengths // width))
    else:
        assert len(used) == -(-lengths.sum() // width)


def test_few_samples_that_fit_are_cut():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.9, 4096).clip(8, 4096).astype(np.int64)
    cut = np.bincount(pack(lengths, 2048, False).samples) > 1
    assert cut[lengths <= 2048].mean() < 0.02


def delivered(epoch, lengths, stop=None):
    places = [np.zeros(0, np.int64)]
    for rank in range(epoch.layout.world_size):
        steps = range(epoch.first_step, epoch.length(rank) if stop is None else stop)
        assert epoch.length(rank) == epoch.length(0)
        for lane in set(epoch.lanes(steps, rank)):
            for share in epoch.batches(steps, rank, lane):
                real = share.pieces[~share.filler]
                places.append(places_of(real.samples, real.starts, real.lengths, lengths))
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
    population, fixed = epochs.population_of(lengths, 300), Settings(3, shuffle, pack=24, pack_whole=whole, order=order)
    legs, places = (), []
    for last in (False, False, True):
        ranks = data.draw(st.sampled_from([1, 2, 3]))
        layout = Layout(
            ranks, (data.draw(st.sampled_from([3, 50])),) * ranks, 0, data.draw(st.sampled_from([0, 500_000]))
        )
        epoch = Epoch(population, fixed, 0, layout, legs)
        stop = epoch.length(0) if last else data.draw(st.integers(epoch.first_step, epoch.length(0)))
        places += delivered(epoch, lengths, stop)
        legs += (Leg(layout, stop - epoch.first_step),)
    assert np.array_equal(np.sort(np.concatenate(places)), np.arange(lengths.sum()))


@settings(max_examples=cases(100))
@given(epochs.samples(by_tokens=st.just(True)), st.sampled_from([50, 300]), st.booleans(), st.sampled_from([1, 3]))
def test_a_mix_by_tokens_gives_each_source_exactly_its_tokens_in_every_epoch(samples, width, shuffle, ranks):
    population, steps = samples.population, set()
    first_tokens = offsets_of(samples.lengths)[population.first_ids]
    for number in range(2):
        epoch = Epoch(population, Settings(3, shuffle, pack=width, order=2), number, Layout(ranks, (4,) * ranks))
        places = np.concatenate(delivered(epoch, samples.lengths))
        given_tokens = np.diff([(places < first).sum() for first in first_tokens]).tolist()
        assert given_tokens == [portion.tokens or 0 for portion in population.portions]
        steps.add(epoch.length(0))
    assert len(steps) == 1
