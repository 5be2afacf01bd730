"""Running transforms and samplers with random state that depends only on the position."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from streamshard.frameworks import at_cuda_start


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds numpy, `random` and, if it is loaded, torch on the CPU and CUDA. Afterwards the caller's state is back."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, _numpy_state())
        # All three are Mersenne Twisters, which would draw the same numbers from the same seed.
        random.seed(key)
        np.random.seed(key >> 32)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(key)
            _seed_cuda(torch.cuda, key, restore)
        yield


def _numpy_state() -> Any:
    """The state of numpy's global generator, in the form that is quickest to restore."""
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # numpy takes a list back three times as fast.
    return state


def _seed_cuda(cuda: ModuleType, key: int, restore: contextlib.ExitStack) -> None:
    """Seeds CUDA now, or as soon as it starts. Starting it would cost memory, and rule out CUDA in forked workers."""

    def seed() -> None:
        for generator in cuda.default_generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(key)

    if cuda.is_initialized():
        seed()
    else:
        restore.enter_context(at_cuda_start(cuda, seed))
