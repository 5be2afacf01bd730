"""Ways of dealing an epoch to ranks that have hung other loaders, or lost or repeated samples."""

import pytest
import torch
import torch.distributed as dist

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import slow
from tests.processes import run_on_ranks
from tests.scenarios.loaders import make_loader, make_ranks, samples, take
from tests.specified import shards_of

pytestmark = slow


def on_four_processes(url):
    replica = dist.get_rank() % 2
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
    loader = make_loader(url, batch_size=5, rank=replica, world_size=2)
    ss.distributed.check_agreement(loader)
    batches, totals = [], []
    for batch in loader:
        total = torch.tensor(len(batch["_id"]))
        dist.all_reduce(total, group=pair)
        batches.append(plain(batch))
        totals.append(total.item())
    return batches, totals


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    url = tmp_path_factory.mktemp("data")
    for first, count in [(0, 70), (70, 24), (94, 7)]:
        write_tokens(url, long_tailed(count), first_id=first, mode="append" if first else "create")
    assert len(shards_of(url)) == 3
    return run_on_ranks(on_four_processes, 4, url)


def test_unequal_shards_give_equal_steps_with_a_collective_at_each(results):
    for batches, totals in results:
        assert len(batches) == 11
        assert totals[:9] == [10] * 9
        assert sum(totals) == 101


def test_batches_are_identical_within_a_replica_and_disjoint_between_replicas(results):
    assert results[0] == results[2]
    assert results[1] == results[3]
    assert samples([batch["_id"] for batches, _ in results[:2] for batch in batches]) == list(range(101))


def test_one_small_shard_feeds_every_rank_and_worker(tmp_path):
    runs = [take(loader) for loader in make_ranks(write_tokens(tmp_path, [3] * 40), 2, workers=4, batch_size=2)]
    assert [len(batches) for batches in runs] == [10, 10]
    assert samples(*runs) == list(range(40))


@pytest.mark.parametrize("tail", ["even", "uneven"])
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_evaluation_counts_each_sample_once_on_any_number_of_ranks(tmp_path, world_size, batch_size, tail):
    loaders = make_ranks(write_tokens(tmp_path, [3] * 103), world_size, batch_size=batch_size, shuffle=False, tail=tail)
    batches = [batch for loader in loaders for batch in loader]
    counted = [batch["id"][~batch["_filler"]] if "_filler" in batch else batch["id"] for batch in batches]
    assert sorted(torch.cat(counted).tolist()) == list(range(103))


@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("sizes", [[60, 40], [1, 9, 5]])
def test_each_rank_can_have_its_own_batch_size(tmp_path, sizes, bucket):
    url = write_tokens(tmp_path, long_tailed(1003), block_size=4096)
    runs = [take(loader) for loader in make_ranks(url, len(sizes), batch_size=sizes, bucket=bucket)]
    assert samples(*runs) == list(range(1003))
    for size, batches in zip(sizes, runs, strict=True):
        assert len(batches) == -(-1003 // sum(sizes))
        assert {len(ids) for ids in batches[:-2]} == {size}
        assert max(map(len, batches)) == size


@pytest.mark.parametrize("sizes", [[], [60], [60, 30, 10]])
def test_a_batch_size_list_of_the_wrong_length_is_refused_on_every_rank(tmp_path, sizes):
    url = write_tokens(tmp_path, [3] * 10)
    for rank in range(2):
        with pytest.raises(ss.SettingsError, match=f"lists {len(sizes)} sizes, but the world size is 2"):
            ss.Dataset(url, batch_size=sizes, rank=rank, world_size=2)
