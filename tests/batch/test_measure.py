"""benchmarks/batch_job.py uses the batch job's internals, so this checks that it still runs."""

import re
import subprocess
import sys

import pytest

from tests.batch.conftest import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "figure"),
    [
        ("throughput --rows 8 --prompt-len 4 --output-len 4 --repeats 2", r"job / LLM.generate: [1-9][\d.]*%"),
        ("scale --rows 30", r"30 rows: \d{3,4} MiB"),
    ],
)
def test_the_benchmark_runs_with_random_weights(importable_checkout, tiny_model, arguments, figure):
    engine = ["--model", tiny_model, "--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", "2"]
    command = [sys.executable, ROOT / "benchmarks" / "batch_job.py", *arguments.split(), *engine]
    assert re.search(figure, subprocess.check_output(command, text=True))
