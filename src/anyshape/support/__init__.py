"""General data structures and timing, which know nothing of tensors."""
