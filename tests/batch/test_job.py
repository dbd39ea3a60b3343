import contextlib
import datetime
import json
import os
import pty
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxspec.batch.openai_dialect import OpenAIDialect
from jaxspec.batch.request import Defaults
from jaxspec.batch.source import Row
from jaxspec.outputs import CompletionOutput, Logprob
from jaxspec.protocol.fields import PROMPT_FIELDS, SAMPLING_FIELDS
from jaxspec.text.tokenizer import Tokenizer
from tests.batch.fake_frontend import NOT_FINITE, SLOTS

pytestmark = pytest.mark.installed

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def openai_row(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt", **body}}


def test_each_kind_of_prompt_gets_a_record(batch):
    batch.write([{"id": "a", "prompt": "Hi", "topic": [1]}, "", {"messages": HELLO}, {"prompt_token_ids": [65]}])
    assert batch.run() == 0
    first, second, third = batch.records()
    usage = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
    assert first == {"line": 1, "id": "a", "text": "Hi|None", "finish_reason": "length", "usage": usage, "topic": [1]}
    assert (second["line"], second["id"], second["text"]) == (3, 2, "<user>Hi|None")
    assert third["text"] == "A|None"
    assert "3 of 3 rows succeeded" in batch.message and "2.00 tokens/step" in batch.message
    assert batch.message.count("\n") == 1


def test_rows_override_the_flags(batch, frontend):
    batch.write([{"prompt": "a", "top_p": None}, {"prompt": "b", "top_p": 0.9, "seed": 5}])
    assert batch.run("--top-p", "0.5", "--stop", "x", "--stop", "y", "--chat") == 0
    assert [(each.params.top_p, each.params.stop) for each in frontend.prepared] == [
        (0.5, ["x", "y"]),
        (0.9, ["x", "y"]),
    ]
    assert [record["text"] for record in batch.records()] == ["<user>a|None", "<user>b|5"]


def test_a_rows_seed_depends_on_its_position_among_the_rows(batch):
    def texts(rows, seed):
        batch.write(rows)
        assert batch.run("--seed", seed, "--overwrite") == 0
        return [record["text"] for record in batch.records()]

    row = {"prompt": "same"}
    assert texts([row, row], "0") == texts(["", row, "", row], "0")
    assert len({*texts([row, row], "0"), *texts([row, row], "1")}) == 4


def test_fields_named_like_results_get_a_prefix(batch):
    batch.write([{"question": "q", "prompt": "p", "text": 1, "input_text": 2, "line": 3, "error": 4}])
    assert batch.run("--column", "question") == 0
    [record] = batch.records()
    expected = {"text": "q|None", "prompt": "p", "input_input_text": 1, "input_text": 2, "input_line": 3, "line": 1}
    assert expected.items() <= record.items() and "error" not in record


def test_several_samples_and_logprobs(batch):
    batch.write([{"prompt": "a", "n": 2, "logprobs": 1, "max_tokens": 1}])
    assert batch.run() == 0
    [record] = batch.records()
    assert len(record["choices"]) == record["usage"]["completion_tokens"] == 2
    assert record["logprobs"][0][str(record["token_ids"][0])] == {"logprob": -2.0, "rank": 2, "decoded_token": "b"}


def test_parquet_values_pass_through_as_json(batch):
    table = pyarrow.Table.from_pylist([{"prompt": "a", "day": datetime.date(2024, 2, 1), "score": float("nan")}])
    pyarrow.parquet.write_table(table, batch.input)
    assert batch.run() == 0
    assert {"day": "2024-02-01", "score": None}.items() <= batch.records()[0].items()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": ', "not valid JSON"),
        ({"prompt": 5}, "prompt must be a string"),
        ({"prompt": " "}, "empty"),
        ({"question": "a"}, "--column"),
        ({"prompt": "a", "messages": HELLO}, "exactly one"),
        ({"messages": "Hi"}, "messages must be"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "cannot set 'chat_template'"),
        ({"prompt": "a", "chat_template_kwargs": {"mood": "calm"}}, "only a chat template can use"),
        ({"prompt": "a", "tools": TOOLS}, "only a chat template can use tools"),
        ({"prompt": ["a", "b"]}, "holds 2 prompts"),
        ({"prompt": HELLO}, "prompt must be a string or a list of token ids"),
        ({"prompt": "a", "prediction": {"type": "content"}}, "prediction.content must be"),
        ({"prompt_token_ids": []}, "prompt_token_ids must be"),
        ({"prompt_token_ids": [999]}, "from 0 to 127"),
        ({"prompt": "x" * 999}, "too long"),
        ({"prompt": "a", "temperature": "hot"}, "temperature must be"),
        ({"prompt": "a", "length_penalty": 2}, "does not support 'length_penalty'"),
        ({"prompt": "a", "id": "first"}, "repeats that of line 1"),
        ({"prompt": "a", "id": [1]}, "id must be"),
        ({"prompt": NOT_FINITE}, "not finite"),
    ],
)
def test_a_bad_row_fails_alone(batch, row, cause):
    batch.write([{"id": "first", "prompt": "a"}, row, {"prompt": "b"}])
    assert batch.run() == 1
    before, bad, after = batch.records()
    assert cause in bad["error"] and "text" not in bad
    assert (before["text"], after["text"]) == ("a|None", "b|None")
    assert "First failure, on line 2" in batch.message


def test_text_in_a_column_with_an_options_name_is_data(batch):
    data = {"suffix": "Jr.", "tools": "Excel, SQL", "functions": "sales"}
    batch.write([{"prompt": "a", **data}])
    assert batch.run() == 0
    (record,) = batch.records()
    assert record.items() >= ({"text": "a|None"} | data).items()


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
names = [*PROMPT_FIELDS, *SAMPLING_FIELDS, "id", "line", "error", "chat_template_kwargs", "top_logprobs", "stream"]
odd_fields = st.dictionaries(st.sampled_from([name for name in names if name != "n"]), values, max_size=2)
plain_rows = odd_fields.map(lambda fields: {"prompt": "a", **fields})
openai_rows = odd_fields.map(lambda fields: openai_row(repr(fields), **{"messages": HELLO, **fields}))


@settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(plain_rows, min_size=5, max_size=10) | st.lists(openai_rows | values, min_size=5, max_size=10))
def test_every_row_gets_a_result_or_a_reason(batch, rows):
    batch.write(map(json.dumps, rows))
    status = batch.run("--overwrite", "--format", "jsonl")
    records = batch.records()
    assert [record["line"] for record in records] == list(range(1, len(rows) + 1))
    assert all(bool(record.get("error")) != ("usage" in json.dumps(record)) for record in records)
    assert status == any(record.get("error") for record in records)


def test_openai_files_are_answered_in_openais_format(batch):
    chat = openai_row("a", messages=HELLO, max_completion_tokens=1, logprobs=True, top_logprobs=1, stream=False)
    batch.write(["{broken", chat | {"id": 9}, openai_row("b", "/v1/completions", prompt=[65], logprobs=1)])
    assert batch.run() == 1
    broken, chat, completion = batch.records()
    assert (broken["custom_id"], broken["response"]["status_code"], broken["response"]["body"]) == (None, 400, None)
    assert (chat["custom_id"], chat["input_id"], chat["error"], chat["response"]["status_code"]) == ("a", 9, None, 200)
    body = chat["response"]["body"]
    assert (body["object"], body["model"], body["usage"]["completion_tokens"]) == ("chat.completion", "some/model", 1)
    assert body["choices"][0]["message"] == {"role": "assistant", "content": "<user>Hi|None"}
    [token] = body["choices"][0]["logprobs"]["content"]
    assert (token["token"], token["top_logprobs"]) == ("b", [{"token": "a", "logprob": -1.0, "bytes": [97]}])
    [choice] = completion["response"]["body"]["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("A|None", [-2.0] * 3)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (openai_row("b", "/v1/embeddings", input="a"), "url must be"),
        (openai_row("b", messages=HELLO, stream=True), "stream must be"),
        (openai_row("b", messages=HELLO, tools=[{}]), "tools[0] must be a function"),
        (openai_row("b", messages=HELLO, cls=1), "does not support 'cls'"),
        (openai_row("b", messages=HELLO, top_logprobs=2), "top_logprobs needs logprobs"),
        (openai_row("b", messages=HELLO, modalities=["audio"]), "does not support 'modalities'"),
        (openai_row("b", messages=HELLO, add_special_tokens=True), "does not support 'add_special_tokens'"),
        (openai_row("b", prompt="a"), "must have messages"),
        (openai_row("a", messages=HELLO), "custom_id 'a' repeats"),
        (openai_row(None, messages=HELLO), "custom_id must be"),
    ],
)
def test_an_unsupported_openai_request_fails_alone(batch, row, cause):
    batch.write([openai_row("a", messages=HELLO), row])
    assert batch.run() == 1
    good, bad = batch.records()
    assert good["error"] is None and cause in bad["error"]["message"]


@pytest.mark.parametrize("is_openai", [False, True])
@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("guided_grammar", "root ::= a", ""),
        ("web_search_options", {}, None),
        ("function_call", {"name": "tide"}, "none"),
        ("functions", [{"name": "tide"}], []),
        ("best_of", 3, 1),
        ("use_beam_search", True, False),
        ("truncate_prompt_tokens", 5, None),
        ("sampling_params", {"temperature": 0}, {}),
        ("do_sample", False, True),
    ],
)
def test_an_unsupported_option_fails_the_row_unless_it_is_off(batch, is_openai, name, on, off):
    rows = [{"messages": HELLO, name: value} for value in (on, off)]
    batch.write([openai_row(str(index), **row) for index, row in enumerate(rows)] if is_openai else rows)
    assert batch.run() == 1
    asked, not_asked = batch.records()
    assert f"does not support '{name}'" in str(asked["error"]) and not not_asked.get("error")


def test_a_table_cell_can_turn_an_unsupported_option_off(batch):
    batch.input.write_text("prompt,Use Beam Search,best_of,tools,stream\na,FALSE,1,,east\nb,TRUE,,,west\n")
    assert batch.run("--format", "csv") == 1
    off, on = batch.records()
    assert (off["text"], off["stream"]) == ("a|None", "east") and "use_beam_search" in on["error"]


def test_openai_fields_that_cannot_change_a_result_are_accepted(batch, frontend):
    fields = {"prompt_cache_key": "k", "safety_identifier": "s", "parallel_tool_calls": False, "tools": []}
    fields |= {"modalities": ["text"], "n": 2, "best_of": 2, "logprobs": False, "top_logprobs": 0}
    parts = [{"type": "text", "text": "go "}, {"type": "text", "text": "on"}]
    batch.write(
        openai_row(str(content), messages=HELLO, prediction={"type": "content", "content": content}, **fields)
        for content in ("go on", parts)
    )
    assert batch.run() == 0
    assert [each.params.prediction for each in frontend.prepared] == ["go on", "go on"]


def test_a_prompt_may_be_a_list_of_ids_or_a_list_of_one_prompt(batch, frontend):
    prompts = ["Hi", ["Hi"], [72, 105], [[72, 105]]]
    batch.write(openai_row(str(prompt), "/v1/completions", prompt=prompt) for prompt in prompts)
    assert batch.run() == 0
    batch.write({"prompt": prompt} for prompt in prompts)
    assert batch.run("--overwrite") == 0
    assert [each.prompt for each in frontend.prepared] == [b"Hi"] * 8


@pytest.mark.parametrize(("flags", "chat", "others"), [([], None, 256), (["--max-tokens", "256"], 256, 256)])
def test_only_openai_chat_requests_have_no_default_limit(batch, frontend, flags, chat, others):
    batch.write([openai_row("a", messages=HELLO), openai_row("b", "/v1/completions", prompt="a")])
    assert batch.run(*flags) == 0
    batch.write([{"messages": HELLO}, {"messages": HELLO, "max_completion_tokens": 9}])
    assert batch.run(*flags, "--overwrite") == 0
    assert [each.params.max_tokens for each in frontend.prepared] == [chat, others, others, 9]


def test_alternatives_with_the_same_text_are_all_kept():
    candidates = {9: Logprob(-3.0, 2, "A"), 4: Logprob(-1.0, 1, "A")}
    sample = CompletionOutput(0, "A", [9], -3.0, [candidates], "length", None)
    row = Row(1, openai_row("a", "/v1/completions"))
    record = OpenAIDialect(Defaults({}), "m").success(row, Mock(outputs=[sample], prompt_token_ids=[1]), Mock())
    assert record["response"]["body"]["choices"][0]["logprobs"]["top_logprobs"] == [{"A": -1.0, "token_id:9": -3.0}]


def test_an_output_named_json_is_written_with_a_notice(batch):
    batch.write_prompts(2)
    batch.output = batch.output.with_suffix(".json")
    assert batch.run() == 0
    assert "holds JSON Lines" in batch.message and len(batch.records()) == 2


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.parquet", "out.xlsx", "out.jsonl.gz"])
def test_an_output_named_for_another_format_is_refused(batch, frontend, name):
    batch.write_prompts(1)
    batch.output = batch.output.with_name(name)
    assert batch.run() == 2 and "use the suffix .jsonl" in batch.message
    assert frontend.loads == 0 and list(batch.input.parent.iterdir()) == [batch.input]


def test_rows_stream_in_and_results_are_appended_as_they_finish(batch, frontend):
    batch.write_prompts(30)
    unsaved = []
    frontend.on_finish = lambda: unsaved.append(len(frontend.prepared) - len(batch.records()))
    assert batch.run() == 0
    assert unsaved[:27] == [SLOTS] * 27
    assert [record["line"] for record in batch.records()] == list(range(1, 31))


def test_shards_merge_into_the_file_of_one_job(batch):
    batch.write([{"id": number % 10, "prompt": "same"} for number in range(12)])
    assert batch.run("--seed", "1") == 1
    whole, parts = batch.output.read_bytes(), [batch.output.with_name(f"part{index}") for index in range(3)]
    for index, batch.output in enumerate(parts):
        batch.run("--seed", "1", "--shard", f"{index}/3")
        assert len(batch.records()) == 4
    assert subprocess.check_output(["sort", "-m", "-t:", "-k2,2n", *parts], env=os.environ | {"LC_ALL": "C"}) == whole


def test_a_shard_without_rows_succeeds(batch, frontend):
    batch.write_prompts(1)
    assert (batch.run("--shard", "1/2"), batch.records(), frontend.loads) == (0, [], 0)


def test_the_model_is_not_loaded_if_no_row_can_run(batch, frontend):
    batch.write([{"question": "a"}])
    assert (batch.run(), len(batch.records()), frontend.loads) == (1, 1, 0)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("\n", [], "has no rows"),
        ("[" + '{"prompt": "a"},' * 200, [], "never ends"),
        ('{"prompt": "a"}', ["--top-p", "7"], "top_p must be"),
        ('{"prompt": "a"}', ["--shard", "2/2"], "--shard must be"),
        ('{"prompt": "a"}', ["--ray-workers", "2"], "without --ray"),
        ('{"prompt": "a"}', ["--ray", "--ray-workers", "0"], "--ray-workers must be"),
        ('{"prompt": "a"}', ["--encoding", "klingon"], "--encoding must"),
        ('{"prompt": "a"}', ["-i", "missing.jsonl"], "missing.jsonl"),
        ('{"prompt": "a"}', ["-o", "missing/out.jsonl"], "does not exist"),
        ('{"prompt": "a"}', ["-o", "."], "regular file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_job_that_cannot_start_says_why_before_loading_the_model(batch, frontend, content, flags, cause):
    batch.input.write_text(content)
    assert batch.run(*flags) == 2
    assert cause in batch.message
    assert frontend.loads == 0 and list(batch.input.parent.iterdir()) == [batch.input]


def test_the_error_for_missing_ray_says_how_to_install_it(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    batch.write_prompts(1)
    assert batch.run("--ray") == 2
    assert "pip install 'ray[data]'" in batch.message and batch.message.count("\n") == 1


def test_standard_input_is_read_and_resumed(batch, fake_command):
    batch.input = "-"
    command = [*fake_command, *batch.arguments()]
    statuses = [subprocess.run(command, input=text).returncode for text in (b"a\nb\n", b"a\nb\n", b"a\nc\n")]
    assert statuses == [0, 0, 2]
    assert [record["text"] for record in batch.records()] == ["a|None", "b|None"]


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_from_the_data(batch, fake_command):
    hostile = "[red]\x1b]0;title\x07\x9b\u2028"
    batch.output = batch.output.with_name(hostile)
    batch.write([{"prompt": hostile}, {hostile: 1}])
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*fake_command, *batch.arguments()], stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux raises this when the other end has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"tokens/step" in shown and b"left" in shown and rb"[red]\x1b]0;title" in shown
    assert b"\x1b]0;" not in shown and "\x9b".encode() not in shown
    assert batch.records()[0]["text"] == f"{hostile}|None" and batch.output.read_text().isascii()


def test_the_real_engine_gives_what_generate_gives(workspace, tiny_model):
    from jaxspec import LLM, SamplingParams

    workspace.model = tiny_model
    workspace.write(
        [{"prompt": "Hi", "seed": 1}, {"messages": HELLO, "seed": 1}, {"prompt_token_ids": [10**6]}, {"messages": [{}]}]
    )
    assert workspace.run("--dtype", "float32", "--max-tokens", "8") == 1
    prompt, chat, out_of_range, no_role = workspace.records()
    with LLM(str(tiny_model), dtype="float32") as llm:
        params = SamplingParams(seed=1, max_tokens=8)
        assert prompt["text"] == llm.generate("Hi", params)[0].outputs[0].text
        assert chat["text"] == llm.chat(HELLO, params)[0].outputs[0].text
    assert "1000000" in out_of_range["error"] and "role" in no_role["error"]


def test_a_token_that_is_part_of_a_character_reports_its_own_bytes(workspace, tiny_model):
    first_byte = Tokenizer.from_folder(tiny_model).encode("é", add_special_tokens=False)[0]
    workspace.model = tiny_model
    workspace.write([openai_row("a", messages=HELLO, logprobs=True, allowed_token_ids=[first_byte], max_tokens=1)])
    assert workspace.run("--dtype", "float32") == 0
    [token] = workspace.records()[0]["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert token["bytes"] == [0xC3]


def test_tools_reach_the_chat_template_or_fail_the_row(workspace, tiny_model, tmp_path):
    workspace.model = shutil.copytree(tiny_model, tmp_path / "model")
    template = "{{ tools[0].function.name if tools and params }}{{ messages[0].content }}"
    (workspace.model / "chat_template.jinja").write_text(template)
    row = {"messages": HELLO, "tools": TOOLS}
    workspace.write([row | {"chat_template_kwargs": {"params": True}}, row, row | {"tools": []}])
    assert workspace.run("--dtype", "float32", "--max-tokens", "1") == 1
    used, ignored, off = workspace.records()
    assert (used["usage"]["prompt_tokens"], off["usage"]["prompt_tokens"]) == (len("tideHi"), len("Hi"))
    assert "ignores tools" in ignored["error"]
