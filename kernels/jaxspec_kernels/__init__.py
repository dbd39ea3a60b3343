"""Pallas GPU kernels, each beside the XLA reference that defines it. Internal to jaxspec."""

from typing import Literal

# "pallas" uses a kernel wherever it is faster than XLA. "invariant" uses them at every size, with one order of
# summation. "interpret" is "invariant" in a simulator on the CPU, for tests.
Kernels = Literal["xla", "pallas", "invariant", "interpret"]
