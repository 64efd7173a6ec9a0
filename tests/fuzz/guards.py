"""The checked mode: every buffer is alone, with a guard page at one end and a canary at the other.

That holds for arguments, weights, packed weights, temporaries, scratch and outputs. All start as NaN, so an element
that is read before it is written shows in the results.
"""

import ctypes
import math
import mmap
from collections import defaultdict

import numpy as np
import torch
from backends.guarded_calls import PAGE, PROT_NONE, mprotect

import anyshape.schedule
from anyshape.backends.cpu import allocation, launches, program
from anyshape.backends.cpu.launches import Launcher
from anyshape.backends.host.context import SCRATCH, SCRATCH_STRIDE
from anyshape.backends.llvm.ir import Pointer
from anyshape.runtime import weights
from anyshape.runtime.executable import Executable
from anyshape.schedule.memory import DynamicBuffer, MemoryPlan
from anyshape.shapes import product
from anyshape.tensor import dlpack_layout as dlpack

_POISON = 0xFF
_idle = defaultdict(list)  # By size. They are never unmapped, so a tensor may outlive its case.


def _between_guards(size):
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    for start in 0, PAGE + size:
        assert mprotect(pages.ctypes.data + start, PAGE, PROT_NONE) == 0
    return pages[PAGE:-PAGE]


class Guards:
    def __init__(self, side):
        self._side, self._taken = side, []
        self._callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(self._address_of_new)

    def take(self, size):
        capacity = PAGE << (size // PAGE).bit_length()
        pages = _idle[capacity].pop() if _idle[capacity] else _between_guards(capacity)
        pages.fill(_POISON)
        start = capacity - size if self._side == "end" else 0
        self._taken.append((pages, pages[:start] if start else pages[size:], pages.ctypes.data + start))
        return pages[start : start + size]

    def _address_of_new(self, size):
        self.take(size)
        return self._taken[-1][2]

    def tensor(self, shape, dtype):
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape).detach()

    def release(self):
        """Returns whether every canary is intact."""
        taken, self._taken = self._taken, []
        for pages, _, _ in taken:
            _idle[len(pages)].append(pages)
        return all(canary.min() == _POISON for _, canary, _ in taken)

    def install(self, patch):
        """Installs the guard pages into whatever is compiled while the patch lasts."""
        link = Executable._link
        imports = {"guarded": ctypes.cast(self._callback, ctypes.c_void_p).value}

        def guarded(size):
            return size.function.call("guarded", [size], "ptr")

        def unshared_plan(kernels, bytes_of, at_entry):
            return MemoryPlan([], {}, {buffer: DynamicBuffer(0, size) for buffer, size in bytes_of.items()})

        def guarded_scratch(launcher, tasks):
            if tasks.scratch_bytes != 0:
                stride = launcher._sizes.size(tasks.scratch_bytes)
                (launcher._context + SCRATCH).store(guarded(stride * launcher._threads))
                (launcher._context + SCRATCH_STRIDE).store(stride)
            return {}

        def guarded_output(sizes, frame, schedule, buffer):
            allocation.allocate_output(sizes, frame, schedule, buffer)
            word = frame + (allocation.first_output_word(schedule) + schedule.output_positions[buffer])
            data = guarded(sizes.size(product(schedule.outputs[buffer]) * buffer.dtype.itemsize))
            (Pointer(word.of("ptr").load(), "i64") + (dlpack.TENSOR + dlpack.DATA)).store(data)
            return data

        patch.setattr(Executable, "_link", lambda executable, built, own: link(executable, built, own | imports))
        patch.setattr(anyshape.schedule, "plan_memory", unshared_plan)
        patch.setattr(Launcher, "_reserve", lambda launcher, part, size: guarded(launcher._checked(size)))
        patch.setattr(Launcher, "_take_dynamic_scratch", guarded_scratch)
        for user in launches, program:
            patch.setattr(user, "allocate_output", guarded_output)
        patch.setattr(weights.Block, "take", lambda block, value: self.take(weights.bytes_of(value)))
