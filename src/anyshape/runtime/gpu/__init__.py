"""Programs on a GPU. Nothing here is imported until one is needed."""
