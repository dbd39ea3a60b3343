"""Detects an input's format, and reads its rows with the matching reader."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum

from jaxspec.batch.fields import INTEGER_FIELDS
from jaxspec.batch.json_rows import read_json_array, read_json_lines
from jaxspec.batch.source import Row, Source, nonblank_lines, text_problem
from jaxspec.batch.table_rows import HEADER_WITHIN_LINES, find_header, read_csv, read_parquet

PREVIEW_CHARACTERS = 1 << 16
_UNSUPPORTED_SIGNATURES = {
    b"\x1f\x8b": "compressed with gzip; unpack it, or pipe it in with `zcat FILE | jaxspec batch -i - ...`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or plain text",
    b"%PDF": "a PDF; save the prompts as plain text",
}


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"
    TEXT = "text"


def detect_format(source: Source, column: str | None, *, refuse_titled_array: bool = True) -> Format:
    """If `refuse_titled_array` is false, a JSON array below other text may be taken for lines of plain text."""
    if source.magic == b"PAR1" or source.suffix == ".parquet":
        return Format.PARQUET
    for magic, advice in _UNSUPPORTED_SIGNATURES.items():
        if source.magic.startswith(magic):
            raise ValueError(f"{source.name} is {advice}")
    if source.suffix in (".csv", ".tsv"):
        return Format.CSV
    with source.text() as stream:
        preview = stream.read(PREVIEW_CHARACTERS).lstrip()
        is_cut = bool(stream.read(1))
    all_lines = [text for text in preview.split("\n") if text.strip()]
    lines = all_lines[:HEADER_WITHIN_LINES]
    objects = [bool(re.match(r'\s*\{\s*"', text)) for text in lines]
    is_named_json = source.suffix in (".json", ".jsonl", ".ndjson")

    if re.match(r"\[" if is_named_json else r'\[\s*[{"]', preview):
        is_bad_first_row = lines[0].rstrip().endswith("]") and any(objects[1:])
        return Format.JSONL if is_bad_first_row else Format.JSON
    if re.match(r'\{\s*\n\s*"', preview):
        raise ValueError(f"{source.name} spreads an object over lines; write one object a line, or a JSON array")
    first_object = objects.index(True) if any(objects) else len(lines)
    starts = range(1, first_object) if refuse_titled_array else ()
    if any(_is_array_to_the_end("\n".join(all_lines[start:]), is_cut) for start in starts):
        raise ValueError(f"{source.name} has {lines[0][:40]!r} above its JSON array; delete that, or pass --format")
    if is_named_json or any(objects[:1]) or 2 * sum(objects) > len(objects):
        return Format.JSONL
    if "\0" in preview:
        raise ValueError(f"{source.name} holds zero bytes, so it is not text, or it needs --encoding")
    header = find_header(lines, column)
    if column is not None or (header and header.line == 1):
        return Format.CSV
    if header or any(objects):
        raise ValueError(f"{source.name} may be plain text, a table or JSON Lines; pass --format text, csv or jsonl")
    return Format.TEXT


def _is_array_to_the_end(text: str, is_cut: bool) -> bool:
    """Whether the text is one JSON array of objects. A list of prompts may also quote an array, but then goes on."""
    if not re.match(r'\s*\[\s*\{\s*"', text):
        return False
    try:
        end = json.JSONDecoder().raw_decode(text := text.lstrip())[1]
    except (ValueError, RecursionError):
        return is_cut
    return not text[end:].strip("`\r\n\t ")  # The end of a Markdown code block may follow.


def read_rows(source: Source, file_format: Format, column: str | None) -> Iterator[Row]:
    """Yields every row in order, including unreadable ones. Raises ValueError if it cannot find where rows start."""
    try:
        for number, row in enumerate(_read(source, file_format, column), start=1):
            row.number = number
            restore_integers(row)
            yield row
    except ValueError as error:
        raise ValueError(f"cannot read {source.name}: {error}") from None


def restore_integers(row: Row) -> None:
    """Turns 5.0 back into 5, because pandas writes a column of integers as floats if any value is missing."""
    for name in ("id", *INTEGER_FIELDS):
        if isinstance(value := row.fields.get(name), float) and value.is_integer():
            row.fields[name] = int(value)


def _read(source: Source, file_format: Format, column: str | None) -> Iterator[Row]:
    if file_format == Format.PARQUET:
        with source.binary() as file:
            yield from read_parquet(file, column)
        return
    with source.text() as stream:
        match file_format:
            case Format.JSONL:
                yield from read_json_lines(stream)
            case Format.JSON:
                yield from read_json_array(stream)
            case Format.CSV | Format.TSV:  # The reader takes the delimiter from the header.
                yield from read_csv(stream, column)
            case Format.TEXT:
                for line, text in nonblank_lines(stream):
                    problem = text_problem(text)
                    yield Row(line, error=problem) if problem else Row(line, {column or "prompt": text})
