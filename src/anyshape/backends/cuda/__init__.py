"""The back end for NVIDIA GPUs: Triton kernels, and LLVM host code that launches them."""
