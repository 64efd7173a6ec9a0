"""The Python state that traced code reads and writes."""
