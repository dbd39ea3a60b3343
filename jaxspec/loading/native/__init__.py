"""jaxspec's own stored format, for checkpoints and training states."""
