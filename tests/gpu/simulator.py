"""A CUDA driver with no GPU behind it. Kernels run in Triton's interpreter, and the real host code launches them.

Its memory starts as garbage, and a kernel that touches any byte outside an allocation fails the test.
"""

import bisect
import ctypes
import dataclasses
import itertools
import json
import math
import threading
from collections import defaultdict

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from anyshape.backends.cuda import toolchain
from anyshape.backends.cuda.routines import Source
from anyshape.gpu import driver

ATTRIBUTES = {16: 4, 75: 9, 76: 0, 97: 232448}  # Few processors, so that small tests reach the large tiles.
MEMORY_BYTES = 1 << 30
_OUT_OF_MEMORY, _LAUNCH_FAILED = 2, 719
_BLOCKS, _NUMPY_DTYPES = {}, {}
_LIBDEVICE = {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power, "exp": np.exp,
    "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tanh": np.tanh,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint, "fmod": np.fmod,
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # fmt: skip


def _word(address):
    return ctypes.c_uint64.from_address(address)


class Simulator:
    def __init__(self):
        self.faults = []
        self.launched = []  # The source of each launch.
        self.waits = 0
        self.blocks, self._starts, self._freed = {}, [], defaultdict(list)
        self._modules, self._handles = {}, itertools.count(1)
        self._callbacks, self._captures, self.graphs = {}, {}, {}
        self._contexts = threading.local()
        self._lock = threading.RLock()  # The interpreter patches Triton's modules while it runs.

    def address_of(self, name):
        if name not in self._callbacks:
            function = getattr(self, name)

            def guarded(*words):
                try:
                    needs_context = not name.startswith(("cuInit", "cuDevice", "cuCtxPush", "cuGetError", "cuDriver"))
                    assert not needs_context or getattr(self._contexts, "depth", 0), f"{name} without a context"
                    with self._lock:
                        return function(*words) or 0
                except Exception as fault:
                    self.faults.append(fault)
                    return _LAUNCH_FAILED

            arity = function.__code__.co_argcount - 1
            self._callbacks[name] = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * arity)(guarded)
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def install(self, compiles=False):
        compile_function = toolchain.compile_function

        def as_text(function, source, target):
            if compiles:
                with self._lock:
                    compile_function(function, source, target)
            return toolchain.Binary(json.dumps(source).encode(), 32 * source.warps, 0)

        driver.address_of, toolchain.compile_function = self.address_of, as_text

    def require_allocated(self, addresses, size):
        if np.size(addresses):
            low, high = int(np.min(addresses)), int(np.max(addresses)) + size
            start = self._starts[bisect.bisect_right(self._starts, low) - 1]
            if not start <= low < high <= start + self.blocks[start][0]:
                distinct = np.unique(addresses)
                assert len(distinct) > 1, f"{size} bytes at {low:#x} lie outside every allocation"
                for half in np.array_split(distinct, 2):
                    self.require_allocated(half, size)

    def cuInit(self, flags):
        pass

    def cuDeviceGetCount(self, answer):
        _word(answer).value = 2

    def cuDeviceGet(self, answer, ordinal):
        _word(answer).value = ordinal

    def cuDeviceGetAttribute(self, answer, attribute, device):
        _word(answer).value = ATTRIBUTES[attribute]

    def cuDevicePrimaryCtxRetain(self, answer, device):
        _word(answer).value = device + 1

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.depth = getattr(self._contexts, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, answer):
        self._contexts.depth -= 1

    def cuCtxSynchronize(self):
        self.waits += 1

    def cuStreamSynchronize(self, stream):
        self.waits += 1

    def cuEventSynchronize(self, event):
        self.waits += 1

    def cuEventCreate(self, answer, flags):
        _word(answer).value = next(self._handles)

    def cuEventRecord(self, event, stream):
        pass

    def cuGetErrorString(self, status, answer):
        self._text = ctypes.create_string_buffer(repr(self.faults[-1:]).encode())
        _word(answer).value = ctypes.addressof(self._text)

    def cuMemPoolCreate(self, answer, properties):
        _word(answer).value = next(self._handles)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        pass

    def cuMemAllocFromPoolAsync(self, answer, size, pool, stream):
        if size > MEMORY_BYTES:
            return _OUT_OF_MEMORY
        memory = self._freed[size].pop() if self._freed[size] else np.empty(size + 512, np.uint8)
        memory.fill(0xFF)
        _word(answer).value = start = (memory.ctypes.data + 511) // 256 * 256
        self.blocks[start] = size, memory
        bisect.insort(self._starts, start)

    def cuMemHostAlloc(self, answer, size, flags):
        return self.cuMemAllocFromPoolAsync(answer, size, 0, 0)

    def cuMemFreeAsync(self, address, stream):
        self._starts.remove(address)
        size, memory = self.blocks.pop(address)
        self._freed[size].append(memory)

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self.require_allocated(target, size)
        ctypes.memmove(target, source, size)

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        self.require_allocated(source, size)
        ctypes.memmove(target, source, size)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        self.require_allocated(source, size)
        self.cuMemcpyHtoDAsync_v2(target, source, size, stream)

    def cuDriverGetVersion(self, answer):
        _word(answer).value = 13000

    def cuStreamCreate(self, answer, flags):
        _word(answer).value = next(self._handles)

    def cuStreamIsCapturing(self, stream, answer):
        pass

    def cuStreamBeginCapture_v2(self, stream, mode):
        self._captures[stream] = []

    def cuStreamEndCapture(self, stream, answer):
        _word(answer).value = handle = next(self._handles)
        self.graphs[handle] = self._captures.pop(stream)

    def cuGraphInstantiateWithFlags(self, answer, graph, flags):
        _word(answer).value = handle = next(self._handles)
        self.graphs[handle] = self.graphs[graph]

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        for launch in self.graphs[graph]:
            self._run(*launch)

    def cuModuleLoadData(self, answer, code):
        name, text, types, *options = json.loads(ctypes.string_at(code))
        source = Source(name, text, tuple(types), *options)
        _word(answer).value = handle = next(self._handles)
        self._modules[handle] = source, toolchain.function_of(source).fn
        self._modules[handle][1].__globals__["core"] = tl.core  # So that it is patched too: tl.max is written in it.

    def cuModuleUnload(self, module):
        del self._modules[module]

    def cuModuleGetFunction(self, answer, module, name):
        assert ctypes.string_at(name).decode() == self._modules[module][0].name
        _word(answer).value = module

    def cuFuncSetAttribute(self, function, attribute, value):
        pass

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        source, function = self._modules[handle]
        tasks, *ones, threads, _, _ = (ctypes.c_uint32 * 6).from_address(config)
        assert (ones, threads) == ([1, 1], 32 * source.warps) and tasks
        self.launched.append(source)
        arguments = []
        for position, kind in enumerate(source.types):
            value, dtype = _word(_word(parameters + 8 * position).value).value, tl.str_to_ty(kind, None)
            assert not dtype.is_ptr() or value % 16 == 0, f"parameter {position} of {source.name} is misaligned"
            data = np.array([value], np.uint64).view(np.uint64 if dtype.is_ptr() else np.int64)
            arguments.append(tl.tensor(interpreter.TensorHandle(data, dtype), dtype))
        if (stream := _word(config + 32).value) in self._captures:
            self._captures[stream].append((function, tasks, arguments))
        else:
            self._run(function, tasks, arguments)

    def _run(self, function, tasks, arguments):
        builder, patches = interpreter.interpreter_builder, interpreter._patch_lang(function)
        try:
            self._complete_the_interpreter(patches)
            _hasten_the_interpreter(patches)
            with np.errstate(all="ignore"):
                builder.set_grid_dim(tasks, 1, 1)
                for task in reversed(range(tasks)):  # No kernel may count on their order.
                    builder.set_grid_idx(task, 0, 0)
                    function(*arguments)
        finally:
            patches.restore()

    def _complete_the_interpreter(self, patches):
        """Patches Triton's interpreter, which lacks libdevice and rounding to bfloat16, and reduces one by one."""
        builder = interpreter.interpreter_builder
        for name, function in _LIBDEVICE.items():
            patches.set_attr(libdevice, name, _elementwise(function))
        patches.set_attr(tl, "inline_asm_elementwise", lambda text, _, operands, *rest: _ASSEMBLY[text](*operands))
        for name in "gdc_wait", "gdc_launch_dependents":
            patches.set_attr(cuda, name, lambda: None)
        patches.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        patches.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        patches.set_attr(interpreter, "_convert_float", _convert_bfloat16)
        patches.set_attr(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        patches.set_attr(interpreter.ScanOps, "generic_scan", _scan_by_doubling)
        patches.set_attr(builder, "create_dot", _dot)
        patches.set_attr(builder, "get_all_ones_value", _all_ones)
        patches.set_attr(builder, "binary_op", _binary)
        for name, mask_at in ("masked_load", 1), ("masked_store", 2), ("atomic_rmw", 3), ("atomic_cas", None):
            patches.set_attr(builder, f"create_{name}", self._checking(getattr(builder, f"create_{name}"), mask_at))

    def _checking(self, access, mask_at):
        def checked(*args):
            pointers = args[mask_at == 3]
            touched = pointers.data if mask_at is None else pointers.data[args[mask_at].data.astype(bool)]
            self.require_allocated(touched, pointers.get_element_ty().primitive_bitwidth // 8)
            return access(*args)

        return checked


def _hasten_the_interpreter(patches):
    """The interpreter tests each sum for overflow and drops the answer, and keeps rebuilding the same few types."""
    builder = interpreter.interpreter_builder
    patches.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patches.set_attr(tl.block_type, "__init__", _describe_block)
    patches.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)


def _describe_block(block, element, shape, describe=tl.block_type.__init__):
    key = element.name, *(getattr(size, "value", size) for size in shape)
    if key not in _BLOCKS:
        describe(block, element, shape)
        _BLOCKS[key] = vars(block)
    vars(block).update(_BLOCKS[key])


def _numpy_dtype(kind, find=interpreter._get_np_dtype):
    if kind.scalar.name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[kind.scalar.name] = find(kind)
    return _NUMPY_DTYPES[kind.scalar.name]


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _elementwise(function):
    def apply(*operands):
        data = function(*(x.handle.data.astype(float) for x in operands)).astype(operands[0].handle.data.dtype)
        if any(x.shape for x in operands):
            return _tensor(data, operands[0].dtype)
        return tl.tensor(interpreter.TensorHandle(data, operands[0].dtype), operands[0].dtype)

    return apply


_ASSEMBLY = {"ex2.approx.ftz.f32 $0, $1;": _elementwise(lambda x: np.where(x < -126, 0, np.exp2(x)))}


def _convert_bfloat16(data, source, target, rounding):
    if source == tl.bfloat16:
        return data.view(ml_dtypes.bfloat16).astype(np.float32)
    return data.astype(ml_dtypes.bfloat16)


def _binary(left, right, operation):
    """The interpreter's own version gives a comparison the type of its operands."""
    data = operation(left.data, right.data)
    if data.dtype == bool:
        return interpreter.TensorHandle(data, tl.int1)
    return interpreter.TensorHandle(data.astype(left.data.dtype, copy=False), left.dtype.scalar)


def _all_ones(dtype):
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _dot(left, right, total, *options):
    wide = total.data.dtype
    factors = (
        (x.data.view(ml_dtypes.bfloat16) if x.dtype == tl.bfloat16 else x.data).astype(wide) for x in (left, right)
    )
    return interpreter.TensorHandle(np.matmul(*factors) + total.data, total.dtype.scalar)


def _combined(self, left, right, dtype):
    return self.combine_fn.fn(_tensor(left, dtype), _tensor(right, dtype)).handle.data


def _reduce_by_halves(self, inputs):
    (x,), axis = inputs, self.axis or 0
    data = x.handle.data.reshape(-1) if self.axis is None else x.handle.data
    while data.shape[axis] > 1:
        data = _combined(self, *np.split(data, 2, axis), x.dtype)
    return [self.to_tensor(data if self.keep_dims else data.squeeze(axis), x.dtype)]


def _scan_by_doubling(self, inputs):
    (x,), step = inputs, 1
    data = x.handle.data.copy()
    while step < data.shape[1]:
        data[:, step:] = _combined(self, np.roll(data, step, 1), data, x.dtype)[:, step:]
        step *= 2
    return [self.to_tensor(data, x.dtype)]
