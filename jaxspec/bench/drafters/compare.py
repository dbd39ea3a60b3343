"""Measures the candidates one after another, and shows the results."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from jaxspec.bench.drafters.answer_view import view_answer
from jaxspec.bench.drafters.candidates import Candidate
from jaxspec.bench.drafters.passes import Prompts
from jaxspec.bench.drafters.summary import Measurement, measure, recommend
from jaxspec.bench.drafters.tables import describe
from jaxspec.bench.models import Row
from jaxspec.bench.report import save_rows
from jaxspec.config import EngineConfig
from jaxspec.text.terminal import printable
from jaxspec.text.tokenizer import Tokenizer


def measure_all(
    engine: EngineConfig, candidates: Sequence[Candidate], prompts: Prompts, num_passes: int, json_file: Path | None
) -> list[Measurement]:
    """Leaves out a drafter that cannot run, such as one too large for the memory, and goes on with the others."""
    measured: list[Measurement] = []
    for number, candidate in enumerate(candidates, 1):
        print(printable(f"Measuring {number} of {len(candidates)}: {candidate.name}"), file=sys.stderr, flush=True)
        try:
            measured.append(measure(engine, candidate, prompts, num_passes))
        except ValueError as error:
            if not measured:
                raise
            print(printable(f"Left out {candidate.name}: {error}"), file=sys.stderr)
        save_rows(rows_of(measured), json_file)
    return measured


def rows_of(measured: Sequence[Measurement]) -> list[Row]:
    rows = [each.row(measured[0]) for each in measured]
    best = recommend(rows)
    return [row | {"recommended": row is best} for row in rows]


def print_results(measured: Sequence[Measurement], tokenizer: Tokenizer, shown_prompt: int) -> None:
    """The answer comes first, so that the tables and the advice stay on the screen."""
    console, rows = Console(soft_wrap=True), rows_of(measured)
    if drafting := [index for index, row in enumerate(rows) if row["steps"]]:
        index = max(drafting, key=lambda index: (rows[index]["recommended"], rows[index]["tokens_per_step"]))
        answer = measured[index].median.answers[shown_prompt - 1][0]
        console.print(Text(printable(f"The answer to prompt {shown_prompt}, with {rows[index]['drafter']}")))
        in_color = console.color_system is not None and not console.no_color
        console.print(view_answer(answer, tokenizer, in_color=in_color), end="\n\n")
    print(describe(rows))
