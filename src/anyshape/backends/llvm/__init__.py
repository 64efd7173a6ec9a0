"""LLVM: building IR, compiling and linking it, and the disk cache of machine code."""
