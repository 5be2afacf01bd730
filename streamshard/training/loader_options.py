"""The DataLoader options that a Loader takes, and what to do in place of the others."""

from __future__ import annotations

import inspect
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from streamshard.arguments import switch, whole_number
from streamshard.errors import SettingsError
from streamshard.training.dataset import Dataset

_INSTEAD = {
    "batch_size": "Pass batch_size= to the Dataset.",
    "shuffle": "Pass shuffle= to the Dataset.",
    "sampler": "Give the Dataset a view such as source.sampled(sampler), or its shuffle= and seed=.",
    "batch_sampler": "Give the Dataset source.sampled(batch_sampler), and no batch size.",
    "drop_last": 'Pass tail="drop" to the Dataset.',
}
_NO_LIST = (
    "A Loader's collate_fn gets the dict that the Dataset has made for a step, not a list of samples. The Dataset pads "
    "and stacks samples itself, given batch_size=. To batch them with your own function, pass it as Dataset(collate=) "
    "and leave collate_fn out. Other work on a batch goes in transform=."
)


def check_options(dataset: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in the form that DataLoader takes. They are checked whether or not workers will start."""
    options = {name: value for name, value in given.items() if not (name == "num_workers" and value is None)}
    for name, advice in _INSTEAD.items():
        value = options.pop(name, None)
        if value is not None and (value is not False or name == "shuffle"):
            raise SettingsError(f"Loader takes no {name}. {advice}")
    known = [name for name in inspect.signature(DataLoader.__init__).parameters if name not in ("self", "dataset")]
    for name, value in options.items():
        if name not in known:
            choices = ", ".join(option for option in (*known, "device") if option not in _INSTEAD)
            for_dataset = name in inspect.signature(Dataset.__init__).parameters
            advice = f"Pass {name}= to the Dataset." if for_dataset else f"It takes {choices}."
            raise SettingsError(f"Loader takes no {name}. {advice}")
        options[name] = _checked(name, value)
    if not options.get("in_order", True):
        raise SettingsError("in_order=False would make the order depend on timing, and resuming impossible.")
    if options.get("collate_fn") is default_collate and not dataset.maker.has_transforms:
        raise SettingsError(_NO_LIST)
    if options.get("generator") is not None:
        warnings.warn("generator sets neither the order nor the transforms' draws. Use Dataset(seed=).", stacklevel=3)
    return options


def _checked(name: str, value: Any) -> Any:
    """The value of the DataLoader option of this name. Raises if its type or range is wrong."""
    if name in ("pin_memory", "persistent_workers", "in_order"):
        return switch(value, name)
    if name == "num_workers":
        return whole_number(value, name, 0)
    if name == "timeout" and not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise SettingsError(f"timeout must be a number of seconds, 0 or more, not {value!r}.")
    if value is None:
        return None
    if name in ("collate_fn", "worker_init_fn") and not callable(value):
        raise SettingsError(f"{name} must be a function, not {value!r:.80}.")
    if name == "generator" and not isinstance(value, torch.Generator):
        raise SettingsError(
            f"generator must be a torch.Generator, not {value!r:.80}. For the order, use Dataset(seed=)."
        )
    return whole_number(value, name) if name == "prefetch_factor" else value


@dataclass(frozen=True)
class ExplainedCollate:
    """Calls a `collate_fn`, and explains the errors of one that was written for a list of samples."""

    function: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        try:
            return self.function(batch)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            # It has asked the dict for its first sample, or has taken the dict's keys for samples.
            signs = ("string indices", "'str' object", "but got str", "values to unpack")
            if isinstance(batch, Mapping) and (error.args == (0,) or any(sign in str(error) for sign in signs)):
                raise SettingsError(f"collate_fn raised {error!r}. {_NO_LIST}") from error
            raise
