"""A mixture of experts: each token goes through a few of many SwiGLU MLPs, and their outputs are summed.

No token is dropped, however many choose one expert. It has no kernel, so every device runs the reference.
"""

from jaxspec_kernels.experts.operands import Experts, Routes, route
from jaxspec_kernels.experts.reference import mix, scratch_bytes

__all__ = ["Experts", "Routes", "mix", "route", "scratch_bytes"]
