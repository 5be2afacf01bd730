"""A recipe's run as a picture: the mix, and the passes over each source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamshard.inspection.preview.recipes import amounts
from streamshard.order.recipes.run import RecipeRun

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc3377", "#56b4e9", "#d55e00", "#7755aa", "#bbaa22", "#664422")
_OTHERS = "#bbbbbb"


def draw_recipe(figure: Any, run: RecipeRun, labels: Sequence[str]) -> None:
    """Draws a run whose sources have these `labels`. The largest get a colour each, and the others share one."""
    mix, progress = figure.subplots(1, 2)
    samples, tokens, passes = amounts(run)
    counted = tokens if run.timeline.by == "tokens" else samples
    ranked = np.argsort(-counted.sum(0), kind="stable")
    largest, others = ranked[: len(_COLORS)], ranked[len(_COLORS) :]
    edges = np.array([run.periods[0].start, *(one.end for one in run.periods)]) * run.microsteps
    shares = np.array([one.shares for one in run.periods])
    layers, names = [shares[:, part] for part in largest], [labels[part] for part in largest]
    if len(others):
        layers.append(shares[:, others].sum(1))
        names.append(f"{len(others):,} more")
        progress.plot(edges, passes[:, others], color=_OTHERS, linewidth=0.8)
    areas = mix.stackplot(np.repeat(edges, 2)[1:-1], np.repeat(layers, 2, axis=1), colors=[*_COLORS, _OTHERS])
    for part, color in zip(largest, _COLORS, strict=False):
        progress.plot(edges, passes[:, part], color=color, linewidth=2)
    mix.set(title="The mix", ylabel=f"share of {run.timeline.by}", ylim=(0, 1))
    mix.yaxis.set_major_formatter("{x:.0%}")
    progress.set(title="Passes over each source", ylabel="passes", ylim=(0, None))
    for axes in (mix, progress):
        for bound in run.timeline.bounds[1:-1]:
            axes.axvline(bound * run.microsteps, color="black", linestyle="--", linewidth=0.8)
        axes.set(xlabel="step" + " (dashed: a new phase)" * (len(run.timeline.phases) > 1), xlim=edges[[0, -1]])
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(areas, ["source"] * len(areas), loc="outside lower center", ncols=5, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # matplotlib would read "$" as a formula, and hide a name after "_".
