"""The engines that jaxspec is compared with. Nothing here imports jax."""
