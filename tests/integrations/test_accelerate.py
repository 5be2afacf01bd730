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


def test_a_dataset_made_before_the_process_group_is_refused(ranks):
    assert all("made as rank 0 of 1" in rank.first["early"] for rank in ranks)
