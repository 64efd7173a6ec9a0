"""What the emitter builds a vector loop from."""
