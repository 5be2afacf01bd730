import pytest

from tests.integrations.test_attention import SAMPLES, loss_alone


def test_a_resume_at_step_900_of_1000_decodes_nothing_earlier(ranks):
    for rank in ranks:
        whole, resumed = rank.first["long"], rank.second["long"]
        assert len(whole["seen"]) == 1000
        assert resumed["seen"] == whole["seen"][900:]
        assert resumed["decoded"] == whole["decoded"][900:] == [sample for (sample,) in resumed["seen"]]
        assert resumed["weight"] == whole["weight"]


@pytest.mark.parametrize(("step", "batches"), [(2, 6), (4, 10), (5, 13)])
def test_resumes_mid_epoch_and_at_an_epochs_end_with_gradient_accumulation(ranks, step, batches):
    for rank in ranks:
        assert rank.first["short"]["seen"] == rank.first["reference"]
        assert rank.second[step]["seen"] == rank.first["reference"][batches:]
        assert rank.second[step]["weight"] == rank.first["short"]["weight"]


def test_another_batch_size_still_gives_every_sample_once_an_epoch(ranks):
    batches = [batch for rank in ranks for batch in rank.first["short"]["seen"][:6] + rank.second["elastic"]["seen"]]
    assert sorted(sample for batch in batches for sample in batch) == sorted(list(range(40)) * 3)


def test_a_checkpoint_of_another_order_is_refused(ranks):
    assert all("seed was 0 and is now 1" in rank.second["other seed"] for rank in ranks)


def test_the_stock_trainer_is_refused(ranks):
    for rank in ranks:
        assert ["integrations.transformers.Trainer" in message for message in rank.first["stock"]] == [True] * 3


def test_unequal_step_counts_are_refused(ranks):
    assert all("would hang" in rank.first["uneven"] for rank in ranks)


@pytest.mark.parametrize("way", ["single", "whole", "padded", "packed", "filler"])
def test_evaluation_counts_every_token_once_on_all_ranks(ranks, way):
    samples = SAMPLES[:1] if way == "filler" else SAMPLES
    for rank in ranks:
        plain, with_metrics = rank.first["evaluations"]
        assert [plain[f"eval_{way}_loss"], with_metrics[f"eval_{way}_loss"]] == [loss_alone("llama", samples)] * 2
        assert with_metrics[f"eval_{way}_tokens"] == sum(len(tokens) - 1 for tokens in samples)


def test_prediction_covers_every_sample_once(ranks):
    assert all(rank.first["predicted"].tolist() == list(range(40)) for rank in ranks)


def test_predict_and_compute_metrics_get_each_sample_once_in_stored_order(ranks):
    ids = list(range(5))
    for rank in ranks:
        for predicted, noted in (rank.first["predictions"], rank.first["peers"]["predictions"]):
            assert predicted == [ids] * 5
            assert noted == [[ids, ids, 5]] * 10


def test_tensor_parallel_peers_get_the_same_batches(ranks):
    assert all(rank.first["peers"]["seen"] == rank.first["peers"]["whole"] for rank in ranks)
