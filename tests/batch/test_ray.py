import json
import re
import subprocess
import time
from unittest import mock

import pytest

from jaxspec import SamplingParams
from jaxspec.batch.resume import resume_path
from tests.local_ray import local_ray

pytestmark = [pytest.mark.slow, pytest.mark.ray]

HELLO = [{"role": "user", "content": "Hi"}]
ENGINE = {"dtype": "float32", "max_num_seqs": 2, "seed": 3}
FLAGS = ("--dtype", "float32", "--max-num-seqs", "2", "--seed", "3", "--max-tokens", "24")
TWO_WORKERS = ("--ray", "--ray-workers", "2")


@pytest.fixture(scope="module")
def ray():
    with local_ray() as ray:
        yield ray


@pytest.fixture
def job(ray, workspace, tiny_model):
    workspace.model = tiny_model
    return workspace


def busy_workers():
    """Returns the workers of this test's own Ray instance that are answering a chunk."""
    import psutil

    def is_busy(process):
        try:
            return bool(re.match(r"ray::MapWorker.*submit", " ".join(process.cmdline())))
        except psutil.Error:
            return False

    return [child for child in psutil.Process().children(recursive=True) if is_busy(child)]


def messages(stderr):
    """Returns the lines of standard error, without a warning that Ray Data prints for any pool of workers."""
    return [line for line in stderr.splitlines() if "has constructor arguments in the object store" not in line]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    return result


def write_and_answer_without_ray(job, count):
    """Returns the finished file."""
    odd_rows = ["{broken", {"prompt": "x" * 999}, {"messages": HELLO, "n": 2, "topic": [1]}]
    job.write([*odd_rows, *({"prompt": f"row {number % 7}"} for number in range(count))])
    assert job.run(*FLAGS) == 1
    finished = job.output.read_bytes()
    job.output = job.output.with_name("ray.jsonl")
    job.output.touch()
    return finished


def test_two_workers_give_every_row_once_though_one_is_killed(job, real_command):
    expected = write_and_answer_without_ray(job, 400)
    with subprocess.Popen([*real_command, *job.arguments(*FLAGS, *TWO_WORKERS)]) as process:
        wait_until(lambda: job.output.stat().st_size, process)
        workers = wait_until(lambda: busy if len(busy := busy_workers()) == 2 else None, process)
        workers[0].kill()
        assert job.output.stat().st_size < len(expected) / 2
        assert process.wait(300) == 1
    assert job.output.read_bytes() == expected


def test_a_job_begun_without_ray_resumes_on_it(job, real_command, monkeypatch):
    monkeypatch.chdir(job.model.parent)
    job.model = f"./{job.model.name}"  # The workers start in another folder.
    expected = write_and_answer_without_ray(job, 40)
    command = [*real_command, *job.arguments(*FLAGS, "--ray")]
    job.output.write_bytes(expected[: len(expected) // 2])
    resume_path(job.output).write_bytes(resume_path(job.output.with_name("out.jsonl")).read_bytes())
    kept = job.output.read_bytes().count(b"\n")
    resumed = subprocess.run(command, capture_output=True, text=True)
    assert (resumed.returncode, resumed.stdout, job.output.read_bytes()) == (1, "", expected)
    summary, first_failure = messages(resumed.stderr)
    assert f"{kept} from an earlier run" in summary and "; 0 tokens/s" not in summary and "line 1" in first_failure


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--model", "./nowhere"], "no folder"), (["--ray-workers", "3"], "room for 2 workers, not 3")]
)
def test_a_job_that_cannot_start_says_why_and_overwrites_nothing(job, real_command, flags, cause):
    job.write_prompts(3)
    job.output.write_text("precious")
    command = [*real_command, *job.arguments("--ray", "--overwrite", *flags)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert len(messages(ended.stderr)) == 1, ended.stderr
    assert ended.returncode == 2 and cause in ended.stderr and job.output.read_text() == "precious"


@pytest.mark.parametrize(
    ("machines", "asked", "devices_each", "plan"),
    [
        ([{"CPU": 8}, {"CPU": 8}, {}], None, 1, (2, 0)),
        ([{"CPU": 8}, {"CPU": 8, "GPU": 4}], None, 1, (4, 1)),
        ([{"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 3}], None, 2, (2, 2)),
        ([{"CPU": 8, "GPU": 4}], 3, 1, (3, 1)),
    ],
)
def test_the_number_of_workers_follows_the_gpus_or_else_the_machines(ray, machines, asked, devices_each, plan):
    from jaxspec.batch.cluster import _plan_workers

    nodes = [{"Alive": True, "Resources": machine} for machine in machines]
    with mock.patch.object(ray, "nodes", return_value=[*nodes, {"Alive": False, "Resources": {"CPU": 1, "GPU": 1}}]):
        assert _plan_workers(asked, devices_each) == plan


@pytest.mark.parametrize(("batch_format", "batch_size"), [("numpy", 3), ("pyarrow", 100), ("pandas", 5)])
def test_map_batches_gives_the_results_of_the_job(ray, job, batch_format, batch_size):
    from jaxspec.batch.ray import Predictor

    rows = [{"prompt": "same"}, {"prompt": "same"}, {"messages": HELLO}, {"prompt_token_ids": [5, 6], "max_tokens": 2}]
    rows += [{"prompt": "a", "temperature": 9.5}, {"prompt": "x" * 999}, {"prompt": "a", "n": 2, "seed": 1}]
    columns = dict.fromkeys(name for row in rows for name in row)
    rows = [{"id": number, "text": "mine"} | columns | row for number, row in enumerate(rows, start=1)]
    job.write(rows)
    assert job.run(*FLAGS) == 1

    dataset = ray.data.from_items(rows, override_num_blocks=2).map_batches(
        Predictor,
        fn_constructor_kwargs={"model": job.model, "sampling_params": SamplingParams(max_tokens=24), **ENGINE},
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=batch_size,
        batch_format=batch_format,
    )
    results = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert results[0]["text"] != results[1]["text"]
    for result, record in zip(results, job.records(), strict=True):
        for name in ("id", "input_text", "text", "finish_reason", "error"):
            assert result[name] == record.get(name)
        assert json.loads(result["result"]) == {n: record[n] for n in record.keys() - {"line", "id", "input_text"}}


def test_a_seeded_row_without_an_id_fails_alone(ray, tiny_model):
    from jaxspec.batch.ray import Predictor

    table = Predictor(tiny_model, column="question", chat=True, **ENGINE)({"question": ["a", "b"], "id": ["x", None]})
    good, bad = table.to_pylist()
    assert json.loads(good["result"])["usage"]["prompt_tokens"] == len("^user: a\nassistant:")
    assert good["error"] is None and bad["text"] is None and "its id" in bad["error"]
