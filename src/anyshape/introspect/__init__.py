"""All that reads or rewrites the frames and the bytecode of running Python."""
