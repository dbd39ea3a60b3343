"""Trains the tiny model family in checkpoints/tiny from the source of Python's standard library."""

import argparse
import os
import sys
from pathlib import Path

PHASES = ("target", "draft", "eagle3", "dflash", "held_out", "hybrid")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("checkpoints/tiny"))
    parser.add_argument("--only", nargs="+", choices=PHASES, help="redo these phases, replacing what they wrote")
    parser.add_argument("--quick", action="store_true", help="a trial run that is small enough for a CPU")
    parser.add_argument("--seconds", type=float, default=205, help="the time limit for all training")
    arguments = parser.parse_args()
    if not arguments.only and any((arguments.out / phase).exists() for phase in PHASES):
        parser.error(f"{arguments.out} already holds models; name another folder, or redo some with --only")

    # Tuning the matrix products of models this small takes longer than training them.
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    sys.setswitchinterval(0.0005)  # Otherwise the tracing thread holds the GIL too long for training to run.
    from tiny.clock import Clock

    clock = Clock(arguments.seconds)
    from tiny.phases import FamilyTrainer
    from tiny.recipe import FULL, QUICK

    phases = [phase for phase in PHASES if phase in (arguments.only or PHASES)]
    FamilyTrainer(arguments.out, QUICK if arguments.quick else FULL, clock, phases).run()


if __name__ == "__main__":
    main()
