"""Runs `jaxspec bench step` with the given arguments."""

import sys

from jaxspec.cli import main

if __name__ == "__main__":
    main(["bench", "step", *sys.argv[1:]])
