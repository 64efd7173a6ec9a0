"""What anyshape needs of the interpreter and the operating system."""
