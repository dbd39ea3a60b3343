"""What every Pallas kernel needs. Each operation also has a `why_unsupported` of its own, for its shapes."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MIN_JAX = (0, 11, 2)


def why_unsupported(device: jax.Device, dtype: DTypeLike) -> str | None:
    """Why no kernel can run on this device and type, or None if they can."""
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"they need a Hopper GPU (H100 or H200), and the device is {device.device_kind}"
    if jax.__version_info__ < MIN_JAX:
        return f"they need jax {'.'.join(map(str, MIN_JAX))} or newer, and this is {jax.__version__}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"they need dtype bfloat16, not {jnp.dtype(dtype).name}"
    return None
