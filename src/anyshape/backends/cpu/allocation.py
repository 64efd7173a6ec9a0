"""Code that allocates a call's memory: the arena, and a new allocation for each output."""

from __future__ import annotations

import mmap
from collections.abc import Mapping

from anyshape.backends.host import abi
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Function, Pointer, Value, leave_if
from anyshape.kernel import Buffer
from anyshape.schedule import Schedule
from anyshape.shapes import Size, product
from anyshape.tensor import DType, Sizes
from anyshape.tensor import dlpack_layout as dlpack

_LARGE_BLOCK = 4 << 20


def output_bytes(sizes: Sizes, dtype: DType) -> Size:
    return product(sizes) * dtype.itemsize + 8 * (dlpack.MANAGED_WORDS + 2 * len(sizes)) + CACHE_LINE


def _allocate(size: Value) -> Value:
    """Emits a `malloc`. A large block asks for huge pages, which are several times as quick to touch at first."""
    module = size.function.module
    if "allocate_block" not in module.functions:
        function = Function(module, "allocate_block", ["i64"], "ptr")
        function.is_routine = True
        (count,), advice = function.parameters, getattr(mmap, "MADV_HUGEPAGE", None)
        block = function.call("malloc", [count], "ptr")
        if advice is not None:
            with function.when((count > _LARGE_BLOCK) & block.differs(0)):
                spare = (count.like(0) - block.cast("ptrtoint", "i64")) & (mmap.PAGESIZE - 1)
                start, length = Pointer(block, "i8") + spare, (count - spare) & -mmap.PAGESIZE
                function.call("madvise", [start, length, function.constant(advice, "i32")], "i32")
        function.leave(block)
    return size.function.call("allocate_block", [size], "ptr")


def reserve_arena(frame: Pointer, part: int, needed: Value) -> Value:
    """Grows a part of the arena, and returns its first aligned byte, or null. `needed` includes alignment padding."""
    function, arena = needed.function, Pointer((frame + abi.ARENA).of("ptr").load(), "i64") + 2 * part
    address, capacity = arena.of("ptr"), arena + 1
    with function.when(capacity.load() < needed):
        function.call("free", [address.load()])
        grown = _allocate(needed)
        address.store(grown)
        capacity.store(grown.equals(0).select(0, needed))
    return _aligned(address.load())


def first_output_word(schedule: Schedule) -> int:
    return abi.HEADER_WORDS + len(schedule.symbols) + len(schedule.inputs)


def allocate_output(sizes: SizeEmitter, frame: Pointer, schedule: Schedule, buffer: Buffer) -> Value:
    """Leaves the block in the frame, and returns the address of the data. Its size is known not to overflow."""
    shape, function = schedule.outputs[buffer], sizes.function
    if (name := f"allocate_output{len(shape)}") not in function.module.functions:
        _define_output(Function(function.module, name, ["ptr", *["i64"] * (2 + len(shape))], "ptr"))
    word = frame + (first_output_word(schedule) + schedule.output_positions[buffer])
    count, kind = sizes.size(output_bytes(shape, buffer.dtype)), dlpack.rank_and_dtype(len(shape), buffer.dtype)
    data = function.call(name, [word, count, kind, *map(sizes.size, shape)], "ptr")
    leave_if(data.equals(0), abi.Status.OUT_OF_MEMORY)
    return data


def _define_output(function: Function) -> None:
    """It allocates a block, stores that in a word and fills in its DLPack header. It returns the data, or null."""
    function.is_routine = True
    result, count, rank_and_dtype, *shape = function.parameters
    block, rank = Pointer(_allocate(count), "i64"), len(shape)
    leave_if(block.address.equals(0), block.address)
    Pointer(result, "ptr").store(block.address)
    extents, strides = block + dlpack.MANAGED_WORDS, block + (dlpack.MANAGED_WORDS + rank)
    data = _aligned((strides + rank).address)
    fields: Mapping[int, Value | int] = {
        dlpack.VERSION: dlpack.MAJOR_VERSION,
        dlpack.DELETER: function.address_of("free"),
        dlpack.TENSOR + dlpack.DATA: data,
        dlpack.TENSOR + dlpack.DEVICE: dlpack.DEVICE_CPU,
        dlpack.TENSOR + dlpack.RANK_AND_DTYPE: rank_and_dtype,
        dlpack.TENSOR + dlpack.SHAPE: extents.address,
        dlpack.TENSOR + dlpack.STRIDES: strides.address,
    }
    for word in range(dlpack.MANAGED_WORDS):
        (block + word).store(fields.get(word, 0))
    stride = function.integer(1)
    for axis, size in reversed(list(enumerate(shape))):
        (extents + axis).store(size)
        (strides + axis).store(stride)
        stride *= size.at_least(1)
    function.leave(data)


def _aligned(address: Value) -> Value:
    return ((address.cast("ptrtoint", "i64") + (CACHE_LINE - 1)) & -CACHE_LINE).cast("inttoptr", "ptr")
