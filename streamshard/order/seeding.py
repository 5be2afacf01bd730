"""Running transforms and samplers with random state that depends only on the position."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds numpy, `random` and, if it is loaded, torch's CPU generator. Afterwards the caller's state is back."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    # All three are Mersenne Twisters, which would draw the same numbers from the same seed.
    random.seed(key)
    np.random.seed(key >> 32)
    if torch:
        torch.default_generator.manual_seed(key)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
