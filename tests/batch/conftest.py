import json
import os
import sys
from pathlib import Path

import pytest

from jaxspec.batch import job
from jaxspec.cli import main
from tests.batch.fake_frontend import FakeFrontend

ROOT = Path(__file__).parents[2]


class Workspace:
    """Runs `jaxspec batch` on an input and an output in a temporary folder."""

    def __init__(self, folder, capsys):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.model = "some/model"
        self.message = ""
        self._capsys = capsys

    def write(self, rows):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def write_prompts(self, count):
        self.write({"prompt": f"prompt {number}"} for number in range(1, count + 1))

    def arguments(self, *flags):
        return ["-i", str(self.input), "-o", str(self.output), "--model", str(self.model), *flags]

    def run(self, *flags):
        """Returns the exit status, and keeps standard error in `message`."""
        try:
            status = main(["batch", *self.arguments(*flags)])
        except SystemExit as exit:
            status = exit.code
        self.message = self._capsys.readouterr().err
        return status or 0

    def records(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def workspace(tmp_path, capsys):
    return Workspace(tmp_path, capsys)


@pytest.fixture
def frontend(monkeypatch):
    fake = FakeFrontend()
    monkeypatch.setattr(job, "load_frontend", fake.load)
    return fake


@pytest.fixture
def batch(workspace, frontend):
    """A workspace whose jobs use the fake frontend."""
    return workspace


@pytest.fixture
def importable_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'kernels'}", prepend=os.pathsep)


@pytest.fixture
def fake_command(importable_checkout):
    return [sys.executable, str(Path(__file__).with_name("fake_frontend.py")), "batch"]


@pytest.fixture
def real_command(importable_checkout):
    return [sys.executable, str(ROOT / "scripts" / "batch_infer.py")]
