"""Draws each candidate's speed-up, its tokens a step by source, and its acceptance by position."""

import textwrap
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from jaxspec.bench.drafters.acceptance import SOURCES, TARGET
from jaxspec.bench.drafters.answer_view import MARKS
from jaxspec.bench.drafters.summary import recommend
from jaxspec.bench.drafters.tables import heading
from jaxspec.bench.models import Row
from jaxspec.bench.plot import JAXSPEC_COLOR, PEER_COLOR, saved_figure
from jaxspec.text.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_drafters(rows: Sequence[Row], path: Path) -> None:
    height = 1.2 + 0.4 * len(rows)
    with saved_figure(path, figsize=(11, height + 3.5), layout="constrained") as figure:
        figure.suptitle(printable(heading(rows[0])), fontsize=10)
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[height, 3]).flat
        speeds, sources = top.subplots(1, 2, sharey=True)
        speeds.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=9)
        speeds.invert_yaxis()
        _draw_speed_ups(speeds, rows)
        _draw_sources(sources, rows)
        _draw_positions(positions := bottom.subplots(), rows)
        for axes in (speeds, sources, positions):
            axes.spines[["top", "right"]].set_visible(False)


def _draw_speed_ups(axes: "Axes", rows: Sequence[Row]) -> None:
    best, plain = recommend(rows), rows[0]["tokens_per_s"]
    for y, row in enumerate(rows):
        low, high = (extreme(row["tokens_per_s_by_pass"]) / plain for extreme in (min, max))
        axes.barh(y, row["speed_up"], 0.65, color=JAXSPEC_COLOR if row is best else PEER_COLOR)
        axes.plot([low, high], [y, y], color="black", linewidth=1)
        note = f"{row['speed_up']:.2f}x" + ", use this" * (row is best)
        axes.annotate(note, (high, y), (5, 0), textcoords="offset points", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.margins(x=0.3)
    axes.set_xlabel("Speed-up (the line spans the passes)")


def _draw_sources(axes: "Axes", rows: Sequence[Row]) -> None:
    ends = [1.0] * len(rows)
    bars = axes.barh(range(len(rows)), ends, 0.65, color=MARKS[TARGET].color, label=TARGET)
    for source in (name for name in SOURCES if any(name in row["sources"] for row in rows)):
        widths = [row["sources"][source]["accepted"] / row["steps"] if source in row["sources"] else 0 for row in rows]
        bars = axes.barh(range(len(rows)), widths, 0.65, left=ends, color=MARKS[source].color, label=source)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.bar_label(bars, [f"{end:.2f}" for end in ends], padding=4, fontsize=9)
    axes.set(xlim=(0, 1.15 * max(ends)), xlabel="Tokens a step, by source")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _draw_positions(axes: "Axes", rows: Sequence[Row]) -> None:
    for row, marker in zip([row for row in rows if row["accepted_by_position"]], cycle("osD^vP*")):
        shares = [100 * share for share in row["accepted_by_position"]]
        axes.plot(range(1, len(shares) + 1), shares, marker=marker, markersize=4, label=_label(row))
    axes.set_xticks(range(1, 1 + max(len(row["accepted_by_position"]) for row in rows)))
    axes.set(ylim=(0, None), xlabel="Position of the draft", ylabel="Steps that accepted it (%)")
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _label(row: Row) -> str:
    return textwrap.fill(printable(row["drafter"]), 48, break_on_hyphens=False)
