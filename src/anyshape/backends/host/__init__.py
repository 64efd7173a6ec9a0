"""The host function of a program, for a CPU or a GPU: its frame, shape arithmetic, guards and launch order."""
