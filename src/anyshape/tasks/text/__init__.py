"""Text in and out of a loaded file. `tokenizers` and Jinja are imported only when they are first needed."""
