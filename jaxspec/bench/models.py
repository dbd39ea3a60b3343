"""Builds and describes the engines that benchmarks run, which have random weights in a published model's shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxspec.bench.floor import DeviceRates
from jaxspec.config import MAX_DEPTH, METHODS_WITHOUT_MODEL
from jaxspec.engine.device.startup import start_jax
from jaxspec.engine.loop import Loop
from jaxspec.llm import LLM

Row = dict[str, Any]


@dataclass(frozen=True)
class EngineSetup:
    """The target, the drafter and the options of an engine to measure."""

    shape: str
    drafter: str
    depth: int | None  # None lets the engine choose.
    acceptance_rates: tuple[float, ...]  # Entry i is the synthetic chance that i + 1 drafts are accepted.
    options: dict[str, Any]
    packs_accepted_tokens: bool = False

    def load(self, **options: Any) -> LLM:
        speculative = None
        if self.drafter != "none":
            rates = (self.acceptance_rates + (0.0,) * MAX_DEPTH)[: MAX_DEPTH if self.depth is None else self.depth]
            speculative = {
                "model": folder_of(self.drafter),
                "num_speculative_tokens": self.depth,
                "disable_padded_drafter_batch": self.packs_accepted_tokens,
                "rejection_sample_method": "synthetic",
                "synthetic_acceptance_rates": rates,
            }
        options = self.options | {"load_format": "dummy", "skip_tokenizer_init": True} | options
        return LLM(folder_of(self.shape), speculative_config=speculative, **options)

    def labels(self, llm: LLM) -> Row:
        """Returns the columns that say what was measured."""
        runner, has_drafter = loop_of(llm).runner, self.drafter != "none"
        first_rates = " ".join(f"{rate:.2g}" for rate in self.acceptance_rates[:3])
        return {
            "device": jax.devices()[0].device_kind,
            "shape": self.shape,
            "weights": "random",
            "dtype": runner.dtype,
            "kernels": "xla" if runner.config.kernels == "xla" else "pallas",
            "quantization": llm._frontend.config.quantization,
            "batch_invariant": llm._frontend.config.batch_invariant,
            "drafter": self.drafter,
            "depth": 0 if not has_drafter else "adaptive" if self.depth is None else self.depth,
            "disable_padded_drafter_batch": self.packs_accepted_tokens or None,
            "acceptance": f"synthetic {first_rates}" if has_drafter else None,
        }


def timing_columns(seconds: float, floor: float | None, rates: DeviceRates) -> Row:
    row: Row = {
        "read_tb_s": rates.bytes_per_second / 1e12,
        "matmul_tflop_s": rates.flops_per_second / 1e12,
        "step_ms": seconds * 1e3,
    }
    if floor is None:
        return row | {"floor": "none: it depends on which experts the tokens choose"}
    return row | {"floor_ms": floor * 1e3, "share_of_floor": floor / seconds}


def loop_of(llm: LLM) -> Loop:
    """Returns the engine's loop once no step is in flight. The caller may use it while no request is open."""
    engine = llm._frontend.engine
    return engine.call(lambda: engine.loop).result()


def default_shape() -> str:
    return "smollm2-135m" if start_jax().platform == "cpu" else "llama-3.1-8b"


def folder_of(name: str) -> str:
    """Returns the folder of a built-in shape. A hub id, a path or a method is returned unchanged."""
    shapes = {folder.name: str(folder) for folder in (Path(__file__).parent / "shapes").iterdir()}
    if name.lower() not in shapes and name not in METHODS_WITHOUT_MODEL and "/" not in name and not Path(name).exists():
        raise ValueError(f"unknown shape {name!r}; use one of {', '.join(sorted(shapes))}, a hub id or a folder")
    return shapes.get(name.lower(), name)
