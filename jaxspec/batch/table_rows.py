"""Readers of tables: CSV and TSV as spreadsheets save them, and Parquet."""

import csv
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

from jaxspec.batch.fields import INTEGER_FIELDS
from jaxspec.batch.source import MAX_ROW_CHARACTERS, UNDECODABLE, Row, text_problem
from jaxspec.protocol.fields import (
    OPTION_FIELDS,
    PROMPT_FIELDS,
    STRUCTURE_FIELDS,
    TOOL_FIELDS,
    UNSUPPORTED_OPTIONS,
)
from jaxspec.protocol.json_text import parse_json

HEADER_WITHIN_LINES = 20
DELIMITERS = ",\t;|"
NO_DELIMITER = "\udcfe"  # Valid text never holds this lone surrogate, so it splits nothing.
_PARSED_FIELDS = {*PROMPT_FIELDS, *OPTION_FIELDS, *STRUCTURE_FIELDS, *TOOL_FIELDS, *UNSUPPORTED_OPTIONS} - {
    "prompt",
    "prediction",
}

# The limit is above the row limit, so that a long cell fails only its own row. It is still finite, so that an unclosed
# quote cannot fill the memory.
csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]


def find_header(lines: Sequence[str], column: str | None) -> Header | None:
    """Returns the first line that names the prompts' column. Any lines above it are taken for a title."""
    for line, text in enumerate(lines[:HEADER_WITHIN_LINES], start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([text[:MAX_ROW_CHARACTERS]], delimiter=delimiter), [])
            if _has_prompts([_field_name(cell, column) for cell in cells], column):
                # With one column, a comma can only be part of a prompt.
                return Header(line, delimiter if len(cells) > 1 else NO_DELIMITER, cells)
    return None


def read_csv(stream: TextIO, column: str | None) -> Iterator[Row]:
    first_lines = list(itertools.islice(stream, HEADER_WITHIN_LINES))
    header = find_header(first_lines, column)
    if header is None:
        if first_line := next(filter(None, map(str.strip, itertools.chain(first_lines, stream))), None):
            raise _no_prompt_column(column, f"the first line is {first_line[:200]!r}")
        return
    names = _field_names(header.cells, column)
    is_spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])  # As in "id, prompt".
    body = itertools.chain(first_lines[header.line :], stream)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            advice = 'a cell that starts with a quote (") must end with one, and double those inside it'
            if header.line + reader.line_num > line:  # The cell spans lines, so the start of the next row is unknown.
                raise ValueError(f"the quote opened on line {line} is not closed properly: {advice}") from None
            yield Row(line, error=advice)
        else:
            is_header_again = len(cells) > 1 and cells == header.cells
            if any(map(str.strip, cells)) and not is_header_again:
                yield _csv_row(line, names, cells, column)


def read_parquet(file: BinaryIO, column: str | None) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = _field_names(table.schema_arrow.names, column)
        if not _has_prompts(names, column):
            raise _no_prompt_column(column, f"the columns are {reprlib.repr(names)}")
        batches = table.iter_batches(batch_size=256, use_threads=False)
        for position, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            fields = dict(zip(names, values.values(), strict=True))
            problem = text_problem("".join(value for value in fields.values() if isinstance(value, str)))
            yield Row(position, error=problem) if problem else Row(position, fields, is_columnar=True)
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise ValueError(f"it is not a readable Parquet file: {str(error)!r}") from None


def _csv_row(line: int, names: list[str], cells: list[str], column: str | None) -> Row:
    if problem := text_problem("".join(cells)):
        return Row(line, error=problem)
    if any(map(str.strip, cells[len(names) :])):
        counts = f"the row has {len(cells)} cells but the header has {len(names)}"
        return Row(line, error=f"{counts}; put quotes around a cell that holds the delimiter")
    fields: dict[str, Any] = {}
    for position, (name, cell) in enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), start=1):
        if name in _PARSED_FIELDS and name != column:
            fields[name] = _parse_cell(name, cell)
        elif name in ("id", "prompt") and not cell.strip():
            fields[name] = None
        elif name or cell:
            fields[name or f"column_{position}"] = cell.strip() if name == "id" else cell
    return Row(line, fields)


def _parse_cell(name: str, cell: str) -> Any:
    """Returns the cell as a JSON value. If it is not one, it stays text, and the field's own check reports it."""
    if name == "guided_regex" or (name == "stop" and not re.match(r'\s*\[\s*["\]]', cell)):
        return cell or None
    text = cell.strip()
    if text.lower() in ("", "true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    if name in INTEGER_FIELDS and re.fullmatch(r"\d+[.,]\d{3}", text):  # "1.000" could mean 1 or 1000.
        return cell
    try:
        return float(text.replace(",", ".")) if re.fullmatch(r"[+-]?\d*[.,]\d+", text) else parse_json(text, "the row")
    except ValueError:
        return cell


def _field_name(cell: str, column: str | None) -> str:
    """Returns a column's field name. Known names match in any case and spacing, and others keep their spelling."""
    name = _normalized(cell)
    if column is not None and name == _normalized(column):
        return column
    return name if name in ("id", "prompt", "prediction") or name in _PARSED_FIELDS else cell.strip()


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip('\ufeff"').strip().casefold())


def _field_names(cells: list[str], column: str | None) -> list[str]:
    names = [_field_name(cell, column) for cell in cells]
    if UNDECODABLE in "".join(names):
        raise ValueError("the header is not valid UTF-8; save the file as UTF-8, or pass --encoding (say, cp1252)")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; rename all but one")
    return names


def _has_prompts(names: list[str], column: str | None) -> bool:
    return column in names if column is not None else any(name in PROMPT_FIELDS for name in names)


def _no_prompt_column(column: str | None, found: str) -> ValueError:
    return ValueError(f"no column is named {column or 'prompt'!r} ({found}); name the prompts' column with --column")
