import json
import re
import shutil

import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.cli import main
from jaxspec.loading.native.checkpoint import load_native_weights, read_native


def weights_of(folder):
    return load_native_weights(folder, read_native(folder)[0], "float32")


def assert_same_net(folder, other):
    assert read_native(folder) == read_native(other)
    np.testing.assert_equal(*({name: np.asarray(x) for name, x in weights_of(f).items()} for f in (folder, other)))


def held_out(run):
    return json.loads((run.training_folder / "held_out.json").read_text())


def assert_engine_meets_prediction(run):
    prediction, answers = held_out(run)["predictions"]["head"], held_out(run)["answers"]
    speculative = {"model": run.output, "num_speculative_tokens": prediction["num_speculative_tokens"]}
    options = {"skip_tokenizer_init": True, "dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with LLM(run.target, speculative_config=speculative, **options) as llm:
        prompts = [{"prompt_token_ids": answer["prompt_token_ids"]} for answer in answers]
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20))

    assert [output.outputs[0].token_ids for output in outputs] == [answer["token_ids"] for answer in answers]
    assert {output.outputs[0].finish_reason for output in outputs} == {"stop", "length"}
    measured = np.sum([output.metrics.speculative_decoding.acceptance_histogram for output in outputs], axis=0)
    assert measured.tolist() == prediction["acceptance_histogram"]
    assert measured.all()  # Every number of accepted drafts occurred.


def test_the_engine_measures_what_was_predicted(finished):
    assert_engine_meets_prediction(finished)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("--method", "dflash", "--layers", 1, "--depth", 3),
        ("--method", "dflash", "--layers", 2, "--depth", 3, "--draft-vocab-size", 32),
        ("--layers", 2, "--tap", 2, "--draft-vocab-size", 32),
    ],
)
def test_other_draft_nets_meet_their_predictions(run, options):
    assert run.with_version_1_state()(*options) == 2
    shutil.rmtree(next(run.training_folder.glob("step-*")))  # The error message advises this.
    assert run(*options) == 0
    assert_engine_meets_prediction(run)


def test_the_loss_falls_and_acceptance_rises(run, capsys):
    assert run() == 0
    reports = np.array(re.findall(r"loss ([\d.]+), ([\d.]+) held-out", capsys.readouterr().err), float)
    assert reports[-1, 0] < 0.8 * reports[0, 0]
    assert reports[-1, 1] > reports[0, 1] + 0.2


def test_a_resumed_run_equals_an_uninterrupted_one(run, finished, monkeypatch):
    assert run.interrupted(steps=17) == 130
    assert not run.output.exists()
    assert [path.name for path in run.training_folder.glob("step-*")] == ["step-17"]
    monkeypatch.delattr("jaxspec.training.answers.Frontend")  # Generating the answers again would now fail.
    assert run() == 0
    assert_same_net(run.output, finished.output)


def test_a_run_killed_while_answering_keeps_its_answers(run, finished, capsys):
    run.training_folder.mkdir()
    shutil.copy(finished.training_folder / "answers.json", run.training_folder)
    lines = (finished.training_folder / "answers.jsonl").read_text().splitlines(keepends=True)
    (run.training_folder / "answers.jsonl").write_text("".join(lines[:30]) + lines[30][:20])
    assert run() == 0
    assert f"Answering {len(lines) - 30} of" in capsys.readouterr().err
    assert_same_net(run.output, finished.output)


def test_a_version_1_state_resumes(run, finished, capsys):
    assert run.with_version_1_state()() == 0
    assert "Resuming after step 60" in capsys.readouterr().err
    for name, weight in weights_of(finished.output).items():
        np.testing.assert_allclose(weights_of(run.output)[name], weight, atol=0.02)


def test_a_version_1_run_with_other_fields_in_its_rows_resumes_twice(run, capsys):
    others = {"tools": [{"name": "f"}], "num_beams": 4, "suffix": "!", "chat_template_kwargs": {"x": 1}}
    rows = [json.loads(line) | others for line in run.prompts.read_text().splitlines()]
    run.prompts.write_text("\n".join(map(json.dumps, rows)))
    assert run.with_version_1_state().interrupted(steps=62) == 130
    assert json.loads((run.training_folder / "step-62/state.json").read_text())["format_version"] == 2
    assert run() == 0
    messages = capsys.readouterr().err
    assert re.findall(r"Resuming after step (\d+)", messages) == ["60", "62"]
    assert "Answering" not in messages


@pytest.mark.parametrize("pattern", ["jaxspec.json", "weights/d/*"])
def test_an_edited_native_target_is_refused(run, finished, capsys, pattern):
    shutil.copytree(finished.training_folder, run.training_folder)
    run.target = shutil.copytree(run.target, run.folder / "target")
    with next(run.target.glob(pattern)).open("ab") as file:
        file.write(b" ")
    assert run() == 2
    assert "other_model_files was" in capsys.readouterr().err


def test_an_exported_draft_net_converts_back(finished, tmp_path):
    for source, output, layout in [
        (finished.output, "exported", "speculators"),
        (tmp_path / "exported", "back", "native"),
    ]:
        with pytest.raises(SystemExit, match="0"):
            main(["convert", str(source), str(tmp_path / output), "--target", str(finished.target), "--layout", layout])
    assert_same_net(tmp_path / "back", finished.output)
    for path in (finished.folder / "exported").iterdir():
        assert path.read_bytes() == (tmp_path / "exported" / path.name).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--epochs", 13), "epochs was 12 and is now 13"),
        (("--seed", 0), "seed was 1 and is now 0"),
        (("--max-tokens", 21), "max_tokens was 20 and is now 21"),
        (("--quantization", "fp8"), "quantization was None and is now 'fp8'"),
        (("--method", "eagle"), "--method must be one of"),
        (("--depth", 0), "--depth must be"),
        (("--tap", 3), "each --tap must be an integer from 0 to 2"),
        (("--load-format", "dummy"), "random weights"),
    ],
)
def test_bad_or_changed_settings_are_refused(run, capsys, options, message):
    assert run.with_version_1_state()(*options) == 2
    assert message in capsys.readouterr().err
    assert (run.training_folder / "step-60").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("prompts.jsonl", "[", "[1, ", "prompts was"),
        ("prompts.jsonl", "]", "", "line 1 of"),
        ("head.training/answers.jsonl", "token_ids", "ids", "line 1 of"),
        ("head.training/step-60/state.json", '"format_version": 1', '"format_version": 3', "upgrade jaxspec"),
        ("head.training/step-60/arrays/_METADATA", "{", "", "damaged"),
    ],
)
def test_changed_files_are_refused(run, capsys, name, old, new, message):
    path = run.with_version_1_state().folder / name
    path.write_text(path.read_text().replace(old, new, 1))
    assert run() == 2
    assert message in capsys.readouterr().err


def test_a_finished_draft_net_is_not_overwritten(finished, capsys):
    assert finished() == 2
    assert "already exists" in capsys.readouterr().err


def test_a_run_that_could_not_start_leaves_nothing(run, capsys):
    assert run("--max-model-len", 4) == 2
    assert "leaves no room" in capsys.readouterr().err
    assert not run.training_folder.exists()
