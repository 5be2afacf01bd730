from torch.distributed import get_rank

from tests.integrations.test_trl import dpo_steps


def first(folder):
    return dpo_steps(folder / f"trl-{get_rank()}", batch_size=2)


def second(folder):
    """A resume is the Trainer's own, which the transformers job tests on these ranks."""
