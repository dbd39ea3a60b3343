"""Pallas GPU kernels, each beside the XLA reference that defines it. Internal to jaxspec."""

from typing import Literal

# "interpret" runs the Pallas kernel in a simulator on the CPU, for tests.
Kernels = Literal["xla", "pallas", "interpret"]
