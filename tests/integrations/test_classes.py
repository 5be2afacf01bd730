"""A validation set that numbers its classes otherwise than the training set is refused in each framework."""

import functools

import pytest

import streamshard as ss
from tests.integrations.conftest import require

MISMATCH = r"Label 1 is 'emu' in the validation data and 'dog' in the training data.*--classes-from"


@pytest.fixture
def loader(class_folders):
    def make(name, *fields):
        source = ss.open(class_folders[name])
        return ss.Loader(ss.Dataset(source.select(*fields) if fields else source, batch_size=2))

    return make


def test_a_data_module(loader):
    require("lightning")
    from streamshard.integrations.lightning import DataModule

    with pytest.raises(ss.SettingsError, match=MISMATCH):
        DataModule(lambda: loader("train"), lambda: {"held": loader("lacking")}).val_dataloader()
    matching = [loader("alike"), loader("lacking", "data")]
    assert DataModule(lambda: loader("train"), lambda: matching).val_dataloader() is matching


@pytest.mark.filterwarnings("ignore")
def test_loaders_that_are_given_to_lightning_itself(loader):
    require("lightning")
    from lightning import Trainer

    from tests.integrations.jobs.lightning import ValidatedModel

    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    with pytest.raises(ss.SettingsError, match=MISMATCH):
        trainer.fit(ValidatedModel(), loader("train"), loader("lacking"))


def with_fabric():
    require("lightning")
    from lightning import Fabric

    from streamshard.integrations.fabric import setup

    return functools.partial(setup, Fabric(accelerator="cpu"))


def with_accelerate():
    require("accelerate")
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare


@pytest.mark.parametrize("framework", [with_fabric, with_accelerate])
@pytest.mark.parametrize("names", [("train", "alike", "lacking"), ("lacking", "train")], ids=str)
def test_a_loop_of_ones_own(loader, framework, names):
    prepare = framework()
    for name in names[:-1]:
        prepare(loader(name))
    with pytest.raises(ss.SettingsError, match=MISMATCH):
        prepare(loader(names[-1]))
