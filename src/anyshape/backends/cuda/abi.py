"""How Python and a GPU program's host code talk. The frame is the CPU's, but its arena word points at a workspace.

The weight fingerprint is two words: the GPU's address of some (address, expected word) pairs, and their count.
"""

from __future__ import annotations

# The words of a workspace. A callback returns an address, or -1 if it raised.
STREAM = 0
REPORT = 1  # Host memory that checks write to.
EVENT = 2  # Recorded behind the last check.
RESERVE = 3  # `reserve(bytes, part)`: new memory for a part of the arena.
NEW_OUTPUT = 4  # `new_output(address of its sizes, position)`
LOAD = 5  # `load(unused, entry)`: fills an entry of the table of functions.
BEGIN_SEGMENT = 6  # `begin_segment(unused, its first launch)` answers with one of the three below.
RECORD = 7  # `record(address of its function, tasks, threads, shared bytes and parameters, their count)`
END_SEGMENT = 8  # `end_segment(unused, unused)`: builds a graph of what was recorded.
IS_RECORDING = 9  # Whether each launch is recorded, besides being made.
DRIVER_STATUS = 10  # Out.
FIXED_SCRATCH = 11  # For kernels whose need does not depend on the sizes. It lies in the arena, after the slots.
PARTS = 12  # Then two words for each part of the arena: its address and its bytes.

LAUNCH_EACH, RECORDING, REPLAYED = range(3)

FINGERPRINT_PAIRS, FINGERPRINT_PAIR_COUNT = range(2)

# The table of functions has two entries for each source: with indices of 32 bits, and of 64.
FUNCTION_HANDLE, FUNCTION_THREADS, FUNCTION_SHARED_BYTES, FUNCTION_WORDS = range(4)

DRIVER_FUNCTIONS = (
    "cuEventRecord", "cuEventSynchronize", "cuLaunchKernelEx", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize",
)  # fmt: skip
