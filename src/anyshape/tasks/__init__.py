"""Whole tasks that a file can hold: embedding, reranking and generating text, all without PyTorch."""
