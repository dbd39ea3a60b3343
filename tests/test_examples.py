"""Runs each script in examples/ on the tiny checkpoints, and checks that its output shows what it claims."""

import functools
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import jaxspec
from tests.compat.cases import ENGINE, TINY

pytestmark = pytest.mark.installed

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Returns a function that runs an example in this process, and returns the lines that it printed."""
    # The tiny checkpoints have no chat template, so a copy of their tokenizer gets one.
    shutil.copy(TINY / "target" / "tokenizer.json", tmp_path)
    template = "{% for message in messages %}# {{ message.content }}\n{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    # With the sizes of the compatibility tests, both use the same compiled programs.
    monkeypatch.setattr(jaxspec, "LLM", functools.partial(jaxspec.LLM, tokenizer=tmp_path, **ENGINE))

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run_example


def test_every_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_generate(run_example):
    lines = run_example("generate", TINY / "target")
    assert len(lines) == 3
    assert all(re.fullmatch(r".+ -> .{3,} \((length|stop)\)", line) for line in lines)


def test_chat_and_stream(run_example):
    printed = "\n".join(run_example("chat_and_stream", TINY / "target"))
    assert re.fullmatch(r"First answer: .*\S.*\nSecond answer: .*\S.*", printed, re.DOTALL)


def test_compare_drafters(run_example):
    lines = run_example("compare_drafters", TINY / "target", "ngram", TINY / "eagle3")
    ngram, eagle3 = (re.search(r": ([\d.]+) tokens per step, .*? text (.+)", line) for line in lines)
    assert float(ngram[1]) > 1 and float(eagle3[1]) > 1
    assert ngram[2] == eagle3[2]


def test_extract(run_example, monkeypatch):
    monkeypatch.setattr(jaxspec, "LLM", functools.partial(jaxspec.LLM, max_model_len=128))
    *records, speed = run_example("extract", TINY / "target")
    # This model's context is too short for a whole record. `test_real_models.py` checks those.
    assert len(records) == 6 and all("full_name" in record for record in records)
    assert float(speed.split()[0]) > 1


def test_seeds(run_example):
    texts = [line.partition(": ")[2] for line in run_example("seeds", TINY / "target")]
    assert texts[:4] == texts[4:]
    assert texts[0] != texts[1]
    assert texts[2] == texts[3]


def test_threads(run_example):
    lines = run_example("threads", TINY / "target")
    assert len({line.partition(" -> ")[2] for line in lines}) == 3


def test_batch_file(run_example, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # The job's own process then compiles faster too.
    lines = run_example("batch_file", TINY / "draft")
    assert [re.fullmatch(r"(\w+): .+ \((\d+) tokens\)", line).groups() for line in lines] == [
        ("capital", "8"),
        ("story", "24"),
    ]


@pytest.mark.tunix
def test_grpo(run_example):
    pytest.importorskip("tunix")
    rewards = [float(line.split()[1].rstrip(",")) for line in run_example("grpo") if line.startswith("reward ")]
    assert len(rewards) == 20 and max(rewards[:3]) < 0.1 and min(rewards[-3:]) > 0.5
