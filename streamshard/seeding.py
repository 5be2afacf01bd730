"""Running transforms and samplers with random state that depends only on the position."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds numpy, `random` and, if it is loaded, torch on the CPU and CUDA. Afterwards the caller's state is back."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        # All three are Mersenne Twisters, which would draw the same numbers from the same seed.
        random.seed(key)
        np.random.seed(key >> 32)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(key)
            # Asking for CUDA's state would start it, which costs memory and rules out CUDA in forked workers.
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
                torch.cuda.manual_seed_all(key)
            elif torch.backends.cuda.is_built() and torch.utils.data.get_worker_info():
                torch.cuda.manual_seed_all(key)  # Takes effect if the transform starts CUDA.
        yield
