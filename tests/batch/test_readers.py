import csv
import gzip
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.batch import json_rows
from jaxspec.batch.formats import Format, detect_format, read_rows
from jaxspec.batch.source import MAX_ROW_CHARACTERS, Source

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

ROWS = [{"id": "a", "prompt": 'Café, "x"\u2028y', "top_p": 0.5}, {"id": "b", "prompt": "two\nlines", "top_p": 1}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = 'a,"Café, ""x""\u2028y",0.5\nb,"two\nlines",1\n'
SPELLINGS = {
    "clean.jsonl": JSONL,
    "blank-lines.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n"),
    "joined.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "lines.json": JSONL,
    "lines-without-suffix": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "array-without-suffix": json.dumps(ROWS, indent=2),
    "clean.csv": "id,prompt,top_p\n" + BODY,
    "header.csv": " ID ,PROMPT , Top P\n" + BODY,
    "title.csv": "My prompts,,\n\nid,prompt,top_p\n" + BODY + ",,\n",
    "empty-column.csv": "id,prompt,top_p,\n" + BODY.replace("0.5", "0.5,"),
    "spaced.csv": 'id, prompt, top_p\na, "Café, ""x""\u2028y", 0.5\nb, "two\nlines", 1',
    "semicolons.csv": 'sep=;\nid;prompt;top_p\na;"Café, ""x""\u2028y";0,5\nb;"two\nlines";1\n',
    "tabs.tsv": 'id\tprompt\ttop_p\na\tCafé, "x"\u2028y\t0.5\nb\t"two\nlines"\t1\n',
    "table.txt": "id,prompt,top_p\n" + BODY,
}


def read(content, name="in", *, column=None, encoding=None, file_format=None):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content.encode() if isinstance(content, str) else content)
        source = Source(file, Path(name), encoding)
        return list(read_rows(source, file_format or detect_format(source, column), column))


def fields(rows):
    assert [row.error for row in rows] == [None] * len(rows)
    return [row.fields for row in rows]


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("name", SPELLINGS)
def test_files_as_people_save_them_read_like_clean_ones(name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            assert fields(read(SPELLINGS[name].replace("\n", newline).encode(encoding), name)) == ROWS


@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_list_of_prompts_may_quote_a_json_array(repeats):
    prompts = ["Tell me a joke", '[{"a": 1}] as YAML is', "What is 2+2?"] * repeats
    assert fields(read("\n".join(prompts), "in.txt")) == [{"prompt": prompt} for prompt in prompts]


def test_parquet_is_detected_by_its_content():
    assert fields(read(parquet(ROWS))) == ROWS


def test_counts_that_pandas_made_floats_are_integers_again():
    row = {"prompt": "a", "max_tokens": 5.0}
    for rows in map(read, [parquet([row]), json.dumps(row), "prompt,max_tokens\na,5.0"]):
        assert repr(rows[0].fields["max_tokens"]) == "5"


def test_a_row_has_its_line_and_its_number():
    rows = read('Title\nid,prompt\na,"x\ny"\n\nb,z\n', "in.csv")
    assert [(row.line, row.number) for row in rows] == [(3, 1), (6, 2)]


def test_plain_text_has_one_prompt_on_each_line():
    lines = ["[INST] Hi, you", "  indented\u2028\x0c\x85 on", "{braces}"]
    assert fields(read("\n\n".join(lines), "in.txt")) == [{"prompt": line} for line in lines]


def test_an_array_may_hold_bare_prompts():
    assert fields(read('["a", "b"]')) == [{"prompt": "a"}, {"prompt": "b"}]


def test_commas_need_no_quotes_in_a_single_column():
    assert fields(read('prompt\nHi, you; there\n"a, b"\n', "in.csv")) == [
        {"prompt": "Hi, you; there"},
        {"prompt": "a, b"},
    ]


def test_cells_get_the_types_of_their_fields():
    table = 'Question,ignore_eos,stop,max_tokens,zip,\n42,TRUE,"[""a""]",,007,x\nb,false,[END],1.000,,\n'
    assert fields(read(table, "in.csv", column="question")) == [
        {"question": "42", "ignore_eos": True, "stop": ["a"], "max_tokens": None, "zip": "007", "column_6": "x"},
        {"question": "b", "ignore_eos": False, "stop": "[END]", "max_tokens": "1.000", "zip": ""},
    ]


def test_another_encoding_needs_the_encoding_flag():
    content = "plain\ncafé\n".encode("cp1252")
    plain, accented = read(content)
    assert plain.error is None and "--encoding" in accented.error
    assert fields(read(content, encoding="cp1252"))[1] == {"prompt": "café"}


@pytest.mark.parametrize(
    ("name", "template", "bad", "cause"),
    [
        ("in.jsonl", '%s\n{"prompt": "ok"}', '{"prompt": ', "not valid JSON"),
        ("in.jsonl", '%s\n{"prompt": "ok"}', '{"prompt": "é", "score": NaN}', "at 'NaN}'"),
        ("in.jsonl", '%s\n{"prompt": "ok"}', "```json", "at '```json'"),
        ("in.jsonl", '%s\n{"prompt": "ok"}', "[1, 2]", "must be a JSON object"),
        ("in.jsonl", '%s\n{"prompt": "ok"}', '{"prompt": "\\ud800"}', "not valid JSON"),
        ("in.jsonl", '{"a": %s}\n{"prompt": "ok"}', "[" * 99 + "]" * 99, "nested deeper"),
        ("in.jsonl", '{"a": %s}\n{"prompt": "ok"}', "[" * 99_999, "nested deeper"),
        ("in.json", '[%s, {"prompt": "ok"}]', '{"prompt": oops}', "not valid JSON"),
        ("in.csv", "prompt\n%s\nok", '"Hi" she said', "quote"),
        ("in.csv", "prompt,\n%s\nok", "a,b,c", "3 cells"),
        ("in.jsonl", '{"prompt": "%s"}\n{"prompt": "ok"}', None, "limit of 8,000,000"),
        ("in.json", '[{"prompt": "%s"}, {"prompt": "ok"}]', None, "limit of 8,000,000"),
        ("in.csv", "prompt\n%s\nok", None, "limit of 8,000,000"),
        ("in.txt", "%s\nok", None, "limit of 8,000,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_fails_alone(name, template, bad, cause):
    first, second = read(template % (bad or "x" * (MAX_ROW_CHARACTERS + 9)), name)
    assert cause in first.error
    assert (second.fields, second.line) == ({"prompt": "ok"}, first.line + 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id,question\n1,a", "'id,question'.*--column"),
        ("in.csv", "prompt,Prompt\na,b", "2 columns are named 'prompt'"),
        ("in.csv", 'id,prompt\n1,"open\n2,b\n', "quote opened on line 2"),
        ("in.json", '[{"prompt": "a"}, {"prompt": "b', "cut short, or item 2"),
        ("in.json", '[{"prompt": "a"}] more', "more text follows"),
        ("in.json", '{\n  "prompt": "a"\n}', "one object a line"),
        ("in.json", "// exported today\n" + json.dumps(ROWS, indent=2), "'// exported today' above its JSON array"),
        ("in", f"```json\n{json.dumps(ROWS)}\n```", "'```json' above its JSON array"),
        ("in.txt", "Title\nid,prompt\n1,a", "--format"),
        ("in.txt", "some\0binary\0", "zero bytes"),
        ("in.jsonl", gzip.compress(b"{}"), "gzip"),
        ("in.csv", b"PK\x03\x04", "Excel"),
        ("in.parquet", parquet(ROWS)[:-9], "not a readable Parquet"),
        ("in.parquet", parquet([{"question": "a"}]), "question.*--column"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_split_into_rows_names_the_cause(name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, name)


awkward_text = st.text('ab ,;\t"\\[]{}\n\u2028é😀', max_size=12)
json_values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.lists(st.dictionaries(awkward_text, json_values, max_size=2), max_size=3), st.integers(1, 9))
def test_an_array_reads_the_same_wherever_its_chunks_end(rows, chunk):
    with mock.patch.object(json_rows, "CHUNK_CHARACTERS", chunk):
        assert fields(read(json.dumps(rows), "in.json")) == rows


@seeded
@given(st.lists(st.tuples(awkward_text.filter(str.strip), awkward_text), max_size=4), st.sampled_from(",;\t|"))
def test_a_table_reads_back_as_written(rows, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("prompt", "note"), *rows])
    assert fields(read(table.getvalue(), "in.csv")) == [{"prompt": prompt, "note": note} for prompt, note in rows]


@st.composite
def damaged_files(draw):
    name = draw(st.sampled_from([*SPELLINGS, "in.parquet"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8", "utf-16"]))
    content = bytearray(SPELLINGS[name].encode(encoding) if name in SPELLINGS else parquet(ROWS))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(st.binary(max_size=3) | awkward_text.map(str.encode))
        content[start : start + draw(st.sampled_from([0, len(patch), 9999]))] = patch
    return name, bytes(content)


@settings(seeded, max_examples=600)
@given(damaged_files() | st.tuples(st.just("in"), st.binary()), st.none() | st.sampled_from(Format))
def test_any_bytes_give_rows_or_a_clear_error(file, file_format):
    name, content = file
    try:
        rows = read(content, name, file_format=file_format)
    except ValueError as error:
        assert repr(name) in str(error) and str(error).isprintable()
    else:
        lines = [row.line for row in rows]
        assert lines == sorted(set(lines))
        assert not any(row.error and row.fields for row in rows)
