"""The pictures of `plan --plot`. matplotlib is optional, so it is imported only here."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import spans
from streamshard.inspection.preview.comparison import Alternative
from streamshard.inspection.preview.forecast import MEASURED_SAMPLES, Forecast
from streamshard.inspection.preview.recipes import amounts
from streamshard.order.footprint import evenly
from streamshard.order.recipes.run import RecipeRun
from streamshard.source.source import Source

_STYLES = {
    "fixed": ("#0072b2", "o"),
    "bucketed": ("#e69f00", "s"),
    "budget": ("#009e73", "^"),
    "packed": ("#cc3377", "D"),
}
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc3377", "#56b4e9", "#d55e00", "#7755aa", "#bbaa22", "#664422")
_OTHERS = "#bbbbbb"
_DOTS = 2000
_BINS = 60


def new_figure(path: Path) -> Any:
    """An empty Matplotlib figure. It fails now if the picture could not be saved, since planning may take a while."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SettingsError("A plot needs matplotlib: pip install 'streamshard[plot]'.") from None
    figure = Figure(figsize=(14, 4.8), dpi=110, layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise SettingsError(f"The name {path} does not say how to draw. End it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise SettingsError(f"There is no folder {path.parent} for the plot.")
    return figure


def draw_comparison(figure: Any, source: Source, columns: list[Alternative], labels: list[str]) -> None:
    """Draws the lengths, and for each way to batch its shapes and the load of each rank."""
    lengths, shapes, loads = figure.subplots(1, 3)
    _draw_lengths(lengths, source)
    sampled = any(column.forecast and column.forecast.figures.sampled for column in columns)
    for column, label in zip(columns, labels, strict=True):
        if column.forecast:
            _draw_batches(shapes, loads, column.forecast, label, *_STYLES[column.name])
    shapes.set(title="Batch shapes", xlabel="padded length", ylabel="rows", xscale="log", yscale="log")
    loads.set(title="Load by rank (a sample)" if sampled else "Load by rank", xlabel="rank (bars: 5% to 95% of steps)")
    loads.set(ylabel="tokens a step, with padding", ylim=(0, None))
    loads.set_xlim(-0.5, (columns[0].arguments.world_size or 1) - 0.5)
    low, high = shapes.get_ylim()
    shapes.set_ylim(low / 1.6, high * 1.6)
    loads.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    loads.yaxis.set_major_formatter("{x:,.0f}")
    for axis in (lengths.xaxis, shapes.xaxis, shapes.yaxis):
        low, high = axis.get_view_interval()
        axis.get_major_locator().set_params(subs=(1,) if high > 300 * low else (1, 2, 5))
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter("")
    for axes in (lengths, shapes, loads):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*loads.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)


def _draw_lengths(axes: Any, source: Source) -> None:
    """Draws a histogram of the samples' lengths, from an even sample of the blocks."""
    firsts = source.manifest.first_samples
    blocks = len(firsts) - 1
    chosen = evenly(min(blocks, max(1, blocks * MEASURED_SAMPLES // len(source))), blocks)
    lengths = np.maximum(source.population().lengths(spans(firsts[chosen], np.diff(firsts)[chosen])), 1)
    # Whole edges, and heights by width, so that short lengths leave no comb.
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS).round())
    counts, _ = np.histogram(lengths, edges)
    axes.stairs(counts / len(lengths) / np.diff(np.log2(edges)), edges, fill=True, color="#8899aa")
    for share, style in ((50, "-"), (99, "--")):
        length = np.percentile(lengths, share, method="lower")
        axes.axvline(length, color="black", linestyle=style, linewidth=1, label=f"{share}% up to {length:,}")
    axes.set(title=f"Lengths of {len(lengths):,} samples", xlabel="length", xscale="log")
    axes.set(ylabel="share of samples per doubling of length")
    axes.legend()


def _draw_batches(shapes: Any, loads: Any, found: Forecast, label: str, color: str, marker: str) -> None:
    """Draws one way to batch: its batches' widths and rows on `shapes`, and each rank's tokens on `loads`."""
    dots = found.batches[evenly(min(_DOTS, len(found.batches)), len(found.batches))]
    widths, rows = np.unique([np.maximum(dots["width"], 1), dots["rows"]], axis=1)
    size, alpha = (50, 0.9) if len(rows) < 5 else (14, 0.5)
    shapes.scatter(widths, rows, size, color, marker=marker, alpha=alpha, linewidths=0, zorder=3 + (marker == "o"))
    places = found.ranks + (list(_STYLES.values()).index((color, marker)) - 1.5) * 0.14
    loads.vlines(places, *np.percentile(found.loads, [5, 95], axis=0), color=color, alpha=min(0.5, 10 / len(places)))
    loads.plot(places, found.loads.mean(0), marker, color=color, markersize=5, label=label)


def draw_recipe(figure: Any, run: RecipeRun, labels: Sequence[str]) -> None:
    """Draws a run whose sources have these `labels`. The largest get a colour each, and the others share one."""
    mix, progress = figure.subplots(1, 2)
    samples, tokens, passes = amounts(run)
    counted = tokens if run.timeline.by == "tokens" else samples
    ranked = np.argsort(-counted.sum(0), kind="stable")
    largest, others = ranked[: len(_COLORS)], ranked[len(_COLORS) :]
    edges = np.array([run.periods[0].start, *(one.end for one in run.periods)]) * run.microsteps
    shares = np.array([one.shares for one in run.periods])
    layers = [shares[:, part] for part in largest]
    names = [labels[part] for part in largest]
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
    xlabel = "step (dashed: a new phase)" if len(run.timeline.phases) > 1 else "step"
    for axes in (mix, progress):
        for bound in run.timeline.bounds[1:-1]:
            axes.axvline(bound * run.microsteps, color="black", linestyle="--", linewidth=0.8)
        axes.set(xlabel=xlabel, xlim=edges[[0, -1]])
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(areas, ["source"] * len(areas), loc="outside lower center", ncols=5, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # matplotlib would read "$" as a formula, and hide a name after "_".
