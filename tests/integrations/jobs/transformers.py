import torch
import transformers
from accelerate import ParallelismConfig

import streamshard as ss
from streamshard.integrations.transformers import Trainer
from tests.datasets import write_samples
from tests.integrations.jobs import dataset, epochs, refusal, tensor_parallel, whole_epoch
from tests.integrations.test_attention import SAMPLES, make_model


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seen = []

    def forward(self, id, labels=None):
        self.seen.append(id.tolist())
        return {"loss": (self.weight - id.float().mean()).square().sum(), "ids": id}


def make(folder, data, kind=Trainer, save="unused", **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    options = {"save_strategy": "no" if save == "unused" else "steps", "learning_rate": 0.1, **quiet, **options}
    arguments = transformers.TrainingArguments(folder / f"hf-{save}", use_cpu=True, **options)
    return kind(Model(), arguments, train_dataset=data)


def train(folder, data, resume=None, **options):
    trainer = make(folder, data, **options)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"hf-{resume}"))
    return {"seen": trainer.model.seen, "weight": trainer.model.weight.item()}


def long_run(folder, **options):
    decoded = []

    def decode(sample):
        decoded.append(int(sample["id"]))
        return sample

    data = dataset(folder, 2000, batch_size=1, sample_transform=decode)
    return train(folder, data, max_steps=1000, save_steps=900, **options) | {"decoded": decoded}


def short_run(folder, batch_size=2, seed=0, **options):
    """An epoch has 10 batches, which make 4 optimizer steps."""
    data = ss.Loader(dataset(folder, 40, batch_size=batch_size, seed=seed))
    return train(folder, data, **{"num_train_epochs": 3, "gradient_accumulation_steps": 3, "save_steps": 1, **options})


def evaluations(folder):
    """Ranks get batches of different shapes, and with one sample, filler."""
    url = write_samples(folder / f"lm-{torch.distributed.get_rank()}", [{"tokens": tokens} for tokens in SAMPLES])
    making = {"transform": ss.transforms.causal_lm()}
    data = {
        "single": ss.Dataset(url, shuffle=False, world_size=1),
        "whole": ss.Dataset(url, batch_size=4, world_size=1, **making),
        "padded": ss.Dataset(url, batch_size=[2, 1], **making),
        "packed": ss.Dataset(url, batch_size=1, pack=24, pack_whole=True, **making),
        "filler": ss.Dataset(ss.open(url).where("_length", "==", len(SAMPLES[0])), batch_size=1, **making),
    }

    def count(prediction):
        return {"tokens": (prediction.label_ids[:, 1:] >= 0).sum()}

    results = []
    for metrics, averaged in ((None, True), (count, False)):
        options = {"report_to": [], "disable_tqdm": True, "average_tokens_across_devices": averaged}
        arguments = transformers.TrainingArguments(folder / "hf-unused", use_cpu=True, **options)
        trainer = Trainer(make_model("llama", "sdpa"), arguments, train_dataset=data["packed"], compute_metrics=metrics)
        results.append(trainer.evaluate(data))
    return results


def predictions(folder, **options):
    """The ids that predict returns and that compute_metrics gets, for five samples in each kind of Dataset."""

    def labelled(batch):
        return {"id": batch["id"], "labels": batch["id"]}

    def noting(rows):
        noted.append([rows.predictions.tolist(), rows.label_ids.tolist(), len(rows.losses)])
        return {}

    noted, predicted = [], []
    options |= {"label_names": ["labels"], "include_for_metrics": ["loss"], "per_device_eval_batch_size": 2}
    trainer = make(folder, None, **options)
    trainer.compute_metrics, trainer.model.tp_size = noting, trainer.get_tp_size()
    for batching in ({"batch_size": 1}, {"batch_size": 2}, {"batch_size": 2, "tail": "drop"}, {"max_tokens": 6}, {}):
        data = dataset(folder, 5, **batching, **{"transform" if batching else "sample_transform": labelled})
        predicted.append(trainer.predict(data).predictions.tolist())
        trainer.evaluate(data)
    return predicted, noted


def peers(folder):
    with tensor_parallel():
        options = {"parallelism_config": ParallelismConfig(tp_size=2)}
        trainer = make(folder, dataset(folder, 40, batch_size=4), num_train_epochs=1, **options)
        trainer.model.tp_size = 2  # Accelerate asks for a model that is already split.
        trainer.train()
        return {"seen": trainer.model.seen, "whole": whole_epoch(folder), "predictions": predictions(folder, **options)}


def first(folder):
    batched = dataset(folder, 40, batch_size=2)
    stock = [make(folder, data, transformers.Trainer) for data in (batched, dataset(folder, 40), ss.Loader(batched))]
    predicting = make(folder, batched, per_device_eval_batch_size=3)
    return {
        "reference": epochs(ss.Loader(dataset(folder, 40, batch_size=2)), 3),
        "long": long_run(folder, save="long"),
        "short": short_run(folder, save="short"),
        "stock": [refusal(trainer.train) for trainer in stock],
        "predicted": predicting.predict(dataset(folder, 40, shuffle=False, world_size=1), ["loss"]).predictions,
        "evaluations": evaluations(folder),
        "predictions": predictions(folder),
        "uneven": refusal(make(folder, dataset(folder, 40, batch_size=3, tail="uneven")).train),
        "peers": peers(folder),
    }


def second(folder):
    return {step: short_run(folder, resume=f"short/checkpoint-{step}") for step in (2, 4, 5)} | {
        "long": long_run(folder, resume="long/checkpoint-900"),
        "elastic": short_run(folder, batch_size=1, resume="short/checkpoint-2"),
        "other seed": refusal(lambda: short_run(folder, seed=1, resume="short/checkpoint-2")),
    }
