"""Prints the table of every patch that anyshape makes."""

import anyshape.capture.builtins  # noqa: F401  The front ends have added their own rows by this point.
from anyshape.system.patching import PATCHES

if __name__ == "__main__":
    print(*PATCHES, sep="\n")
