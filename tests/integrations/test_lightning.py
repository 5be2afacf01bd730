import pytest

CHECKPOINTS = ["batch-7", "batch-20", "batch-21", "epoch-20", "validation-20", "epoch-40"]


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("way", ["integration", "stock"])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_resume_equals_the_uninterrupted_run(ranks, way, checkpoint):
    step = int(checkpoint.partition("-")[2])
    for rank in ranks:
        whole, resumed = rank.first[way], rank.second[way, checkpoint]
        assert whole["seen"] == rank.first["reference"]
        assert resumed["seen"] == whole["seen"][step:]
        assert resumed["weight"] == whole["weight"]


@pytest.mark.parametrize("way", ["integration", "stock"])
def test_validation_starts_from_the_top_after_the_sanity_check_and_a_resume(ranks, way):
    for run in ([rank.first[way] for rank in ranks], [rank.second[way, "batch-7"] for rank in ranks]):
        for epoch in (-3, -2, -1):
            assert sorted(flat(each["validated"][epoch] for each in run)) == list(range(40))


def test_validation_is_optional(ranks):
    assert all(rank.first["no validation"]["seen"] == rank.first["reference"] for rank in ranks)


def test_an_epoch_that_lightning_cuts_short_is_followed_by_a_new_one(ranks):
    for rank in ranks:
        assert rank.first["limited"]["seen"] == flat(rank.first["reference"][at : at + 3] for at in (0, 20, 40))


@pytest.mark.parametrize(("before", "step", "after"), [("wide", 3, "narrower"), ("integration", 7, "wider")])
def test_another_batch_size_still_gives_every_sample_once_an_epoch(ranks, before, step, after):
    seen = flat(flat(rank.first[before]["seen"][:step] + rank.second[after]["seen"]) for rank in ranks)
    assert sorted(seen) == sorted(list(range(200)) * 3)
    assert all(len(rank.second[after]["validated"]) == 3 for rank in ranks)


@pytest.mark.parametrize("case", ["narrower again", "stock narrower"])
def test_a_checkpoint_from_the_last_batch_of_a_short_epoch_skips_nothing(ranks, case):
    assert all(rank.second[case]["seen"] == rank.first["reference"][20:] for rank in ranks)


def test_the_stock_trainer_is_stopped_before_it_leaves_batches_out(ranks):
    assert all("integrations.lightning.DataModule" in rank.second["stock wider"] for rank in ranks)


def test_tensor_parallel_peers_get_the_same_batches(ranks):
    for rank in ranks:
        peers = rank.first["peers"]
        assert (peers["seen"], peers["validated"]) == (peers["whole"], flat(peers["whole"]))
        assert "data-parallel size is 1" in rank.first["stock peers"]


def test_a_dataset_made_before_the_process_group_is_refused(ranks):
    assert all("made as rank 0 of 1" in rank.first["early"] for rank in ranks)


def test_a_dataset_in_place_of_a_loader_is_refused(ranks):
    assert all("streamshard.Loader(dataset)" in rank.first["bare"] for rank in ranks)
