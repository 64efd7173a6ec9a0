"""The back end for NVIDIA GPUs: Triton kernels, and host code from the CPU's back end that launches them."""
