"""How Python and generated code talk: through a frame, which is an array of 64-bit words.

After the header come the symbols of the inputs, then every input's address, then a word for each output, and last the
symbols that the program binds. The caller sets the last two groups to zero.

An output is one allocation: a DLManagedTensorVersioned, its shape and strides, and its data. `free` deletes it.
"""

from __future__ import annotations

from enum import IntEnum

CACHE_LINE = 64  # In bytes. Every buffer starts on one.

ARENA = 0  # In: the address of two words for each part of the arena: its address and its bytes. The program grows it.
WEIGHTS = 1  # In: the address of a table of addresses.
FINGERPRINT = 2  # In: on a GPU, the address of the weight fingerprint. On any device it may be `ONLY_GUARDS`.
FAILED = 3  # Out: which requirement or which launch failed.
FAILING_VALUE = 4  # Out: the element that failed a check, or which check of a binding point failed.
CLOCK = 5  # In: zero, or the address of the words in which to time each launch.
HEADER_WORDS = 6

ONLY_GUARDS = -1  # It stops an entry after its guards, with the status `WEIGHTS_CHANGED`.

CLOCK_LAST, CLOCK_SPARE, CLOCK_TOTALS = range(3)  # The time of the last tick, a word for the first, then nanoseconds.

ENTRY_SLOTS, DYNAMIC_SCRATCH, DYNAMIC_SLOTS = range(3)  # The parts of an arena. Each dynamic slot is one more.


class Status(IntEnum):
    DONE = 0
    GUARD_FAILED = 1
    REQUIREMENT_FAILED = 2
    CHECK_FAILED = 3
    WEIGHTS_CHANGED = 4
    OUT_OF_MEMORY = 5
    DEVICE_FAILED = 6
