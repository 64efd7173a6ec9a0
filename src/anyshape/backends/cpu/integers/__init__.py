"""Products in integer arithmetic, and the kernels that prepare their operands."""
