"""What every integration settles about a Dataset: its rank, its class numbers, and how its recipe counts steps."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from streamshard.errors import SettingsError
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader

_classes_by_framework: weakref.WeakKeyDictionary[object, list[list[str]]] = weakref.WeakKeyDictionary()


def dataset_of(given: object) -> Dataset | None:
    """A Dataset itself, the Dataset of a loader, or None for anything else."""
    dataset = given if isinstance(given, Dataset) else getattr(given, "dataset", None)
    return dataset if isinstance(dataset, Dataset) else None


def check_loader(loader: object) -> None:
    if not isinstance(loader, Loader):
        raise SettingsError(f"Expected a streamshard.Loader, not {type(loader).__name__}.")


def place(dataset: Dataset, rank: int, replicas: int, processes: int) -> None:
    """Makes a Dataset that of a framework's data-parallel rank, among so many replicas of the model.

    A Dataset that was told to stay whole does. So does any place that was given, if the framework sees one replica in
    each process: the user may have split the model in a way that it knows nothing of.
    """
    if dataset.rank_was_found or (replicas < processes and dataset.world_size > 1):
        dataset.placed(rank, replicas)


def classes_of(dataset: Dataset) -> list[str]:
    """The names of the values of "label", if the Dataset has that field."""
    return dataset.source.classes if "label" in dataset.source.schema.names else []


def check_classes(training: Sequence[str], validation: Sequence[str]) -> None:
    """Raises unless each label of the validation data means the class that it means in training."""
    if training and list(validation) != list(training[: len(validation)]):
        label = next(n for n, name in enumerate(validation) if n == len(training) or name != training[n])
        in_training = repr(training[label]) if label < len(training) else "no class"
        raise SettingsError(
            f"Label {label} is {validation[label]!r} in the validation data and {in_training} in the training data. "
            "To number their classes alike, convert the validation data with --classes-from and the training dataset."
        )


def check_classes_in_loop(framework: object, dataset: Dataset) -> None:
    """Compares a Dataset's classes with those of the others that the user's loop has given to this framework.

    Nothing says which of them is for training. Two that have no class in common are taken for different tasks.
    """
    own, earlier = classes_of(dataset), _classes_by_framework.setdefault(framework, [])
    for other in earlier:
        if set(own) & set(other):
            check_classes(*sorted([other, own], key=len, reverse=True))
    earlier.append(own)


def check_phase_steps(loader: Loader, accumulation: int, max_steps: int, last_step: int) -> None:
    """Raises if a recipe's phases count batches where the user may have meant a trainer's optimizer steps.

    Args:
        loader: The training Loader, at the position from which it goes on.
        accumulation: The batches in an optimizer step.
        max_steps: The trainer's limit on optimizer steps, or less than 1 if it has none.
        last_step: The optimizer step with which the recipe ends.
    """
    dataset = loader.dataset
    phases = dataset.recipe.phases if dataset.recipe else ()
    batches = dataset.planner.layout.turns
    if batches == accumulation or not any(phase.steps or phase.ramp for phase in phases):
        return
    # A limit that the recipe reaches shows that the user has counted batches. A run under way keeps its count.
    settled = max_steps <= last_step if max_steps > 0 else loader.step > 0
    if not settled:
        raise SettingsError(
            f"A step of this recipe has {batches} of a rank's batches and an optimizer step has {accumulation}, so the "
            f"recipe would end after {last_step:,} optimizer steps. To have its phases count optimizer steps, give the "
            f"Dataset virtual_ranks={accumulation * dataset.world_size}. To keep them as they are, set "
            f"max_steps={last_step}."
        )
