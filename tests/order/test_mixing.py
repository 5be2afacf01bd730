"""Order 2 mixes well and plans no more memory than its buffer, whatever the data, the view and the batches."""

import hypothesis
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamshard.order.epoch import Epoch
from streamshard.order.population import Population
from streamshard.order.settings import Layout, Settings
from tests.full import cases
from tests.order import epochs

BUFFER, ROW = 128 << 20, 2048
# Each makes about 700 MB, as the lengths of the samples and the bytes that a token takes.
SHAPES = {
    "lognormal": lambda rng: (rng.lognormal(5.3, 0.9, 60_000).clip(8, 4096), 40),
    "sorted": lambda rng: (np.sort(rng.lognormal(5.3, 0.9, 60_000).clip(8, 4096)), 40),
    "a few huge": lambda rng: (np.where(rng.random(60_000) < 0.05, 4096, 10), 50),
    "tiny and then huge": lambda rng: (np.repeat([10, 4096], [8000, 4000]), 40),
    "longer than a row": lambda rng: (np.append(rng.integers(3000, 16_000, 2000), rng.integers(8, 800, 10_000)), 30),
}
BATCHES = {
    "fixed": (16, 0, {}),
    "bucketed": (16, 0, {"bucket": True}),
    "budget": (0, 16_384, {"bucket": True}),
    "packed": (4, 0, {"pack": ROW}),
}


@hypothesis.settings(max_examples=cases(60))
@given(
    st.sampled_from(sorted(SHAPES)),
    epochs.views.filter(lambda names: names.count("repeats") < 2),
    st.sampled_from(sorted(BATCHES)),
    st.sampled_from([1, 3]),
    st.integers(0, 99),
)
def test_every_rank_and_fifth_of_an_epoch_gets_the_same_mix_from_pools_that_fit(shape, views, batches, ranks, seed):
    lengths, token_bytes = SHAPES[shape](np.random.default_rng(0))
    lengths = lengths.astype(np.int64)
    sizes, portion = lengths * token_bytes, epochs.portion_of(lengths, views)
    rows, max_tokens, settings = BATCHES[batches]
    layout = Layout(ranks, (rows,) * ranks, max_tokens, BUFFER)
    population = Population([epochs.sized_index(lengths, sizes)], [portion])
    epoch = Epoch(population, Settings(seed, order=2, **settings), 0, layout)

    # The two kinds of data are the stored halves, by what fills a batch: rows, or else tokens.
    weights = np.ones(len(lengths)) if batches in ("fixed", "bucketed") else lengths
    running = np.cumsum(portion.expected * weights[portion.candidates])
    middle = portion.candidates[np.searchsorted(running, running[-1] / 2)]
    steps, totals = range(epoch.length(0)), np.zeros((ranks, 5, 2))
    for rank in range(ranks):
        largest = dict.fromkeys(epoch.lanes(steps, rank), 0)
        for lane in largest:
            for found in epoch.batches(steps, rank, lane):
                fifths = np.repeat(found.steps * 5 // len(steps), found.sizes)
                amounts = found.pieces.lengths if found.pieces else weights[found.ids]
                np.add.at(totals[rank], (fifths, 1 * (found.ids >= middle)), amounts)
                largest[lane] = max(largest[lane], sizes[np.union1d(found.ids, found.last_ids)].sum())
        assert sum(largest.values()) <= 1.25 * BUFFER + len(largest) * (4 << 20)
    parts = np.vstack([totals.sum(0), totals.sum(1)])
    np.testing.assert_allclose(parts[:, 0] / parts.sum(1), totals[..., 0].sum() / totals.sum(), rtol=0.25)
