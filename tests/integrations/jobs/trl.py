import torch.distributed as dist

from tests.integrations.test_trl import NO_DROPOUT, dpo_steps
from tests.models import save_model


def first(folder):
    if not dist.get_rank():
        save_model(folder / "trl-model", **NO_DROPOUT)
    dist.barrier()
    return dpo_steps(folder / f"trl-{dist.get_rank()}", str(folder / "trl-model"), batch_size=2)


def second(folder):
    """A resume is the Trainer's own, which the transformers job tests on these ranks."""
