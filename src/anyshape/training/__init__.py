"""The forward and backward graphs of a captured function, and their link to a library's autograd."""
