"""The `anyshape` command."""
