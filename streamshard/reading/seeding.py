"""Running transforms and samplers with random state that depends only on the position."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds torch's CPU generator, numpy and `random`, and afterwards puts back what the caller had."""
    import torch

    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # All three are Mersenne Twisters, which would draw the same numbers from the same seed.
    random.seed(key)
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
