"""Rounds in which the things compared take turns, so that a slow spell of the machine reaches them all."""

import sys
from collections.abc import Callable, Iterable
from statistics import median
from typing import TypeVar

Name = TypeVar("Name")
Figures = dict[str, float]


def in_turn(names: list[Name], number: int) -> list[Name]:
    """Each round starts one name later, so that none always goes first."""
    shift = number % len(names)
    return names[shift:] + names[:shift]


def medians(names: Iterable[Name], rounds: int, measure: Callable[[Name], Figures]) -> dict[Name, Figures]:
    """Measures each name once a round, and gives the median of each of its figures."""
    results: dict[Name, list[Figures]] = {name: [] for name in names}
    for number in range(rounds):
        for name in in_turn(list(results), number):
            results[name].append(figures := measure(name))
            shown = ", ".join(f"{key} {value:,.2f}" for key, value in figures.items())
            print(f"Round {number + 1}, {name}: {shown}", file=sys.stderr)
    return {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()}
