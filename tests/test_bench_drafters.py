import ast
import io
import json
import re
import shlex
import sys
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from rich.console import Console

from jaxspec import SamplingParams
from jaxspec.batch import job
from jaxspec.batch.request import Defaults
from jaxspec.bench.drafters import compare, passes
from jaxspec.bench.drafters.acceptance import acceptance_columns
from jaxspec.bench.drafters.answer_view import view_answer
from jaxspec.bench.drafters.candidates import Candidate, list_candidates
from jaxspec.bench.drafters.passes import Answer, Pass, run_pass, timed_passes
from jaxspec.bench.drafters.summary import Measurement
from jaxspec.bench.drafters.tables import describe
from jaxspec.cli.prompts_file import PromptsFile
from jaxspec.config import EngineConfig
from jaxspec.engine.request import Round
from jaxspec.frontend import Frontend
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.outputs import SpeculativeMetrics
from jaxspec.protocol.request import Request
from jaxspec.specs.draft_sources import DraftSource
from jaxspec.text.tokenizer import Tokenizer
from tests.batch.conftest import ROOT
from tests.engine.harness import SIZES
from tests.test_cli import run
from tests.tiny import FAMILY

LABELS = {"device": "H100", "model": "$a_b^$", "dtype": "bfloat16", "quantization": None, "max_num_seqs": 4}
ROUNDS = [
    Round(3, 2, [DraftSource.LEARNED, DraftSource.HISTORY, DraftSource.HISTORY]),
    Round(0, 0, []),
    Round(1, 1, [DraftSource.LEARNED]),
    Round(2, 0, [DraftSource.GRAMMAR, DraftSource.LEARNED]),
]


def measurement(candidate, speeds, rounds=ROUNDS, tokens=range(8)):
    answers = [[Answer([1], list(tokens), rounds if candidate.options else [])]]
    return Measurement(candidate, LABELS, [Pass(len(tokens) / speed, answers) for speed in speeds])


@pytest.fixture
def bench(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def bench(*flags, prompts="one\ntwo\n"):
        (tmp_path / "prompts").write_text(prompts)
        return run("bench", "drafters", "--model", tiny_model, "--prompts", "prompts", *flags)

    return bench


@pytest.fixture
def tokenizer(tiny_model):
    return Tokenizer.from_folder(tiny_model)


def test_every_candidate_writes_the_same_sampled_text_and_its_counts_add_up(bench, tmp_path, capsys):
    rows = [{"prompt": "a", "allowed_token_ids": [70, 71]}, {"prompt": "b", "allowed_token_ids": [72]}]
    flags = ["--max-num-seqs=1", "--max-model-len=48", "--max-tokens=21", "--num-speculative-tokens=1", "--passes=2"]
    assert bench(*flags, "--json=out.json", "--show=2", prompts="\n".join(map(json.dumps, rows))) == 0
    rows, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert [row["drafter"] for row in rows] == ["none", "ngram, K = 1", "auto, K = 1"]
    assert [list(row["sources"]) for row in rows] == [[], ["drafter"], ["history"]]
    assert {(row["tokens"], row["different_answers"], len(row["tokens_per_s_by_pass"])) for row in rows} == {(42, 0, 2)}
    for row in rows[1:]:
        accepted = sum(counts["accepted"] for counts in row["sources"].values())
        assert accepted >= 8 and row["answers"] + row["steps"] + accepted == row["tokens"]
    (best,) = [row for row in rows if row["recommended"]]
    assert f"Flags:   {best['flags']}\n" in printed and rows[0]["device"] in printed and "same text" in printed
    assert re.search(r"\n(\w)\1+⟦[DH]\|\1⟧\1⟦", printed) and "\x1b" not in printed


@pytest.fixture(scope="module")
def frontend(tiny_model):
    speculative = {"method": "auto", "store_tokens": 1024, "num_speculative_tokens": 3}
    config = EngineConfig.from_options(model=tiny_model, speculative_config=speculative, **SIZES | {"max_num_seqs": 1})
    with Frontend(config) as frontend:
        yield frontend


def same_prompts(count):
    request = Request("a prompt of pages", None, {}, SamplingParams(max_tokens=20, seed=0, ignore_eos=True))
    return {f"line {line}": request for line in range(1, count + 1)}


def test_the_counts_by_source_are_the_engines_own(frontend):
    frontend.counters.speculation = metrics = SpeculativeMetrics()
    answers = run_pass(frontend, same_prompts(3)).samples
    columns = acceptance_columns([step for answer in answers for step in answer.rounds])
    drafted, accepted = (sum(each[name] for each in columns["sources"].values()) for name in ("drafted", "accepted"))
    assert (drafted, accepted) == (metrics.num_draft_tokens, metrics.num_accepted_draft_tokens)
    assert (columns["steps"], columns["tokens_per_step"]) == (metrics.num_spec_steps, metrics.mean_acceptance_length)
    assert columns["sources"]["store"]["accepted"] >= 10


def test_a_pass_gains_nothing_from_an_earlier_one(frontend):
    cached = frontend.counters.cached_tokens
    first, second = (run_pass(frontend, same_prompts(1)).samples for _ in range(2))
    assert first == second and frontend.counters.cached_tokens == cached
    assert "store" not in acceptance_columns(second[0].rounds)["sources"]


def test_a_prompt_that_the_engine_refuses_is_named(frontend):
    with pytest.raises(ValueError, match=r"line 7: the prompt has .* max_model_len=48"):
        run_pass(frontend, {"line 7": Request("long" * 20, None, {}, SamplingParams())})


@pytest.mark.slow
def test_no_timed_pass_compiles_and_every_depth_is_ready(tiny_model, monkeypatch):
    monkeypatch.setattr("jaxspec.engine.build.DEPTHS", (0, 1))
    options = SIZES | {"max_num_seqs": 1, "speculative_config": {"method": "ngram"}}
    with Frontend(EngineConfig.from_options(model=tiny_model, **options)) as frontend:
        programs, compiling = frontend.engine.loop.runner.programs, []

        def watched_pass(*arguments):
            before, result = programs.compile_seconds, run_pass(*arguments)
            compiling.extend([result] * (programs.compile_seconds > before))
            return result

        monkeypatch.setattr(passes, "run_pass", watched_pass)
        timed = timed_passes(frontend, same_prompts(1), 2)
        assert len(timed) == 2 and compiling and not any(each in compiling for each in timed)
        assert {shape.depth for shape in programs.compiled if shape.kind == "decode"} == {0, 1}


def test_acceptance_is_counted_by_position_and_by_source():
    assert acceptance_columns(ROUNDS) == {
        "steps": 4,
        "tokens_per_step": 1.75,
        "drafts_per_step": 1.5,
        "accepted_by_position": [0.5, 0.25, 0.0],
        "sources": {
            "learned": {"drafted": 3, "accepted": 2},
            "history": {"drafted": 2, "accepted": 1},
            "grammar": {"drafted": 1, "accepted": 0},
        },
    }


def test_the_candidates_include_an_mtp_head_and_each_named_drafter_once():
    target, hybrid, head = (
        open_checkpoint(FAMILY / "target"),
        open_checkpoint(FAMILY / "hybrid"),
        str(FAMILY / "eagle3"),
    )
    assert [each.name for each in list_candidates(hybrid, [], [], None)] == ["none", "ngram", "mtp", "auto"]
    configs = [{"model": "ngram"}, {"method": "auto", "store_tokens": 1024}]
    names = [each.name for each in list_candidates(target, [head, "auto", "none", head], configs, None)]
    assert names == ["none", "ngram", head, "auto", f"auto + {head}", "auto, store_tokens=1024"]


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "auto"}, {"model": "my head", "num_speculative_tokens": 2}, {"method": "auto", "model": "it's"}],
)
def test_the_advice_can_be_pasted(options, monkeypatch):
    candidate = Candidate(options)
    advice = describe(compare.rows_of([measurement(Candidate({}), [10]), measurement(candidate, [15])]))
    flags, python = re.search(r"Flags: +(.*)\n +Python: +speculative_config=(.*)$", advice).groups()
    monkeypatch.setattr(job, "run_job", run_job := Mock(return_value=0))
    assert run("batch", "--model=m", "-i", "in", "-o", "out", *shlex.split(flags)) == 0
    from_python = EngineConfig.from_options(model="m", speculative_config=ast.literal_eval(python))
    assert run_job.call_args.args[0].engine.speculative_config == from_python.speculative_config == candidate.config


@pytest.mark.parametrize(
    ("speeds", "rounds", "verdict"),
    [
        ([130, 160, 150], ROUNDS, "Use ngram: it ran 1.50 times"),
        ([103, 104, 104], ROUNDS, "No drafter clearly"),
        ([101, 150, 150], ROUNDS, "No drafter clearly"),
        ([150, 150, 150], [Round(1, 0, None)] * 7, "No drafter clearly"),
    ],
    ids=["clear", "small", "unsteady", "nothing accepted"],
)
def test_only_a_clear_lead_is_recommended(speeds, rounds, verdict):
    measured = [measurement(Candidate({}), [99, 100, 102]), measurement(Candidate({"method": "ngram"}), speeds, rounds)]
    assert verdict in describe(compare.rows_of(measured))


def test_a_different_text_and_a_drafter_that_cannot_run_are_reported_and_the_rest_is_drawn(
    bench, monkeypatch, capsys, tmp_path
):
    pytest.importorskip("matplotlib")
    auto = measurement(Candidate({"method": "auto"}), [15], tokens=range(1, 9))
    results = [measurement(Candidate({}), [10]), ValueError("no room"), auto]
    monkeypatch.setattr(compare, "measure", Mock(side_effect=results))
    assert bench("--plot=out.svg") == 1
    printed = capsys.readouterr()
    assert "Left out ngram: no room" in printed.err
    assert re.search(r"With auto, 1 of 1 answers differ.* round differently in bfloat16", printed.out)
    assert re.search(r"auto +1.75 +1.50 +15.0 +15.0 to 15.0 +1.50x\n", printed.out)
    assert re.search(r"auto +50% +25% +0%\n", printed.out) and re.search(r"learned +3 +2 +67% +25%\n", printed.out)
    texts = {element.text for element in ElementTree.parse(tmp_path / "out.svg").findall(".//{*}text")}
    assert {"$a_b^$ (bfloat16) on H100", "1.50x, use this", "1.75", "learned", "history"} <= texts


def test_the_view_joins_split_characters_and_escapes_the_text(tokenizer):
    answer = Answer([65], tokenizer.encode("aé\x1b€[/]", add_special_tokens=False), [*ROUNDS, Round(1, 1, None)])
    assert view_answer(answer, tokenizer, in_color=False).plain.splitlines() == [
        "  target: the model's own token, one in each step (6)",
        "  ⟦D|drafter⟧: the only drafter (1)",
        "  ⟦L|learned⟧: the head or draft model (2)",
        "  ⟦H|history⟧: the request's own prompt and output (1)",
        "",
        "a⟦H|é⟧\\x1b€[⟦D|/⟧]",
    ]
    console = Console(file=io.StringIO(), force_terminal=True, color_system="truecolor", no_color=False)
    console.print(view_answer(answer, tokenizer, in_color=True))
    last_line = console.file.getvalue().splitlines()[-1]
    assert re.sub(r"\x1b\[[\d;]+m", "*", last_line) == "a*é*\\x1b€[*/*]"


def test_a_preempted_answer_is_not_shown_with_wrong_origins(tokenizer):
    assert "preempted" in view_answer(Answer([65], list(range(9)), ROUNDS), tokenizer, in_color=False).plain


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks" / "prompts").glob("*.jsonl")), ids=lambda path: path.stem)
def test_the_example_prompts_are_read(path, tokenizer):
    requests = PromptsFile(path, None, None, None).read(Defaults({}, seed=0), tokenizer, None)
    assert len(requests) == len(path.read_text().splitlines())


@pytest.mark.parametrize(("flags", "is_chat"), [([], True), (["--raw"], False)])
def test_a_table_is_read_with_its_options_and_a_seed_for_each_row(bench, monkeypatch, flags, is_chat):
    monkeypatch.setattr(compare, "measure", measure := Mock(side_effect=ValueError))
    bench("--limit=2", "--max-tokens=9", *flags, prompts="prompt,max_tokens\none,3\ntwo,\nthree,bad\n")
    first, second = measure.call_args.args[2].values()
    assert (first.params.max_tokens, second.params.max_tokens, first.messages is not None) == (3, 9, is_chat)
    assert len({first.params.seed, second.params.seed, None}) == 3


@pytest.mark.parametrize(
    ("flags", "prompts", "cause"),
    [
        ("", "\n", "'prompts' has no rows"),
        ("", '{"prompt": "a"}\n{"prompt": "b", "top_p": 7}', "line 2 of 'prompts': top_p"),
        ("", '{"prompt": "a"}\n{"messages": [{"role": "user", "content": 3}]}', "line 2 of 'prompts': "),
        ("--temperature=-1", "a", "jaxspec: temperature"),
        ("--show=2", "a", "--show is 2"),
        ("--load-format=dummy", "a", "--load-format dummy does not apply"),
        ("--skip-tokenizer-init", "a", "--skip-tokenizer-init does not apply"),
        ("--drafter=mtp", "a", "needs an MTP head"),
        ("--drafter=./nowhere", "a", "no folder"),
        ("--speculative-config={}", "a", "needs either"),
        (
            '--speculative-config={"model":"ngram","rejection_sample_method":"synthetic","synthetic_acceptance_length":2}',
            "a",
            "'synthetic' does not apply",
        ),
        ("--json=missing/out.json", "a", "missing/out.json"),
        ("--json=prompts", "a", "would destroy it"),
        ("--plot=folder.png", "a", "cannot be written"),
        ("--plot=out.png", "a", "extra `plot`"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(bench, monkeypatch, capsys, tmp_path, flags, prompts, cause):
    (tmp_path / "folder.png").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(compare, "measure", measure := Mock())
    assert bench(*flags.split(), prompts=prompts) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not measure.called
