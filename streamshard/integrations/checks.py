"""What every integration settles about a Dataset: its rank, its packed rows, its classes and its recipe's steps."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from streamshard.errors import SettingsError
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader
from streamshard.transforms import CausalLM

_classes_by_framework: weakref.WeakKeyDictionary[object, list[list[str]]] = weakref.WeakKeyDictionary()


def dataset_of(given: object) -> Dataset | None:
    """A Dataset itself, the Dataset of a loader, or None for anything else."""
    dataset = given if isinstance(given, Dataset) else getattr(given, "dataset", None)
    return dataset if isinstance(dataset, Dataset) else None


def causal_lm_of(dataset: Dataset) -> CausalLM | None:
    return next((one for one in dataset.maker.transforms if isinstance(one, CausalLM)), None)


def must_keep_apart(dataset: Dataset) -> bool:
    """Whether a Dataset's rows have several samples, and the user has not allowed those to see one another."""
    if (causal := causal_lm_of(dataset)) is None:
        return dataset.planner.packing is not None
    return causal.keep_apart and (causal.varlen or dataset.planner.packing is not None)


def refuse_shared_rows(processes: int) -> None:
    """Raises for packed rows, if so many processes each take a part of every row."""
    if processes > 1:
        raise SettingsError(
            "Context parallelism drops the bounds between the samples of a packed row, so they would see one another. "
            "Use max_tokens= in place of pack=, and leave out varlen."
        )


def check_loader(loader: object) -> None:
    if not isinstance(loader, Loader):
        raise SettingsError(f"Expected a streamshard.Loader, not {type(loader).__name__}.")


def place(dataset: Dataset, rank: int, replicas: int, processes: int) -> None:
    """Gives a Dataset a framework's data-parallel rank, among so many replicas of the model.

    A Dataset that was told to stay whole does. So does any place that was given, if the framework sees one replica in
    each process: the user may have split the model in a way that it knows nothing of.
    """
    if dataset.rank_was_found or (replicas < processes and dataset.world_size > 1):
        dataset.placed(rank, replicas)


def place_by_strategy(dataset: Dataset, strategy: object, processes: int) -> None:
    """Does `place` for a strategy of Lightning or Fabric. One for a single process has no arguments for a sampler."""
    split = getattr(strategy, "distributed_sampler_kwargs", None) or {"rank": 0, "num_replicas": 1}
    place(dataset, split["rank"], split["num_replicas"], processes)


def _classes_of(given: object) -> list[str]:
    """The names of the values of "label", if this is a Dataset with that field, or the loader of one."""
    dataset = dataset_of(given)
    return dataset.source.classes if dataset is not None and "label" in dataset.source.schema.names else []


def check_classes(training: object, validation: Iterable[object]) -> None:
    """Raises unless each label means the same class in these Datasets or loaders. Other data is passed over."""
    for given in validation:
        _compare_classes(_classes_of(training), _classes_of(given))


def _compare_classes(training: Sequence[str], validation: Sequence[str]) -> None:
    """Raises unless the validation classes are the first of the training classes, in the same order."""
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
    own = _classes_of(dataset)
    earlier = _classes_by_framework.setdefault(framework, [])
    for other in earlier:
        if set(own) & set(other):
            _compare_classes(*sorted([other, own], key=len, reverse=True))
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
    batches = dataset.planner.layout.microsteps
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
