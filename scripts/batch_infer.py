"""The same as `jaxspec batch`."""

import sys

from jaxspec.cli import main

if __name__ == "__main__":
    main(["batch", *sys.argv[1:]])
