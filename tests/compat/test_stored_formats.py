"""Files of format version 1 open and resume after they were copied to another place, with new modification times."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.compat import cases

pytestmark = pytest.mark.installed


@pytest.fixture(autouse=True)
def copied_samples(tmp_path, monkeypatch):
    shutil.copytree(cases.RECORDED, tmp_path / "samples", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "samples")


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def read_weights(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(Path(folder, "weights").resolve())


def test_a_native_checkpoint_converts_to_the_present_version():
    assert json.loads(Path("model/jaxspec.json").read_text())["format_version"] == 1
    assert cases.run_command("convert", "model", "converted") == 0
    with cases.open_engine("converted") as llm:
        assert cases.generate_samples(llm) == cases.recorded("outputs")["stored"]


def test_a_half_finished_batch_job_resumes():
    assert json.loads(Path("out.jsonl.resume").read_text())["version"] == 1
    finished = read_rows("finished.jsonl")
    assert finished[-1]["usage"]["completion_tokens"] == 256  # This row sets no limit of its own.
    # The message of the failed row is altered, to show that stored rows are kept and not run again.
    output = Path("out.jsonl")
    output.write_bytes(output.read_bytes().replace(b"'hot'", b"'old'"))
    finished[1]["error"] = finished[1]["error"].replace("'hot'", "'old'")

    for _ in range(2):  # The second run finds a finished job.
        assert cases.run_command(*cases.BATCH_COMMAND) == 1  # One row is invalid.
        for row, released in zip(read_rows(output), finished, strict=True):
            assert released.items() <= row.items()


def test_an_interrupted_training_run_resumes(capsys):
    (saved,) = Path("eagle3.training").glob("step-*")
    assert json.loads((saved / "state.json").read_text())["format_version"] == 1
    Path("eagle3").rename("released")

    assert cases.run_command(*cases.TRAIN_COMMAND) == 0
    assert re.search(rf"(?i)resum.* step {saved.name.removeprefix('step-')}\b", capsys.readouterr().err)
    trained = read_weights("eagle3")
    for name, weight in read_weights("released").items():
        np.testing.assert_allclose(trained[name], weight, atol=2e-3, err_msg=name)
