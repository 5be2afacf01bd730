import json

import pytest

from tests.integrations.conftest import require
from tests.processes import ROOT, Ranks


@pytest.mark.parametrize("way", ["integration", "stock"])
@pytest.mark.parametrize("step", [10, 13])
def test_resumes_at_an_epochs_end_and_mid_epoch(ranks, way, step):
    for rank in ranks:
        assert rank.first[way] == rank.first["reference"]
        assert rank.second[way, step] == rank.first["reference"][step:]


def test_a_dataset_made_before_the_process_group_is_refused(ranks):
    for number, rank in enumerate(ranks):
        for message in rank.first["early"]:
            assert f"made as rank 0 of 1, but the process is now rank {number} of 2" in message


def test_setup_gives_such_a_dataset_its_rank(ranks):
    assert all(rank.first["placed"] == rank.first["reference"] for rank in ranks)


@pytest.mark.parametrize("way", ["integration", "stock"])
def test_tensor_parallel_peers_get_the_same_batches(ranks, way):
    for rank in ranks:
        seen, whole = rank.first["peers", way]
        assert seen == whole
        assert "data-parallel rank 0 of 1" in rank.first["split peers"]


def test_a_dataset_that_was_told_to_stay_whole_is_read_by_every_rank(ranks):
    for rank in ranks:
        assert sorted(sample for batch in rank.first["whole"] for sample in batch) == list(range(40))


def test_the_examples_losses_after_a_resume_equal_the_uninterrupted_runs():
    require("lightning")
    with Ranks(ROOT / "examples" / "fabric_resume.py", 2) as processes:
        processes.results()
        lines = [line for rank in range(2) for line in processes.output(rank).splitlines() if line.startswith("{")]
    reports = [json.loads(line) for line in lines]
    assert reports[0]["uninterrupted"] != reports[1]["uninterrupted"]
    for report in reports:
        whole, step = report["uninterrupted"], report["checkpoint step"]
        assert 0 < step < len(whole) / 2
        assert report["resumed"] == whole[step:]
        assert whole[-1] < whole[0] / 2
