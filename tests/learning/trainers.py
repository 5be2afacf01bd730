"""One epoch of a case as a single optimizer step, in a plain loop and in each trainer.

Each gives the mean loss of what the epoch learns and its gradient, over all ranks. `layout` is one of `LAYOUTS`.
"""

import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

import streamshard as ss
from tests.learning import models
from tests.learning.cases import JOBS, dataset_of
from tests.vision_language import processor_in

ONE_RANK, TWO_RANKS, TENSOR_PARALLEL = LAYOUTS = ["one rank", "two ranks", "tensor-parallel"]


def split(model, objective, mesh):
    styles = parallel.ColwiseParallel, parallel.RowwiseParallel
    return parallel.parallelize_module(model, mesh, {name: styles[axis]() for name, axis in objective.split.items()})


def accumulate(batches, model, objective):
    """The summed loss and the count of these batches, whose gradients are added up in the model."""
    sums = torch.zeros(2)
    for batch in batches:
        loss, count = objective.batched(model, batch)
        loss.backward()
        sums += torch.tensor([loss.item(), count])
    return sums


def mean_over_ranks(sums, model, layout):
    values = torch.cat([sums, models.gradient_of(model)])
    if layout == TWO_RANKS:
        dist.all_reduce(values)
    return (values[0] / values[1]).item(), values[2:] / values[1]


def plain_loop(folder, case, layout):
    objective, place = JOBS[case[0]].objective, {}
    model = objective.model()
    if layout == TENSOR_PARALLEL:
        place["mesh"] = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        split(model, objective, place["mesh"])
    return mean_over_ranks(accumulate(ss.Loader(dataset_of(folder, case, **place)), model, objective), model, layout)


def lightning_strategy(model_parallel, layout):
    if layout == TENSOR_PARALLEL:
        return {"devices": 2, "strategy": model_parallel(data_parallel_size=1, tensor_parallel_size=2)}
    return {"devices": 2, "strategy": "ddp"} if layout == TWO_RANKS else {"devices": 1}


def fabric(folder, case, layout):
    from lightning.fabric import Fabric, strategies

    from streamshard.integrations.fabric import setup

    objective = JOBS[case[0]].objective
    options = lightning_strategy(functools.partial(strategies.ModelParallelStrategy, lambda model, _: model), layout)
    launched = Fabric(accelerator="cpu", **options)
    launched.launch()
    model = objective.model()
    if layout == TENSOR_PARALLEL:
        split(model, objective, launched.strategy.device_mesh["tensor_parallel"])
    batches = setup(launched, ss.Loader(dataset_of(folder, case)))
    return mean_over_ranks(accumulate(batches, model, objective), model, layout)


def lightning(folder, case, layout):
    import lightning.pytorch as pl

    from streamshard.integrations.lightning import DataModule

    objective = JOBS[case[0]].objective

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.sums, self.automatic_optimization = objective.model(), torch.zeros(2), False

        def configure_model(self):
            if layout == TENSOR_PARALLEL:
                split(self.model, objective, self.device_mesh["tensor_parallel"])

        def training_step(self, batch):
            loss, count = objective.batched(self.model, batch)
            self.manual_backward(loss)
            self.sums += torch.tensor([loss.item(), count])

        def on_train_epoch_end(self):
            self.result = mean_over_ranks(self.sums, self.model, layout)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = lightning_strategy(pl.strategies.ModelParallelStrategy, layout)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **options, **quiet)
    trainer.fit(module := Module(), datamodule=DataModule(lambda: ss.Loader(dataset_of(folder, case))))
    return module.result


def parallelism(layout):
    """Accelerate allows tensor parallelism only on several devices, among which it does not count CPUs."""
    from accelerate import Accelerator, ParallelismConfig

    config = ParallelismConfig(tp_size=2) if layout == TENSOR_PARALLEL else None
    return config, mock.patch.object(Accelerator, "multi_device", True) if config else mock.patch.dict({})


def accelerate(folder, case, layout):
    from accelerate import Accelerator

    from streamshard.integrations.accelerate import prepare

    objective, (config, allowed) = JOBS[case[0]].objective, parallelism(layout)
    with allowed:
        accelerator = Accelerator(cpu=True, parallelism_config=config)
    model = objective.model()
    if config:
        split(model, objective, accelerator.torch_device_mesh["tp"])
    batches = prepare(accelerator, ss.Loader(dataset_of(folder, case)))
    return mean_over_ranks(accumulate(batches, model, objective), model, layout)


def hugging_face(trainer_class, arguments_class, folder, case, layout, **options):
    """Plain SGD at a rate of 1, so that the step is the gradient."""
    objective, (config, allowed) = JOBS[case[0]].objective, parallelism(layout)
    model = objective.model()
    before = models.flat(model.parameters())
    arguments = arguments_class(
        folder / f"run-{os.getpid()}",
        num_train_epochs=1,
        gradient_accumulation_steps=100,
        max_grad_norm=0,
        logging_steps=1,  # Only a loss that is logged is the mean over the ranks.
        parallelism_config=config,
        **{"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"},
        **{"logging_nan_inf_filter": False, "lr_scheduler_type": "constant", "optim": "sgd", "learning_rate": 1},
        ddp_backend=None if layout == ONE_RANK else "gloo",
    )
    if config:
        from transformers.distributed import DistributedConfig

        # As from_pretrained leaves a model that it has split, which it can do only for some families.
        model.config.distributed_config = DistributedConfig(tp_size=2)
        model._device_mesh, model._tp_size = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), 2
        split(model, objective, model._device_mesh)
    with allowed:
        trainer = trainer_class(model, args=arguments, train_dataset=dataset_of(folder, case), **options)
    output = trainer.train()
    assert output.global_step == 1
    return output.training_loss, before - models.flat(model.parameters())


def trainer(folder, case, layout):
    from transformers import TrainingArguments

    from streamshard.integrations.transformers import Trainer

    return hugging_face(Trainer, TrainingArguments, folder, case, layout)


def trl(folder, case, layout):
    from transformers import AutoTokenizer
    from trl import DPOConfig, SFTConfig

    from streamshard.integrations.trl import DPOTrainer, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    if family := JOBS[case[0]].family:
        tokenizer = processor_in(folder / f"{family}-processor")
    if JOBS[case[0]].objective is not models.PREFERENCE:
        return hugging_face(SFTTrainer, SFTConfig, folder, case, layout, processing_class=tokenizer)
    options = {"processing_class": tokenizer, "ref_model": models.llama(seed=1)}
    return hugging_face(DPOTrainer, functools.partial(DPOConfig, beta=models.BETA), folder, case, layout, **options)


ALL = (models.LANGUAGE, models.PREFERENCE, models.TRANSLATION, *models.VISION.values())
# Each trainer, with the objectives that it has a loss for.
TRAINERS = {
    plain_loop: ALL,
    fabric: ALL,
    lightning: ALL,
    accelerate: ALL,
    trainer: (models.LANGUAGE, models.TRANSLATION, *models.VISION.values()),
    trl: (models.LANGUAGE, models.PREFERENCE, *models.VISION.values()),
}
