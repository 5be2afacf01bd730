"""Shuffling, bucketing and mixing where other loaders have been reported to fail."""

import numpy as np

import streamshard as ss
from tests.datasets import ids_of, long_tailed, write_tokens
from tests.scenarios.loaders import make_loader, make_ranks, samples, take
from tests.specified import shards_of


def test_persistent_workers_follow_the_epoch_set_in_the_main_process(tmp_path):
    url = write_tokens(tmp_path, [3] * 200)

    def orders(persistent):
        loader = make_loader(url, workers=2, persistent=persistent, batch_size=10)
        for epoch in (5, 2, 9):
            loader.dataset.set_epoch(epoch)
            yield tuple(ids_of(loader))

    persistent = list(orders(True))
    assert len(set(persistent)) == 3
    assert persistent == list(orders(False))


def test_every_tenth_of_an_epoch_holds_both_halves_of_the_data(tmp_path):
    for shard in range(20):
        options = {"first_id": shard * 500, "mode": "append" if shard else "create"}
        url = write_tokens(tmp_path, long_tailed(500, shard), [shard // 10] * 500, **options)
    assert len(shards_of(url)) == 20
    shares = np.reshape(ids_of(make_loader(url, batch_size=50), "label"), (10, -1)).mean(1)
    assert np.abs(shares - 0.5).max() < 0.06


def test_no_batch_exceeds_the_budget(tmp_path):
    lengths = np.append(long_tailed(1999).clip(5), 900)
    batches = list(make_loader(write_tokens(tmp_path, lengths, block_size=4096), max_tokens=1024))
    assert max(batch["tokens"].numel() for batch in batches) <= 1024
    assert sorted(ids_of(batches)) == list(range(2000))


def test_the_length_asked_for_first_is_what_each_rank_gets(tmp_path):
    url = write_tokens(tmp_path, long_tailed(1000), block_size=4096)
    for options in ({"batch_size": 16, "bucket": True}, {"max_tokens": 2048}):
        loaders = make_ranks(url, 2, workers=2, **options)
        lengths = [len(loader) for loader in loaders]
        runs = [take(loader) for loader in loaders]
        assert [len(batches) for batches in runs] == lengths == lengths[::-1]
        assert samples(*runs) == list(range(1000))


def test_a_mix_holds_its_proportions_from_the_start(tmp_path):
    sources = [ss.open(write_tokens(tmp_path / str(seed), long_tailed(1000, seed), block_size=4096)) for seed in (0, 1)]
    origins = ids_of(make_loader(ss.mix(sources, weights=[1, 1]), batch_size=10), "_source")
    assert (len(origins), sum(origins)) == (2000, 1000)
    assert 120 <= sum(origins[:300]) <= 180


def test_a_filtered_run_resumes_exactly(tmp_path):
    url = write_tokens(tmp_path, long_tailed(1000), np.arange(1000) % 3, block_size=4096)

    def filtered(state=None, workers=3):
        return make_loader(ss.open(url).where("label", "==", 0), state, workers, batch_size=8)

    reference, before = take(filtered(workers=0)), filtered()
    assert samples(reference) == list(range(0, 1000, 3))
    assert take(before, 12) + take(filtered(before.state_dict())) == reference
