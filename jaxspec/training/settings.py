"""The settings of a training run. A run resumes only if they are unchanged."""

from dataclasses import dataclass

from jaxspec import checks
from jaxspec.config import MAX_DEPTH

METHODS = ("eagle3", "dflash")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `jaxspec train-drafter`. None means a default that depends on the method or the target."""

    method: str = "eagle3"
    depth: int | None = None
    layers: int | None = None
    taps: tuple[int, ...] | None = None
    draft_vocab_size: int = 32000
    epochs: int = 8
    batch_tokens: int = 2048
    learning_rate: float | None = None
    held_out: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        checks.choice("--method", self.method, METHODS)
        limits = {"depth": MAX_DEPTH, "layers": 64, "draft_vocab_size": 2**28, "epochs": 2**20}
        for name, most in (limits | {"batch_tokens": 2**20, "held_out": 2**20}).items():
            if getattr(self, name) is not None:
                checks.integer(f"--{name.replace('_', '-')}", getattr(self, name), 1, most)
        if self.learning_rate is not None:
            checks.number("--learning-rate", self.learning_rate, 0, 1, exclude_low=True)
        checks.integer("--seed", self.seed, 0)

    @property
    def num_drafts(self) -> int:
        return self.depth or {"eagle3": 3, "dflash": 7}[self.method]
