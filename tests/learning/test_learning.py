"""With default settings, batching, packing and ranks change no sample's loss, and so not an epoch's gradient."""

import functools
import os
import traceback
from unittest import mock

import pytest
import torch

from tests.integrations.conftest import require
from tests.learning import cases
from tests.learning.trainers import LAYOUTS, ONE_RANK, TRAINERS, TWO_RANKS
from tests.processes import Ranks

RUNS = [
    (trainer, case)
    for trainer, objectives in TRAINERS.items()
    for case in cases.CASES
    if cases.JOBS[case[0]].objective in objectives
]


def train_all(folder, layout):
    """Importing the frameworks takes longer than training, so all runs of a layout share their processes."""
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], HF_HUB_OFFLINE="1")
    results = {}
    for trainer, case in RUNS:
        try:
            with mock.patch.dict(os.environ):  # Lightning removes WORLD_SIZE when it ends.
                results[trainer, case] = trainer(folder, case, layout)
        except Exception:
            results[trainer, case] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require("accelerate", "lightning", "transformers", "trl")
    cases.write_data(folder := tmp_path_factory.mktemp("learning"))
    return folder


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def results(folder, layout):
    with Ranks(train_all, 1 if layout == ONE_RANK else 2, folder, layout, timeout=600) as ranks:
        return ranks.results()


expected = functools.cache(cases.expected)


@pytest.mark.timeout(660)
@pytest.mark.parametrize(
    ("trainer", "case"), RUNS, ids=[f"{trainer.__name__}: {job}, {batching}" for trainer, (job, batching) in RUNS]
)
def test_an_epoch_has_the_loss_and_gradient_of_its_samples_one_by_one(folder, layout, results, trainer, case):
    total, gradient, count = expected(folder, case, 2 if layout == TWO_RANKS else 1)
    for result in (of_rank[trainer, case] for of_rank in results):
        assert not isinstance(result, str), result
        assert result[0] * count == pytest.approx(total, rel=1e-4)
        assert torch.dist(result[1] * count, gradient) < 1e-4 * gradient.norm()
