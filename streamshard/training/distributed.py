"""The library's only collectives. All ranks of the group make the same call, and all get an answer or an error."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist

from streamshard.errors import SettingsError, StreamshardError
from streamshard.training.dataset import Dataset
from streamshard.training.loader import EpochSampler, Loader
from streamshard.training.ranks import find_rank, in_process_group, launcher_variables

_MOST_NAMED = 8


def loss_scale(count: SupportsFloat, group: dist.ProcessGroup | None = None) -> float:
    """The factor on this rank's mean loss that makes DDP's average the mean over all ranks' samples or tokens.

    Args:
        count: How many of them this rank's mean was taken over. A rank with none gets 0.
        group: The process group of the ranks. By default it is all processes.

    Example:
        (loss * ss.distributed.loss_scale(len(batch["label"]))).backward()
    """
    try:
        own = float(count)
    except (TypeError, ValueError, RuntimeError):
        own = math.nan
    # A bad count still joins the sum, as NaN, so that no rank is left waiting.
    valid = 0 <= own < math.inf
    total, ranks = _sum(own if valid else math.nan, group)
    if math.isnan(total):
        given = "Another rank gave something else" if valid else f"This rank gave {count!r}"
        raise SettingsError(f"loss_scale needs one finite number, 0 or more, from each rank. {given}.")
    return own * ranks / total if total else 0.0


def should_stop(flag: object, group: dist.ProcessGroup | None = None) -> bool:
    """True on all ranks if `flag` is true on any, so that they all leave the loop at the same step.

    Args:
        flag: Whether this rank wants to stop. A tensor is true if any of its values is.
        group: The process group of the ranks. By default it is all processes.

    Example:
        for batch in loader:
            if ss.distributed.should_stop(time.time() > deadline):
                break
    """
    own = flag.any() if hasattr(flag, "any") else flag
    return _sum(float(bool(own)), group)[0] > 0


def check_agreement(loader: object, group: dist.ProcessGroup | None = None) -> None:
    """Raises the same `SettingsError` on every rank unless together they will deliver one epoch, each sample once.

    They must have the same data, view, seed, settings, layout and position, and hold every data-parallel rank between
    them.

    Args:
        loader: A Loader, a Dataset, or a framework's wrapper of either.
        group: The process group of the ranks. By default it is all processes.

    Example:
        loader.load_state_dict(state)
        ss.distributed.check_agreement(loader)
    """
    _check_group(group)
    own = _report(loader)
    reports: list[Any] = [own]
    if in_process_group():
        reports *= _size(group)
        dist.all_gather_object(reports, own, group=group)
    problems = [f"rank {report.process} {report.failure}" for report in reports if report.failure]
    problems = problems or _differences(reports) or _gaps(reports)
    if problems:
        raise SettingsError(f"The ranks do not agree: {'; '.join(problems)}.")
    if not in_process_group():
        _refuse_lone_share(own)
    if len(reports) > 1 and own.world_size == 1 and not own.peers_are_known:
        warnings.warn(
            f"All {len(reports)} processes will read the same batches, as world_size=1 asks. If they hold one model "
            "between them, pass mesh= in its place. Otherwise leave it out.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class _Report:
    """What one process holds. `rank` and `world_size` are the Dataset's, which count data-parallel replicas."""

    process: int
    rank: int = 0
    world_size: int = 1
    facts: Mapping[str, str] = field(default_factory=dict)
    peers_are_known: bool = False
    failure: str = ""


def _report(given: object) -> _Report:
    """This process's rank, settings and position in a Loader or Dataset, or why they cannot be told."""
    process = dist.get_rank() if in_process_group() else 0
    holder = _unwrap(given)
    if holder is None:
        return _Report(process, failure=f"gave a {type(given).__name__}, which holds no streamshard Loader or Dataset")
    dataset = holder.dataset if isinstance(holder, Loader) else holder
    try:
        dataset.check_use()
        facts = dataset.planner.describe(holder.position())
    except StreamshardError as error:
        return _Report(process, failure=f"cannot use its Dataset ({error})")
    return _Report(process, dataset.rank, dataset.world_size, facts, dataset.peers_are_known)


def _unwrap(holder: object) -> Loader | Dataset | None:
    """The Loader or Dataset behind a wrapper, which shows the `sampler` and `dataset` of what it wraps."""
    while holder is not None and not isinstance(holder, Loader | Dataset):
        sampler = getattr(holder, "sampler", None)
        holder = sampler.loader() if isinstance(sampler, EpochSampler) else getattr(holder, "dataset", None)
    return holder


def _differences(reports: Sequence[_Report]) -> list[str]:
    """Each fact on which some ranks differ from the most. In a tie, the lowest rank counts as right."""
    problems = []
    for name in reports[0].facts:
        (usual, _), *others = Counter(report.facts[name] for report in reports).most_common()
        for value, _ in others[:_MOST_NAMED]:
            odd, rest = ([each.process for each in reports if each.facts[name] == held] for held in (value, usual))
            problems.append(f"a difference in {name} on {_named(odd)} ({value}, where rank {rest[0]} has {usual})")
    return problems


def _gaps(reports: Sequence[_Report]) -> list[str]:
    """A message about the data-parallel ranks that no process reads, in a list that is empty if there are none."""
    world_size = reports[0].world_size
    held = Counter(report.rank for report in reports)
    missing = [rank for rank in range(world_size) if rank not in held]
    if not missing or not in_process_group():
        return []
    problem = f"no process reads data-parallel {_named(missing)} of world_size={world_size}, so samples would be lost"
    shared, count = held.most_common(1)[0]
    if count > 1:
        problem += f", while {_named([each.process for each in reports if each.rank == shared])} read rank={shared}"
    return [f"{problem}. Check the Dataset's rank= and world_size="]


def _refuse_lone_share(own: _Report) -> None:
    """Raises if a launcher's variables give this process a share, and nothing shows that other ranks run.

    A launcher's variables are also seen in shells and containers where no other rank runs. torchrun's are not.
    """
    names = launcher_variables()
    if not names or own.world_size == 1 or dist.is_torchelastic_launched():
        return
    if find_rank(None, None) == (own.rank, own.world_size):
        raise SettingsError(
            f"This process reads only the share of rank {own.rank} of {own.world_size}, as {' and '.join(names)} say, "
            "and no process group shows that others read the rest. Call init_process_group first. If this process "
            "runs alone, give the Dataset world_size=1."
        )


def _check_group(group: object) -> None:
    """Raises unless the argument `group` is a process group or None."""
    # A rank outside a group holds a plain number in its place.
    if (
        group is not None
        and not isinstance(group, dist.ProcessGroup)
        and group is not dist.GroupMember.NON_GROUP_MEMBER
    ):
        raise SettingsError(f"group must be a process group, such as dist.new_group gives, not {group!r:.80}.")


def _named(ranks: Sequence[int]) -> str:
    """Text such as "rank 0, rank 3" for a message, cut short if there are many."""
    more = f" and {len(ranks) - _MOST_NAMED:,} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED]) + more


def _sum(value: float, group: dist.ProcessGroup | None) -> tuple[float, int]:
    """The sum over the group's ranks, and how many they are."""
    _check_group(group)
    if not in_process_group():
        return value, 1
    ranks = _size(group)
    total = torch.tensor(value, dtype=torch.float64, device=_device_type(dist.get_backend_config(group)))
    dist.all_reduce(total, group=group)
    return total.item(), ranks


def _size(group: dist.ProcessGroup | None) -> int:
    """The number of ranks in the group. Raises if this process is not one of them."""
    if (size := dist.get_world_size(group)) < 1:
        raise SettingsError(f"Rank {dist.get_rank()} is not in this group. Only its members may make the call.")
    return size


def _device_type(backends: str) -> str:
    """The device type for a collective, given text such as "cpu:gloo,cuda:nccl".

    The CPU comes first, as it does not wait for queued kernels.
    """
    types = [pair.partition(":")[0] for pair in backends.split(",")]
    return "cpu" if "cpu" in types else types[0]
