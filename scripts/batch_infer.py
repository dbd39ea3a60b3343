"""Runs `jaxspec batch` with the given arguments."""

import sys

from jaxspec.cli import main

if __name__ == "__main__":
    main(["batch", *sys.argv[1:]])
