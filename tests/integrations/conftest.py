import importlib.util
import logging
import os
import pickle
import sys
from types import SimpleNamespace

import pytest
from filelock import FileLock

import streamshard as ss
from tests.datasets import write_tokens
from tests.full import FULL
from tests.integrations import jobs
from tests.processes import run_on_ranks

PACKAGES = {
    "checkpoint": (),
    "fabric": ("lightning",),
    "lightning": ("lightning",),
    "accelerate": ("accelerate",),
    "transformers": ("accelerate", "transformers"),
    "trl": ("trl",),
}


def absent(packages):
    """Only a full run uses the frameworks, installed or not: importing them takes most of their tests' time."""
    return [name for name in packages if not (FULL and (name in sys.modules or importlib.util.find_spec(name)))]


def require(*packages):
    if missing := absent(packages):
        stop = pytest.fail if FULL else pytest.skip
        stop(f"needs {' and '.join(missing)}: install requirements/frameworks.txt and set STREAMSHARD_TEST_FULL=1")


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    """Training data of three classes, and validation data that lacks one, numbered by itself or like the first."""
    folder = tmp_path_factory.mktemp("classes")
    for name in ("train/cat", "train/dog", "train/emu", "validation/cat", "validation/emu"):
        (folder / name).mkdir(parents=True)
        (folder / name / "one.jpg").write_bytes(b"\xff\xd8\xff" + name.encode())
    urls = {name: str(folder / f"{name}-shards") for name in ("train", "lacking", "alike")}
    ss.convert(str(folder / "train"), urls["train"])
    ss.convert(str(folder / "validation"), urls["lacking"])
    ss.convert(str(folder / "validation"), urls["alike"], classes_from=urls["train"])
    return urls


def run_jobs(folder):
    for samples in (5, 40, 101, 200, 400, 2000):
        write_tokens(folder / str(samples), [3] * samples, block_size=500)
    names = [name for name, packages in PACKAGES.items() if not absent(packages)]
    try:
        return [run_on_ranks(jobs.run, 2, names, phase, folder) for phase in ("first", "second")]
    except AssertionError as error:
        return str(error)


@pytest.fixture
def ranks(request, tmp_path_factory):
    """For each of two ranks, what this module's job returned in the `first` process and in the `second`."""
    name = request.module.__name__.rpartition("test_")[2]
    require(*PACKAGES[name])
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "frameworks"
    with FileLock(f"{folder}.lock"):
        if not (folder / "results").exists():
            results = run_jobs(folder)
            (folder / "results").write_bytes(pickle.dumps(results))
    results = pickle.loads((folder / "results").read_bytes())
    if isinstance(results, str):
        pytest.fail(results, pytrace=False)
    return [SimpleNamespace(first=first[name], second=second[name]) for first, second in zip(*results, strict=True)]


@pytest.fixture
def lightning_trainer(tmp_path, caplog):
    """Makes a quiet Trainer. With `saving`, it leaves checkpoints such as "batch-3", "epoch-5" and "end-7"."""
    require("lightning")
    from lightning.pytorch import Callback, Trainer

    caplog.set_level(logging.ERROR, "lightning.pytorch.utilities.rank_zero")

    class Saving(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / f"batch-{trainer.global_step}")

        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(tmp_path / f"epoch-{trainer.global_step}")

        def on_train_end(self, trainer, _):
            trainer.save_checkpoint(tmp_path / f"end-{trainer.global_step}")

    def make(saving, **options):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        return Trainer(accelerator="cpu", callbacks=[Saving()] if saving else [], **quiet, **options)

    return make
