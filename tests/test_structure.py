"""Only `jaxspec/models` knows a model family. The import contracts in pyproject.toml check the imports."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FAMILY = re.compile(r"llama|qwen|mistral|mixtral|smollm|gemma|deepseek|granite", re.IGNORECASE)
# Benchmarks and default arguments name published checkpoints, which always end in a size such as "8b" or "135M".
CHECKPOINT = re.compile(r"[\w./-]+-\d+[bm]\b[\w-]*", re.IGNORECASE)


def families_named(source):
    return FAMILY.findall(CHECKPOINT.sub("", source))


def test_no_source_file_outside_models_names_a_family():
    files = [path for package in ("jaxspec", "kernels") for path in (ROOT / package).rglob("*.py")]
    naming = {path.parent for path in files if families_named(path.read_text())}
    assert naming == {ROOT / "jaxspec" / "models"}


@pytest.mark.parametrize(("source", "found"), [('if kind == "qwen3":', ["qwen"]), ('shape = "llama-3.1-8b"', [])])
def test_a_family_is_told_from_a_checkpoint(source, found):
    assert families_named(source) == found
