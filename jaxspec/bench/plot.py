"""Checks and saves any benchmark's plot, and draws the step benchmark's rows as shares of their floors."""

import importlib
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxspec.bench.models import Row
from jaxspec.text.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg")
# Rows that agree in these columns do the same work, and so have the same floor.
FLOOR_COLUMNS = ("device", "shape", "case", "drafter", "depth", "batch", "context", "dtype", "quantization")
JAXSPEC_COLOR, PEER_COLOR = "#2a6fbb", "#9aa0a6"
# These settings keep names from being parsed as TeX, and make the same rows give the same file.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "jaxspec"}


def check(path: Path) -> None:
    """Raises ValueError if the plot cannot be written, so that this is known before the benchmark runs."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"a plot's name must end in {' or '.join(SUFFIXES)}, not {path.name!r}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r} for the plot")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"the plot cannot be written to {str(path)!r}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise ValueError('plotting needs matplotlib; install the extra `plot`: pip install ".[plot]"') from None


@contextmanager
def saved_figure(path: Path, **options: Any) -> Iterator["Figure"]:
    """Gives an empty figure, and saves it once it is drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        yield (figure := Figure(**options))
        figure.savefig(path, dpi=150, bbox_inches="tight", metadata={"Date": None})


def plot(rows: Sequence[Row], path: Path) -> None:
    """Draws a bar for each row. A row without a floor uses that of a row with the same work, and is drawn beside it."""
    check(path)
    if not rows:
        raise ValueError("there are no rows to plot")

    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(_floor_key(row), []).append(row)
    floors = {_floor_key(row): row["floor_ms"] for row in rows if row.get("floor_ms")}
    rows = [row for group in groups.values() for row in group]
    shares = [100 * (row.get("floor_ms") or floors.get(_floor_key(row), 0)) / row["step_ms"] for row in rows]
    notes = [
        f"{row['step_ms']:.2f} ms, " + (f"{share:.0f}%" if share else "no floor")
        for row, share in zip(rows, shares, strict=True)
    ]
    title, labels = _title_and_labels(rows)

    with saved_figure(path, figsize=(6, 0.4 + 0.4 * len(rows))) as figure:
        axes = figure.subplots()
        bars = axes.barh(
            range(len(rows)), shares, 0.65, color=[PEER_COLOR if _is_peer(row) else JAXSPEC_COLOR for row in rows]
        )
        axes.bar_label(bars, notes, padding=4, fontsize=9, bbox={"color": "white", "pad": 1})
        axes.axvline(100, color="black", linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(rows)), labels, fontsize=9)
        axes.set_xticks(range(0, 101, 20))
        axes.set(xlim=(0, max(100, *shares) + 15), ylim=(len(rows) - 0.4, -0.6), xlabel="Share of the floor (%)")
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)


def _floor_key(row: Row) -> tuple[object, ...]:
    return tuple(row.get(name) for name in FLOOR_COLUMNS)


def _is_peer(row: Row) -> bool:
    return row.get("engine") not in (None, "jaxspec")


def _title_and_labels(rows: Sequence[Row]) -> tuple[str, list[str]]:
    """Returns a title with the phrases that all rows share, and for each row a label with its other phrases."""
    phrases = [_phrases(row) for row in rows]
    shared = [phrase for phrase in phrases[0] if all(phrase in others for others in phrases)]
    devices = list(dict.fromkeys(row["device"] for row in rows))
    title = f"{', '.join(devices)}: random weights, synthetic acceptance\n"
    title += ", ".join(phrase for phrase in shared if phrase not in devices)
    labels = [", ".join(phrase for phrase in each if phrase not in shared) for each in phrases]
    return printable(title), [textwrap.fill(printable(label), 64, break_on_hyphens=False) for label in labels]


def _phrases(row: Row) -> list[str]:
    drafter = row["drafter"] not in (None, "none") and f"{row['drafter']} K = {row['depth']}"
    phrases = [
        row["device"],
        row["engine"] if _is_peer(row) else f"jaxspec ({row['kernels']})",
        row["shape"],
        row.get("case"),
        drafter,
        not (row.get("case") or drafter) and "plain",
        row.get("batch") and f"batch {row['batch']}",
        row.get("context") and f"context {row['context']}",
        row.get("quantization"),
        row.get("batch_invariant") and "batch-invariant",
    ]
    return [phrase for phrase in phrases if phrase]
