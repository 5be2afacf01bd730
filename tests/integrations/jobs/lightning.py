import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import streamshard as ss
from streamshard.integrations.lightning import DataModule
from tests.integrations.jobs import dataset, epochs, made_early, refusal, whole_epoch

# Each rank has 100 samples in batches of 5, so an epoch has 20 steps.
CHECKPOINTS = ["batch-7", "batch-20", "batch-21", "epoch-20", "validation-20", "epoch-40"]


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return (self.weight - batch["id"].float().mean()).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ValidatedModel(Model):
    def on_validation_epoch_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += batch["id"].tolist()


def fit(folder, way, batch_size=5, resume=None, save=None, validate=True, **options):
    def train():
        if way == "bare":
            return dataset(folder, 200, batch_size=batch_size)
        return ss.Loader(made_early(folder) if way == "early" else dataset(folder, 200, batch_size=batch_size))

    def validation():
        return ss.Loader(dataset(folder, 40, batch_size=5, shuffle=False))

    moments = {
        "batch": {"every_n_train_steps": 1},
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False},
    }
    callbacks = [
        ModelCheckpoint(folder / f"pl-{save}", f"{name}-{{step}}", save_top_k=-1, auto_insert_metric_name=False, **when)
        for name, when in moments.items()
    ]
    for name, callback in zip(moments, callbacks, strict=True):
        callback.__class__ = type(name, (ModelCheckpoint,), {})  # Lightning wants a state key for each.
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"callbacks": callbacks} if save else {"enable_checkpointing": False}
    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=3, **quiet, **saving, **options)
    model = ValidatedModel() if validate else Model()
    if way == "integration":
        data = {"datamodule": DataModule(train, validation if validate else None)}
    else:
        data = {"train_dataloaders": train(), "val_dataloaders": validation()}
    trainer.fit(model, ckpt_path=resume and folder / f"pl-{resume}.ckpt", **data)
    return {"seen": model.seen, "validated": model.validated, "weight": model.weight.item()}


class SplitModel(ValidatedModel):
    def configure_model(self):
        """The strategy insists on this hook. Which batches arrive does not depend on how the weights are split."""


def peers(folder, way):
    def loader():
        return ss.Loader(dataset(folder, 40, batch_size=4))

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trainer, model = Trainer(accelerator="cpu", strategy=strategy, devices=2, max_epochs=1, **quiet), SplitModel()
    trainer.fit(model, DataModule(loader, lambda: [loader()]) if way == "integration" else loader())
    return {"seen": model.seen, "validated": model.validated[-1], "whole": whole_epoch(folder)}


def first(folder):
    results = {way: fit(folder, way, save=way) for way in ("integration", "stock")}
    return results | {
        "reference": epochs(ss.Loader(dataset(folder, 200, batch_size=5)), 3),
        "wide": fit(folder, "integration", batch_size=10, save="wide"),
        "stock wide": fit(folder, "stock", batch_size=10, save="stock-wide"),
        "limited": fit(folder, "stock", limit_train_batches=3),
        "peers": peers(folder, "integration"),
        "stock peers": refusal(lambda: peers(folder, "stock")),
        "no validation": fit(folder, "integration", validate=False),
        "bare": refusal(lambda: fit(folder, "bare")),
        "early": refusal(lambda: fit(folder, "early")),
    }


def second(folder):
    ways = ("integration", "stock")
    results = {(way, name): fit(folder, way, resume=f"{way}/{name}") for way in ways for name in CHECKPOINTS}
    return results | {
        "narrower": fit(folder, "integration", resume="wide/batch-3", save="narrower"),
        "narrower again": fit(folder, "integration", resume="narrower/batch-17"),
        "wider": fit(folder, "integration", batch_size=10, resume="integration/batch-7"),
        "stock wider": refusal(lambda: fit(folder, "stock", batch_size=10, resume="stock/batch-7")),
        "stock narrower": fit(folder, "stock", resume="stock-wide/batch-10"),
    }
