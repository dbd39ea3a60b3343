"""Pallas GPU kernels and the XLA references that define their results. This package is internal to jaxspec.

Each operation has a folder. Its `__init__.py` chooses an implementation, `reference.py` is plain JAX, and `hopper.py`
is the kernel for Hopper GPUs (H100 and H200). The docstring of `mosaic` explains the GPU terms that the kernels use.
"""

from typing import Literal

# The implementation that an operation uses:
# - "xla" always uses the reference.
# - "pallas" uses the kernel at the sizes where it is faster than XLA.
# - "invariant" uses the kernel at every size and fixes the order of its sums, so that results do not depend on the
#   rest of the batch.
# - "interpret" runs the kernels of "invariant" in Pallas's interpreter on the CPU, for tests.
Kernels = Literal["xla", "pallas", "invariant", "interpret"]
