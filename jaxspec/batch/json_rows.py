"""Readers of JSON Lines and of a JSON array. Each row is parsed separately, so a broken row does not affect others."""

import re
from collections.abc import Iterator
from typing import TextIO

from jaxspec.batch.source import MAX_ROW_CHARACTERS, Row, nonblank_lines, text_problem
from jaxspec.protocol.json_text import parse_json

CHUNK_CHARACTERS = 1 << 16
_PUNCTUATION = re.compile(r'\\.|["\[\]{},]', re.DOTALL)


def read_json_lines(stream: TextIO) -> Iterator[Row]:
    for line, text in nonblank_lines(stream):
        yield _parse_row(line, text)


def read_json_array(stream: TextIO) -> Iterator[Row]:
    items = filter(None, map(str.strip, _array_items(stream)))
    for position, text in enumerate(items, start=1):
        yield _parse_row(position, f'{{"prompt":{text}}}' if text.startswith('"') else text)


def _parse_row(line: int, text: str) -> Row:
    if problem := text_problem(text):
        return Row(line, error=problem)
    try:
        fields = parse_json(text, "the row")
    except ValueError as error:
        return Row(line, error=str(error))
    if not isinstance(fields, dict):
        return Row(line, error='the row must be a JSON object, such as {"prompt": "Hello"}')
    return Row(line, fields)


def _array_items(stream: TextIO) -> Iterator[str]:
    """Yields the text of each item of the outer array, without holding the whole array in memory."""
    if _next_non_space(stream) != "[":
        raise ValueError("a JSON array must start with '['; for an object on each line, pass --format jsonl")
    item, position, depth, in_string = "", 1, 0, False
    while chunk := stream.read(CHUNK_CHARACTERS):
        if (len(chunk) - len(chunk.rstrip("\\"))) % 2:  # Do not split a backslash from the character it escapes.
            chunk += stream.read(1)
        start = 0
        for match in _PUNCTUATION.finditer(chunk):
            mark = match.group()
            if mark == '"':
                in_string = not in_string
            elif in_string:
                continue
            elif depth == 0 and mark in ",]":
                yield item + chunk[start : match.start()]
                item, position, start = "", position + 1, match.end()
                if mark == "]":
                    if chunk[start:].strip() or _next_non_space(stream):
                        raise ValueError(f"the JSON array ends after item {position - 1}, but more text follows")
                    return
            else:
                depth += (mark in "[{") - (mark in "]}")
        if len(item) <= 2 * MAX_ROW_CHARACTERS:  # A longer item fails anyway, so the rest of it is dropped.
            item += chunk[start:]
    raise ValueError(f"the JSON array never ends: the file is cut short, or item {position} lacks a quote or bracket")


def _next_non_space(stream: TextIO) -> str:
    while (character := stream.read(1)).isspace():
        pass
    return character
