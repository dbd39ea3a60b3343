"""Prints a benchmark's rows as they come, and saves them."""

import json
from collections.abc import Iterable
from pathlib import Path

from jaxspec.bench.models import Row
from jaxspec.text.terminal import printable

HEADING = ("workload", "device", "shape", "weights", "dtype", "kernels", "read_tb_s", "matmul_tflop_s")


def report(rows: Iterable[Row], json_file: Path | None) -> list[Row]:
    saved: list[Row] = []
    heading = None

    def save() -> None:
        if json_file is not None:
            json_file.write_text(json.dumps(saved, indent=2) + "\n")

    if json_file is not None:
        json_file.open("a").close()  # fail now rather than after the work
    for row in rows:
        if (current := _line(row, HEADING)) != heading:
            print(heading := current)
        print("  " + _line(row, [name for name in row if name not in HEADING]), flush=True)
        saved.append(row)
        save()
    return saved


def _line(row: Row, names: Iterable[str]) -> str:
    def shown(name: str) -> str:
        value = row[name]
        if not isinstance(value, float):
            return str(value)
        return f"{value:.1%}" if "share" in name else f"{value:.0f}" if value >= 1000 else f"{value:.4g}"

    return printable(", ".join(f"{name} {shown(name)}" for name in names if row.get(name) is not None))
