import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from jaxspec.batch import job
from jaxspec.batch.journal import sorting_path
from jaxspec.batch.resume import model_fingerprint, resume_path

SEED = ("--seed", "3")


def interrupt(batch, frontend, after, *flags):
    frontend.on_finish = mock.Mock(side_effect=[*[None] * after, KeyboardInterrupt])
    assert batch.run(*SEED, *flags) == 130
    frontend.on_finish = lambda: None
    frontend.prepared.clear()


@pytest.fixture
def uninterrupted(batch, frontend):
    """Returns the finished output of a job of 20 rows, then runs the job again and interrupts it after 8 rows."""
    batch.write_prompts(20)
    assert batch.run(*SEED) == 0
    finished = batch.output.read_bytes()
    interrupt(batch, frontend, 8, "--overwrite")
    return finished


def test_ctrl_c_then_the_same_command_runs_only_the_missing_rows(batch, frontend, uninterrupted):
    assert "8 rows are saved" in batch.message
    assert batch.run(*SEED) == 0
    assert batch.output.read_bytes() == uninterrupted
    assert len(frontend.prepared) == 12 and "8 from an earlier run" in batch.message


def test_an_output_cut_anywhere_resumes(batch, uninterrupted):
    partial = batch.output.read_bytes()
    for size in [0, 1, len(partial) - 1, *random.Random(0).sample(range(len(partial)), 10)]:
        for tail in (b"", b"\0" * 9 + b'"}\n'):  # A power cut can leave the second tail.
            batch.output.write_bytes(partial[:size] + tail)
            assert batch.run(*SEED) == 0
            assert batch.output.read_bytes() == uninterrupted


def test_a_crash_while_sorting_loses_nothing(batch, frontend, uninterrupted):
    with mock.patch.object(Path, "replace", side_effect=OSError(28, "No space left on device")):
        assert batch.run(*SEED) == 2
    assert len(batch.records()) == 20
    sorting_path(batch.output).write_text("left by kill -9")
    loads = frontend.loads
    assert batch.run(*SEED) == 0
    assert batch.output.read_bytes() == uninterrupted
    assert frontend.loads == loads and not sorting_path(batch.output).exists()


def test_a_full_disk_stops_the_job_and_it_resumes(batch, fake_command, uninterrupted, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The size limit would also cut cached bytecode short.
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(uninterrupted) - 200},) * 2)"
    limited = [sys.executable, "-c", f"import os, resource, sys; {limit}; os.execv(sys.argv[1], sys.argv[1:])"]
    stopped = subprocess.run([*limited, *fake_command, *batch.arguments(*SEED)], capture_output=True, text=True)
    assert stopped.returncode == 2 and "File too large. 18 rows are saved" in stopped.stderr
    assert batch.run(*SEED) == 0
    assert batch.output.read_bytes() == uninterrupted


def test_a_finished_job_keeps_its_file_and_its_exit_status(batch, frontend):
    batch.write([{"prompt": "a"}, "broken"])
    assert batch.run() == 1
    finished = batch.output.read_bytes()
    assert (batch.run(), frontend.loads, batch.output.read_bytes()) == (1, 1, finished)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "other/model"], "model was 'some/model' and is now 'other/model'"),
        (["--seed", "4"], "seed was 3"),
        (["--dtype", "bfloat16"], "dtype was"),
        (["--temperature", "0"], "temperature was 1.0"),
        (["--speculative-config", '{"method": "ngram", "rejection_sample_method": "standard"}'], "speculative_config"),
        (["--quantization", "fp8"], "quantization was None"),
        (["--batch-invariant"], "batch_invariant was False"),
        (["--chat"], "chat was False"),
        (["--max-tokens", "256"], "openai_chat_max_tokens was None"),
        (["--shard", "0/2"], "shard was '0/1'"),
    ],
)
def test_other_settings_are_refused(batch, uninterrupted, flags, cause):
    partial = batch.output.read_bytes()
    assert batch.run(*SEED, *flags) == 2
    assert cause in batch.message and batch.output.read_bytes() == partial
    assert batch.run(*SEED, *flags, "--overwrite") == 0
    assert batch.run(*SEED, *flags) == 0
    assert batch.run(*SEED) == 2


def test_a_changed_input_is_refused_and_a_moved_one_is_not(batch, uninterrupted):
    original = batch.input.read_text()
    batch.input.write_text(original.replace("prompt 20", "prompt 21"))
    assert batch.run(*SEED) == 2 and "input_sha256" in batch.message
    batch.input = batch.input.with_name("moved.jsonl")
    batch.input.write_text(original)
    assert batch.run(*SEED) == 0


def test_an_input_that_changes_under_the_job_stops_it(batch, frontend):
    batch.write_prompts(20)
    frontend.on_finish = lambda: batch.write_prompts(21)
    assert batch.run() == 2 and "changed while" in batch.message


def test_other_weights_in_the_same_folder_are_refused(batch, frontend, tmp_path):
    batch.model = tmp_path
    batch.write_prompts(9)
    (tmp_path / "model.safetensors").write_bytes(b"before")
    # Resume files store this value, so it must not change.
    assert model_fingerprint(str(tmp_path)) == "8b4ae9371bbdd8be"
    interrupt(batch, frontend, 2)
    (tmp_path / "model.safetensors").write_bytes(b"after!")
    assert batch.run(*SEED) == 2 and "model_files" in batch.message


@pytest.mark.parametrize(
    ("flag", "name", "setting"),
    [
        ("--model", "jaxspec.json", "other_model_files"),
        ("--model", "weights/d/0123", "other_model_files"),
        ("--model", "chat_template.json", "other_model_files"),
        ("--tokenizer", "tokenizer.json", "tokenizer_files"),
        ("--speculative-config", "jaxspec.json", "drafter_files"),
    ],
)
def test_a_changed_file_of_a_local_model_is_refused(batch, frontend, tmp_path, flag, name, setting):
    folder = tmp_path / "model"
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("before")
    drafter = json.dumps({"method": "draft_model", "model": str(folder), "rejection_sample_method": "standard"})
    flags = flag, drafter if flag == "--speculative-config" else str(folder)
    batch.write_prompts(9)
    interrupt(batch, frontend, 2, *flags)
    (folder / name).write_text("after!")
    assert batch.run(*SEED, *flags) == 2 and f"{setting} was" in batch.message
    (folder / name).write_text("before")
    assert batch.run(*SEED, *flags) == 0


def replace_with_a_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


CHANGES = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "line removed": lambda path: path.write_bytes(path.read_bytes().partition(b"\n")[2]),
    "replaced": replace_with_a_copy,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("rows_done", [5, 19])
def test_an_output_changed_during_the_job_stops_it_and_it_resumes(batch, frontend, uninterrupted, change, rows_done):
    frontend.on_finish = lambda: len(batch.records()) == rows_done and CHANGES[change](batch.output)
    assert batch.run(*SEED, "--overwrite") == 2 and "another program changed or deleted" in batch.message
    frontend.on_finish = lambda: None
    assert batch.run(*SEED) == 0
    assert batch.output.read_bytes() == uninterrupted


@pytest.mark.parametrize("needs_sorting", [False, True])
def test_an_edit_that_keeps_the_size_of_the_output_is_noticed(batch, frontend, needs_sorting):
    batch.write(["broken", *[{"prompt": "a"}] * (9 if needs_sorting else 1)])
    frontend.on_finish = lambda: batch.output.write_bytes(batch.output.read_bytes().replace(b"JSON", b"json"))
    assert batch.run() == 2 and "another program changed" in batch.message


@pytest.mark.parametrize("content", [b"", b"precious\n" * 999], ids=["shorter", "longer"])
def test_an_output_changed_while_the_model_loads_is_left_alone(batch, frontend, uninterrupted, content):
    def load(config):
        batch.output.write_bytes(content)
        return frontend.load(config)

    with mock.patch.object(job, "load_frontend", load):
        assert batch.run(*SEED) == 2
    assert "another program changed" in batch.message and batch.output.read_bytes() == content


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_second_job_is_refused_beside_a_running_one(batch, frontend, flags):
    batch.write_prompts(2)
    refusals = []
    frontend.on_finish = lambda: refusals.append((batch.run(*flags), "another job is writing" in batch.message))
    assert batch.run() == 0
    assert refusals == [(2, True)] * 2 and len(batch.records()) == 2


def test_an_unrelated_file_is_replaced_only_with_overwrite_and_after_the_model_loads(batch):
    batch.write_prompts(1)
    batch.output.write_text("precious")
    assert batch.run() == 2 and "--overwrite" in batch.message
    with mock.patch.object(job, "load_frontend", side_effect=ValueError("no such model")):
        assert batch.run("--overwrite") == 2
    assert batch.output.read_text() == "precious" and not resume_path(batch.output).exists()
    assert batch.run("--overwrite") == 0 and len(batch.records()) == 1


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_output_that_links_to_the_input_is_refused(batch, link):
    batch.write_prompts(1)
    original = batch.input.read_bytes()
    link(batch.output, batch.input)
    assert batch.run("--overwrite") == 2
    assert "destroy the input" in batch.message and batch.input.read_bytes() == original


@pytest.mark.parametrize("line", [b"notes\n", b'{"line": 99}\n', b'{"line": -1}\n', b'{"line": 1}\n{"line": 1}\n'])
def test_a_foreign_line_in_the_output_is_named_and_kept(batch, uninterrupted, line):
    edited = line + batch.output.read_bytes()
    batch.output.write_bytes(edited)
    assert batch.run(*SEED) == 2
    assert "is not a result of this job" in batch.message and batch.output.read_bytes() == edited


def test_a_newer_format_is_refused(batch, uninterrupted):
    resume_path(batch.output).write_text('{"version": 3}')
    assert batch.run(*SEED) == 2 and "newer jaxspec" in batch.message


def test_a_job_of_format_version_1_resumes(batch, frontend, tmp_path):
    """The sample represents unfinished jobs that users already have, so it must never be regenerated."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    assert json.loads(resume_path(batch.output).read_text())["version"] == 1
    assert batch.run(*SEED, "--quantization", "fp8") == 2 and "quantization was None" in batch.message
    assert batch.run(*SEED) == 1
    assert batch.output.read_bytes() == (tmp_path / "finished.jsonl").read_bytes()
    assert len(frontend.prepared) == 3


def test_a_job_of_format_version_1_resumes_with_a_native_model_and_an_output_named_csv(batch, tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    batch.model = tmp_path / "model"
    batch.model.mkdir()
    (batch.model / "jaxspec.json").write_text("{}")
    state = json.loads(resume_path(batch.output).read_text())
    state["settings"] |= {"model": str(batch.model), "model_files": "e3b0c44298fc1c14"}  # The hash of no files.
    batch.output = batch.output.rename(tmp_path / "out.csv")
    resume_path(batch.output).write_text(json.dumps(state))
    assert batch.run(*SEED) == 1 and "holds JSON Lines" in batch.message
    assert batch.output.read_bytes() == (tmp_path / "finished.jsonl").read_bytes()


def kill_at_random_points(workspace, command, *flags):
    """Returns the file of an uninterrupted job, and that of the same job killed 20 times."""
    subprocess.run([*command, *workspace.arguments(*flags)], check=True)
    whole = workspace.output.read_bytes()
    workspace.output = workspace.output.with_name("killed.jsonl")
    workspace.output.touch()
    command, chance = [*command, *workspace.arguments(*flags)], random.Random(0)
    for size in sorted(chance.sample(range(len(whole) * 3 // 4), 20)):
        size = max(size, workspace.output.stat().st_size + 1)
        with subprocess.Popen(command) as process:
            while workspace.output.stat().st_size < size and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run(command, check=True)
    return whole, workspace.output.read_bytes()


def test_twenty_kills_leave_the_same_file(workspace, fake_command):
    workspace.write_prompts(1000)
    whole, killed = kill_at_random_points(workspace, fake_command, *SEED)
    assert killed == whole


@pytest.mark.slow
def test_twenty_kills_of_the_real_engine_leave_the_same_file(workspace, real_command, tiny_model):
    workspace.model = tiny_model
    workspace.write({"prompt": f"abab {number}", "max_tokens": 4 + number % 23} for number in range(400))
    flags = ("--dtype", "float32", "--drafter", "ngram", "--max-num-seqs", "4")
    whole, killed = kill_at_random_points(workspace, real_command, *SEED, *flags)
    assert killed == whole


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_setting_that_is_stored_only_when_set_must_not_change_either(batch, frontend, is_set_first):
    batch.write_prompts(2)
    flags = ["--logprobs-mode", "processed_logprobs"]
    assert batch.run(*flags * is_set_first) == 0
    assert batch.run(*flags * (not is_set_first)) == 2 and "logprobs_mode was" in batch.message
