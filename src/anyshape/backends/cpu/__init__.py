"""The CPU back end: LLVM through llvmlite, with explicit vectors whose width comes from the host."""
