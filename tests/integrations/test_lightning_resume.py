"""Resumes in one process, where Lightning cycles a Loader or sets it up before it has read the checkpoint."""

import pytest
import torch

import streamshard as ss
from tests.datasets import write_tokens

pytestmark = pytest.mark.filterwarnings("ignore")
LONG = 5  # The steps in an epoch.


@pytest.fixture
def fit(tmp_path, lightning_trainer):
    from lightning.pytorch import LightningModule

    class Model(LightningModule):
        def __init__(self, estimate):
            super().__init__()
            self.weight, self.estimate, self.seen = torch.nn.Parameter(torch.zeros(())), estimate, []

        def training_step(self, batch):
            batches = batch if isinstance(batch, list) else [batch]
            self.seen.append([self.current_epoch, *(each and each["id"].tolist() for each in batches)])
            return self.weight.square()

        def configure_optimizers(self):
            if self.estimate:
                assert self.trainer.estimated_stepping_batches == 3 * LONG
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class ValidatedModel(Model):
        def val_dataloader(self):
            return [torch.zeros(1)]

        def validation_step(self, batch):
            pass

    def run(data, resume=None, estimate=False, validate=False, **limit):
        trainer = lightning_trainer(saving=not resume, **limit)
        model = (ValidatedModel if validate else Model)(estimate)
        trainer.fit(model, data, ckpt_path=resume and tmp_path / resume)
        return model.seen

    return run


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    urls = {steps: write_tokens(tmp_path_factory.mktemp("data"), [3] * 4 * steps) for steps in (2, 3, LONG)}
    return lambda steps: ss.Loader(ss.Dataset(urls[steps], batch_size=4))


def assert_resumes(fit, make, **options):
    whole = fit(make(), **options)
    assert len(whole) == 3 * LONG
    for kind, step in [*(("batch", step) for step in (2, 3, 4, 5, 9)), ("epoch", 5), ("epoch", 10)]:
        assert fit(make(), f"{kind}-{step}", **options) == whole[step:], (kind, step)


@pytest.mark.parametrize(
    ("mode", "short", "options"),
    [
        ("max_size_cycle", 2, {"max_epochs": 3, "estimate": True}),
        ("max_size_cycle", 3, {"max_epochs": 3}),
        ("max_size_cycle", 3, {"max_steps": 15}),
        ("max_size", 2, {"max_epochs": 3}),
    ],
    ids=str,
)
def test_two_loaders_of_different_lengths_resume_as_the_uninterrupted_run(fit, loader, mode, short, options):
    from lightning.pytorch.utilities import CombinedLoader

    assert_resumes(fit, lambda: CombinedLoader([loader(short), loader(LONG)], mode), **options)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 15}], ids=str)
def test_a_resume_at_the_first_epochs_last_batch_goes_on_in_a_longer_epoch(fit, tmp_path, limit):
    from streamshard.integrations.lightning import DataModule

    url = write_tokens(tmp_path / "data", [3] * 4 * LONG)
    fit(DataModule(lambda: ss.Loader(ss.Dataset(url, batch_size=10))), max_epochs=1)
    whole = ss.Loader(ss.Dataset(url, batch_size=4))
    later = [[epoch, batch["id"].tolist()] for epoch in range(4) for batch in whole][LONG:]
    seen = fit(DataModule(lambda: ss.Loader(ss.Dataset(url, batch_size=4))), "batch-2", estimate=True, **limit)
    assert seen == later[: 2 * LONG if "max_epochs" in limit else 13]


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 15}, {"max_steps": 15, "validate": True}], ids=str)
@pytest.mark.parametrize("bare", [True, False])
def test_a_resume_is_exact_if_the_optimizer_asks_for_the_steps(fit, loader, bare, limit):
    from streamshard.integrations.lightning import DataModule

    assert_resumes(fit, lambda: loader(LONG) if bare else DataModule(lambda: loader(LONG)), estimate=True, **limit)
