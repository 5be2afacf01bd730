"""The README's chart of the speed tables. It is drawn from the page, so the two agree even after a partial run."""

import math
import re

from matplotlib.figure import Figure

from benchmarks.report import PAGE, rows_in_page

_OURS = "#1f6fb2"
_PEER = "#8c8c8c"


def draw_chart(workloads: list[str]) -> None:
    tables = {name: rows for name in workloads if (rows := rows_in_page(name))}
    figure = Figure(figsize=(11, 5), layout="constrained")
    for number, (name, rows) in enumerate(tables.items(), start=1):
        axes = figure.add_subplot(math.ceil(len(tables) / 2), 2, number)
        bars = sorted((_best(row[1]), _best(row[2]), row[0]) for row in rows)
        rates, whole_rates, titles = zip(*bars, strict=True)
        colours = [_OURS if one.startswith("streamshard") else _PEER for one in titles]
        drawn = axes.barh(titles, rates, color=colours, alpha=0.45)
        axes.barh(titles, whole_rates, color=colours, height=0.4)
        labels = [f"{rate:,.0f} ({whole:,.0f})" for rate, whole, _ in bars]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.3 * max(rates)))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "Images, or thousands of other samples, a second, at each loader's best worker count"
    figure.suptitle(f"{title}\nWide bars: the steady rate. Narrow bars and brackets: whole epoch.", fontsize=10)
    figure.savefig(PAGE.with_name("speed.png"), dpi=100)


def _best(cell: str) -> float:
    return max(map(float, re.findall(r"[\d.]+", cell.replace(",", ""))))
