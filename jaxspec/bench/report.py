"""Prints a benchmark's rows as they are measured, and saves them."""

import json
from collections.abc import Iterable
from pathlib import Path

from jaxspec.bench.models import Row
from jaxspec.text.terminal import printable

SHARED_COLUMNS = ("workload", "device", "shape", "weights", "dtype", "kernels", "read_tb_s", "matmul_tflop_s")


def report(rows: Iterable[Row], json_file: Path | None) -> list[Row]:
    saved: list[Row] = []
    heading = None
    check_writable(json_file)
    for row in rows:
        if (current := _format_columns(row, SHARED_COLUMNS)) != heading:
            print(heading := current)
        print("  " + _format_columns(row, [name for name in row if name not in SHARED_COLUMNS]), flush=True)
        saved.append(row)
        save_rows(saved, json_file)
    return saved


def check_writable(json_file: Path | None) -> None:
    """Raises OSError if the rows cannot be saved, so that this is known before the benchmark runs."""
    if json_file is not None:
        json_file.open("a").close()


def save_rows(rows: list[Row], json_file: Path | None) -> None:
    if json_file is not None:
        json_file.write_text(json.dumps(rows, indent=2) + "\n")


def _format_columns(row: Row, names: Iterable[str]) -> str:
    def format_value(name: str) -> str:
        value = row[name]
        if not isinstance(value, float):
            return str(value)
        return f"{value:.1%}" if "share" in name else f"{value:.0f}" if value >= 1000 else f"{value:.4g}"

    return printable(", ".join(f"{name} {format_value(name)}" for name in names if row.get(name) is not None))
