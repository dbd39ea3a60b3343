"""Runs the examples of the README and the manual, with the tiny model in the place of every other."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys

import pytest
import typer
from safetensors.numpy import load_file

import jaxspec
from jaxspec.cli import app
from tests.batch.conftest import ROOT
from tests.engine.harness import SIZES
from tests.images.pictures import picture
from tests.local_ray import local_ray
from tests.server.harness import serving
from tests.tiny import HEADS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Installing and testing are what CI itself does. The scripts run for minutes, and a server until it is stopped.
# A stand-in's temporary folder has "pytest-" in its path.
NOT_RUN = re.compile(r"jaxspec serve|-m venv|pip install|pytest(?!-)|train_tiny\.py|batch_job\.py|fp8_\w+\.py")
SHELL = """
jaxspec() {
    case $1 in
        generate) python -m jaxspec generate --model "$MODEL" "${@:2}" --max-tokens 8 ;;
        batch) python -m jaxspec "$@" --max-tokens 8 ;;
        train-drafter) python -m jaxspec "$@" --max-tokens 8 --epochs 1 --batch-tokens 64 ;;
        *) python -m jaxspec "$@" ;;
    esac
}
python() { "$PYTHON" "$@"; }
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pytest.fixture
def ray():
    with local_ray():
        yield


@pytest.fixture
def examples(request, tiny_model, tiny_vision_hybrid, tmp_path, monkeypatch):
    """Gives a page's examples at a small scale, and moves to a folder with the files that they read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # a model without a stand-in fails, here and in commands
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("prompts.jsonl", "in.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps({"id": n, "prompt": f"Row {n}"}) + "\n" for n in range(10)))
    picture(2, 3).save(tmp_path / "photo.png")
    outputs = (f"out{number}" for number in itertools.count())
    stand_ins = {
        r"HuggingFaceTB/[\w.-]+|(?<!\$)\bMODEL\b": str(tiny_model),
        r"Qwen/Qwen3\.\d-27B[\w-]*": str(tiny_vision_hybrid),
        r"yuhuili/EAGLE3[\w.-]+|\bHEAD\b": str(HEADS / "eagle3"),
        r"\bOUT\b": lambda _: next(outputs),
        r"\b(?=scripts/|benchmarks/|examples/|checkpoints/)": f"{ROOT}/",
        r"\.venv/bin/": "",
        r"num_gpus=\d+": "num_gpus=0",
        r"ActorPoolStrategy\(size=\d+": "ActorPoolStrategy(size=1",
    }

    def examples(page, language):
        for block in blocks(page, language):
            if re.search(r"\bray\b", block):
                request.getfixturevalue("ray")
            yield functools.reduce(lambda text, rule: re.sub(*rule, text), stand_ins.items(), block)

    return examples


@pytest.mark.slow
@pytest.mark.ray
@pages_with("python")
def test_the_python_examples_run(page, examples, tiny_model, monkeypatch):
    small_llm = functools.partial(jaxspec.LLM, **SIZES)
    monkeypatch.setattr(jaxspec, "LLM", small_llm)
    names = {"LLM": small_llm, "SamplingParams": jaxspec.SamplingParams, "target": tiny_model, "source": "x = 1"}
    names["llm"] = small_llm(tiny_model, speculative_config={"method": "ngram"})
    names["train"] = lambda rollouts: load_file(tiny_model / "model.safetensors")
    with serving(names["llm"], model_names=[str(tiny_model)]) as served:
        for example in examples(page, "python"):
            exec(example.replace("http://127.0.0.1:8000", served.url), names)


@pytest.mark.slow
@pytest.mark.ray
@pages_with("sh")
def test_the_shell_examples_run(page, examples, tiny_model):
    variables = {
        "PYTHON": sys.executable,
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "MODEL": str(tiny_model),
        "SLURM_ARRAY_TASK_ID": "0",
    }
    for example in examples(page, "sh"):
        commands = [part for part in re.split(r"\n| && ", example.replace("\\\n", "")) if not NOT_RUN.search(part)]
        subprocess.run(["bash", "-euc", "\n".join([SHELL, *commands])], env=os.environ | variables, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_quoted_source_path_exists(page):
    roots = [ROOT, ROOT / "jaxspec", ROOT / "kernels" / "jaxspec_kernels"]
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
        assert any((root / path).exists() for root in roots), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_quoted_command_has_its_flags(page):
    """Also those in tables and sentences, and those too large to run."""
    for quoted in re.findall(r"(?:^|[`/])jaxspec ([^`#\n]+)", page.read_text(), re.MULTILINE):
        command, words = typer.main.get_command(app), quoted.split()
        while hasattr(command, "commands") and words and words[0] != "--help":
            command = command.commands[words.pop(0)]
        known = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, quoted
