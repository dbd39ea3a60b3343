"""Writes the rows as tables, followed by the setting to use. The first row is the one without a drafter."""

from collections.abc import Sequence

from jaxspec.bench.drafters.summary import recommend
from jaxspec.bench.models import Row
from jaxspec.text.terminal import printable

POSITIONS = (1, 2, 3, 4, 5, 7, 10, 15, 20, 30)  # Every position would not fit a terminal's line.


def describe(rows: Sequence[Row]) -> str:
    parts = [heading(rows[0]), _speeds(rows), _by_position(rows), _by_source(rows), _differences(rows), _advice(rows)]
    return printable("\n\n".join(part for part in parts if part))


def heading(row: Row) -> str:
    formats = ", ".join(filter(None, [row["dtype"], row["quantization"]]))
    sizes = ", ".join(f"{name}: {row[name]:,}" for name in ("prompts", "answers", "tokens"))
    return f"{row['model']} ({formats}) on {row['device']}\n{sizes}, {min(row['max_num_seqs'], row['answers'])} at once"


def _speeds(rows: Sequence[Row]) -> str:
    lines = [
        [
            row["drafter"],
            f"{row['tokens_per_step']:.2f}",
            f"{row['drafts_per_step']:.2f}",
            f"{row['tokens_per_s']:,.1f}",
            f"{min(row['tokens_per_s_by_pass']):,.1f} to {max(row['tokens_per_s_by_pass']):,.1f}",
            f"{row['speed_up']:.2f}x",
        ]
        for row in rows
    ]
    return _table(["Drafter", "Tokens/step", "Drafts/step", "Tokens/s", "Range", "Speed-up"], lines)


def _by_position(rows: Sequence[Row]) -> str:
    shares = [(row["drafter"], row["accepted_by_position"]) for row in rows if row["accepted_by_position"]]
    if not shares:
        return ""
    positions = [position for position in POSITIONS if any(position <= len(each) for _, each in shares)]
    lines = [[name, *(f"{each[i - 1]:.0%}" if i <= len(each) else "-" for i in positions)] for name, each in shares]
    return "Share of steps that accepted the draft at each position\n" + _table(
        ["Drafter", *map(str, positions)], lines
    )


def _by_source(rows: Sequence[Row]) -> str:
    lines = [
        [
            "" if index else row["drafter"],
            source,
            f"{counts['drafted']:,}",
            f"{counts['accepted']:,}",
            f"{counts['accepted'] / counts['drafted']:.0%}",
            f"{counts['accepted'] / row['tokens']:.0%}",
        ]
        for row in rows
        for index, (source, counts) in enumerate(row["sources"].items())
    ]
    header = ["Drafter", "Source", "Drafted", "Accepted", "Rate", "Of output"]
    return "Drafts by source\n" + _table(header, lines, num_text_columns=2) if lines else ""


def _differences(rows: Sequence[Row]) -> str:
    lines = [
        f"With {row['drafter']}, {row['different_answers']} of {row['answers']} answers differ from those without a "
        f"drafter, most likely because {_cause_of_difference(row)}."
        for row in rows
        if row["different_answers"]
    ]
    return "\n".join(lines) or "Every drafter wrote the same text as no drafter."


def _cause_of_difference(row: Row) -> str:
    if row["speculative_config"].get("rejection_sample_method") == "standard":
        return "'standard' verification keeps the distribution and not the text"
    return f"steps of other sizes round differently in {row['dtype']}"


def _advice(rows: Sequence[Row]) -> str:
    best = recommend(rows)
    verdict = f"Use {best['drafter']}: it ran {best['speed_up']:.2f} times as fast as no drafter."
    if best is rows[0]:
        verdict = "No drafter clearly beats plain decoding here."
    if (fastest := max(rows, key=lambda row: row["speed_up"])) is not best:
        verdict += f"\nThe lead of {fastest['drafter']} is too small or too unsteady to tell from noise."
    return f"{verdict}\n  Flags:   {best['flags']}\n  Python:  speculative_config={best['speculative_config']!r}"


def _table(header: list[str], lines: list[list[str]], num_text_columns: int = 1) -> str:
    cells = [[printable(cell) for cell in line] for line in [header, *lines]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < num_text_columns else cell.rjust(widths[i]) for i, cell in enumerate(line)
        )
        for line in cells
    )
