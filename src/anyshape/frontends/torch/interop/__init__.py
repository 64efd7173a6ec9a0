"""How compiled code fits into PyTorch: modules, the GPU allocator, Dynamo, custom operators and Hugging Face."""
