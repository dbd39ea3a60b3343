"""The same as `jaxspec bench step`."""

import sys

from jaxspec.cli import main

if __name__ == "__main__":
    main(["bench", "step", *sys.argv[1:]])
