import shutil
from pathlib import Path

import pytest

from jaxspec.cli import main
from jaxspec.training.trainer import Trainer

VERSION_1 = Path(__file__).with_name("version_1")


class Run:
    """Runs `jaxspec train-drafter` on a random target of 32 tokens, in a folder of its own."""

    target = VERSION_1 / "target"

    def __init__(self, folder):
        self.folder, self.output, self.training_folder = folder, folder / "head", folder / "head.training"
        self.prompts = Path(shutil.copy(VERSION_1 / "prompts.jsonl", folder))

    def __call__(self, *options):
        """Returns the exit status."""
        paths = ["--model", self.target, "--prompts", self.prompts, "-o", self.output]
        engine = ["--skip-tokenizer-init", "--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 16]
        sizes = ["--max-tokens", 20, "--draft-vocab-size", 24, "--batch-tokens", 64]
        steps = ["--epochs", 12, "--learning-rate", 0.02, "--seed", 1]  # This seed holds out answers that stop early.
        with pytest.raises(SystemExit) as ended:
            main(["train-drafter", *map(str, [*paths, *engine, *sizes, *steps, *options])])
        return ended.value.code

    def interrupted(self, steps):
        real_step = Trainer.step

        def step(trainer, state):
            if state.step == steps:
                raise KeyboardInterrupt
            return real_step(trainer, state)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Trainer, "step", step)
            return self()

    def with_version_1_state(self):
        """Copies in the folder that a run of the first release left after a Ctrl-C."""
        shutil.copytree(VERSION_1 / "head.training", self.training_folder)
        return self


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("finished"))
    assert run("--export-speculators", run.folder / "exported") == 0
    return run
