import pytest

import streamshard as ss
from tests.datasets import (
    assert_resumes_at_every_step,
    flip_bit,
    ids_of,
    long_tailed,
    tokens_of,
    write_samples,
    write_tokens,
)
from tests.full import slow
from tests.specified import blocks_of, shards_of

LENGTHS = long_tailed(1200, longest=200)
pytestmark = pytest.mark.filterwarnings("ignore:Skipping|Measuring|Batches will fill")


@pytest.fixture
def folder(tmp_path):
    write_tokens(tmp_path, LENGTHS, block_size=2000, shard_size=40_000)
    return tmp_path


def damage(folder, block):
    """Flips a bit in a block, and returns the ids in it."""
    place = blocks_of(folder)[block]
    flip_bit(folder / place.shard, place.offset + 40)
    return set(place.ids)


def epoch(folder, **options):
    ranks = [ss.Dataset(folder, rank=r, world_size=3, with_ids=True, on_corrupt="skip", **options) for r in range(3)]
    batches = [list(ss.Loader(dataset)) for dataset in ranks]
    assert [len(one) for one in batches] == [len(ranks[0])] * 3
    return [batch for one in batches for batch in one]


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"batch_size": 4, "shuffle": False, "buffer_size": 1},
        {"max_tokens": 400, "buffer_size": 30_000},
    ],
)
def test_only_the_damaged_samples_are_missing_and_steps_stay_equal(folder, options):
    clean = epoch(folder, **options)
    lost = damage(folder, 0) | damage(folder, 7)
    with pytest.raises(ss.CorruptDataError):
        list(ss.Dataset(folder, **options))
    with pytest.warns(UserWarning, match=r"Skipping samples 0 to .*shard-"):
        batches = epoch(folder, **options)
    for before, after in zip(clean, batches, strict=True):
        expected = [one for one in before["_id"].tolist() if one not in lost]
        assert after["_id"].tolist() == (expected or [-1])
        assert after["_filler"].tolist() == (after["_id"] < 0).tolist()
        sample = int(after["id"][0])
        assert after["tokens"][0, : LENGTHS[sample]].tolist() == tokens_of(sample, LENGTHS[sample]).tolist()


def test_damaged_lengths_cost_no_sample(folder):
    clean = ids_of(epoch(folder, max_tokens=400))
    shard = shards_of(folder)[1]
    flip_bit(folder / shard.name, shard.lengths_offset + 3)
    with pytest.warns(UserWarning, match="index is damaged"):
        assert ids_of(epoch(folder, max_tokens=400)) == clean


def test_a_truncated_shard_loses_only_its_end(folder):
    shard = folder / shards_of(folder)[0].name
    blocks = blocks_of(folder, shard.name)
    shard.write_bytes(shard.read_bytes()[: blocks[5].offset + 9])
    batches = epoch(folder, max_tokens=400)
    kept = [*range(blocks[5].ids.start), *range(blocks[-1].ids.stop, 1200)]
    assert sorted(one for one in ids_of(batches) if one >= 0) == kept


def test_a_run_that_skips_resumes_exactly(folder):
    damage(folder, 3)
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(folder, batch_size=200, on_corrupt="skip")), epochs=1)


def test_a_dataset_with_nothing_whole_is_an_error(tmp_path):
    write_samples(tmp_path, [{"x": n, "text": "a"} for n in range(5)])
    damage(tmp_path, 0)
    with pytest.raises(ss.CorruptDataError, match="verify"):
        list(ss.Dataset(tmp_path, batch_size=2, on_corrupt="skip"))


def test_filler_for_a_lost_batch_is_the_same_after_a_resume(folder):
    damage(folder, 3)
    dataset = ss.Dataset(folder, batch_size=1, on_corrupt="skip")
    whole = [(bool(batch["_filler"]), int(batch["id"])) for batch in dataset]
    step = max(step for step, (filler, _) in enumerate(whole) if filler)
    dataset.seek(step)
    assert [(bool(batch["_filler"]), int(batch["id"])) for batch in dataset] == whole[step:]
