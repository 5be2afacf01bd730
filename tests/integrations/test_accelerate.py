import pytest


@pytest.mark.parametrize("way", ["integration", "stock"])
@pytest.mark.parametrize("step", [3, 10])
def test_the_next_step_follows_a_restore_whatever_was_fetched_ahead(ranks, way, step):
    for rank in ranks:
        assert rank.first[way] == rank.first["reference"]
        assert rank.second[way, step] == rank.first["reference"][step:]


@pytest.mark.parametrize("case", ["prepared", "left whole"])
@pytest.mark.parametrize("dispatch", [None, False])
def test_all_400_samples_arrive_once_through_prepare(ranks, case, dispatch):
    assert [len(rank.first[case, dispatch]) for rank in ranks] == [25, 25]
    seen = [sample for rank in ranks for batch in rank.first[case, dispatch] for sample in batch]
    assert sorted(seen) == list(range(400))


def test_a_second_split_is_refused_on_every_rank(ranks):
    for rank in ranks:
        assert ["a second time" in message for message in rank.first["refused"]] == [True] * 5


def test_a_dataset_made_before_the_process_group_gets_its_rank(ranks):
    assert all(rank.first["early"] == rank.first["reference"] for rank in ranks)


@pytest.mark.parametrize("way", ["integration", "stock"])
@pytest.mark.parametrize("batch_size", [1, 8], ids=["filler", "unequal batches"])
def test_gather_for_metrics_gives_each_of_101_samples_once(ranks, way, batch_size):
    for rank in ranks:
        assert rank.first["gathered", way, batch_size] == (list(range(101)), list(range(101)), 101)


@pytest.mark.parametrize("way", ["integration", "stock"])
def test_an_epoch_ends_a_group_of_accumulated_batches(ranks, way):
    assert all(rank.first["accumulated", way] == [False, True, True] * 2 for rank in ranks)


@pytest.mark.parametrize("way", ["integration", "stock"])
def test_tensor_parallel_peers_get_the_same_batches_and_are_gathered_once(ranks, way):
    for rank in ranks:
        seen, whole, gathered = rank.first["peers", way]
        assert seen == whole
        assert gathered == (list(range(40)), list(range(40)), 40)


def test_packed_rows_are_refused_under_context_parallelism(ranks):
    assert all("Context parallelism drops the bounds" in rank.first["packed"] for rank in ranks)
