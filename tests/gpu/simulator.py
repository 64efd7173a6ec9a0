"""A CUDA driver with no GPU behind it. Kernels run in Triton's interpreter, and the real host code launches them.

Its memory starts as garbage, and a kernel that touches any byte outside an allocation fails the test. As in the
real driver, waiting for a stream that captures, or for its whole context, is an error that spoils the capture.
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
from gpu import structures
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from anyshape.backends.cuda import toolchain
from anyshape.backends.cuda.routines import Source
from anyshape.gpu import driver

ATTRIBUTES = {16: 4, 75: 9, 76: 0, 97: 232448}  # Few processors, so that small tests reach the large tiles.
MEMORY_BYTES = 1 << 30
_OUT_OF_MEMORY, _LAUNCH_FAILED = 2, 719
PROGRAMMATIC = structures.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, structures.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
_BLOCKS, _NUMPY_DTYPES = {}, {}
_LIBDEVICE = {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power, "exp": np.exp,
    "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tanh": np.tanh,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint, "fmod": np.fmod,
    "erf": np.vectorize(math.erf, otypes=[float]),
}  # fmt: skip


def _word(address):
    return ctypes.c_uint64.from_address(address)


def _shared_bytes_of(source):
    """Any number that differs between kernels shows whether it reaches each launch."""
    return len(source.text)


class Graph:
    def __init__(self):
        self.nodes, self.edges = {}, {}

    def append(self, handle, launch):
        if self.nodes:
            self.edges[next(reversed(self.nodes)), handle] = 0, 0
        self.nodes[handle] = launch

    def in_order(self):
        """Only the edges order the nodes. Of those that are ready, the newest runs first."""
        waiting = list(self.nodes)
        while waiting:
            blocked = {target for source, target in self.edges if source in waiting}
            waiting.remove(ready := max(set(waiting) - blocked))
            yield self.nodes[ready]


class Simulator:
    def __init__(self):
        self.faults = []
        self.launched = []  # The source of each launch.
        self.waits = 0
        self.driver_version = 13000
        self.before_each_call = lambda name: None  # Where a test lets another thread in.
        self.refused = {}  # The status with which a function of this name is to fail.
        self.blocks, self._starts, self._freed = {}, [], defaultdict(list)
        self._modules, self._handles = {}, itertools.count(1)
        self._callbacks, self._captures, self._spoiled, self.graphs = {}, {}, set(), {}
        self._contexts = threading.local()
        self._lock = threading.RLock()  # The interpreter patches Triton's modules while it runs.

    def address_of(self, name):
        if name not in self._callbacks:
            function = getattr(self, name)

            def guarded(*words):
                try:
                    needs_context = not name.startswith(("cuInit", "cuDevice", "cuCtxPush", "cuGetError", "cuDriver"))
                    assert not needs_context or getattr(self._contexts, "depth", 0), f"{name} without a context"
                    self.before_each_call(name)
                    with self._lock:
                        return self.refused.get(name) or function(*words) or 0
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
            return toolchain.Binary(json.dumps(source).encode(), 32 * source.warps, _shared_bytes_of(source))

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
        return self._wait_for(set(self._captures))

    def cuStreamSynchronize(self, stream):
        return self._wait_for({stream} & set(self._captures))

    def _wait_for(self, capturing):
        self.waits += 1
        self._spoiled |= capturing
        return structures.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if capturing else 0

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
        _word(answer).value = self.driver_version

    def cuStreamCreate(self, answer, flags):
        _word(answer).value = next(self._handles)

    def cuStreamIsCapturing(self, stream, answer):
        ctypes.c_int.from_address(answer).value = stream in self._captures

    def cuStreamBeginCapture_v2(self, stream, mode):
        self._captures[stream] = Graph()

    def cuStreamEndCapture(self, stream, answer):
        graph = self._captures.pop(stream)
        if stream in self._spoiled:
            self._spoiled.remove(stream)
            return structures.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        self._keep(graph, answer)

    def _keep(self, graph, answer):
        _word(answer).value = handle = next(self._handles)
        self.graphs[handle] = graph

    def cuGraphCreate(self, answer, flags):
        assert flags == 0
        self._keep(Graph(), answer)

    def cuGraphAddKernelNode_v2(self, answer, graph, dependencies, count, parameters):
        node = structures.KernelNode.from_address(parameters)
        assert not (count or node.extra or node.kern or node.ctx)
        _word(answer).value = handle = next(self._handles)
        self.graphs[graph].nodes[handle] = self._launch_of(node, node.func, node.kernelParams)

    def cuGraphAddDependencies_v2(self, graph, sources, targets, data, count):
        assert self.driver_version >= 12030
        for at, edge in enumerate((structures.Edge * count).from_address(data)):
            source, target = _word(sources + 8 * at).value, _word(targets + 8 * at).value
            assert (edge.from_port, edge.type) in ((0, 0), PROGRAMMATIC) and not (edge.to_port or any(edge.reserved))
            self._require_that_it_waits(self.graphs[graph].nodes[target][0], edge.type)
            self.graphs[graph].edges[source, target] = edge.from_port, edge.type

    def cuGraphInstantiateWithFlags(self, answer, graph, flags):
        self._keep(self.graphs[graph], answer)

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        assert stream not in self._captures, "a graph cannot be launched into a capture"
        for launch in self.graphs[graph].in_order():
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
        config = structures.LaunchConfig.from_address(config)
        launch = self._launch_of(config, handle, parameters)
        for attribute in (structures.LaunchAttribute * config.numAttrs).from_address(config.attrs):
            assert attribute.id == structures.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            self._require_that_it_waits(handle, attribute.value[0])
        self.launched.append(self._modules[handle][0])
        if config.hStream in self._captures:
            self._captures[config.hStream].append(next(self._handles), launch)
        else:
            self._run(*launch)

    def _require_that_it_waits(self, handle, starts_early):
        assert not starts_early or "gdc_wait" in self._modules[handle][0].text, "it would race with the kernel before"

    def _launch_of(self, sides, handle, parameters):
        source = self._modules[handle][0]
        assert (sides.gridDimY, sides.gridDimZ, sides.blockDimY, sides.blockDimZ) == (1, 1, 1, 1) and sides.gridDimX
        assert (sides.blockDimX, sides.sharedMemBytes) == (32 * source.warps, _shared_bytes_of(source))
        addresses = (ctypes.c_uint64 * (len(source.types) + 2)).from_address(parameters)
        *values, scratch, profile = (_word(address).value for address in addresses)
        assert scratch == profile == 0  # The two parameters that Triton adds.
        arguments = []
        for position, (kind, value) in enumerate(zip(source.types, values, strict=True)):
            dtype = tl.str_to_ty(kind, None)
            assert not dtype.is_ptr() or value % 16 == 0, f"parameter {position} of {source.name} is misaligned"
            data = np.array([value], np.uint64).view(np.uint64 if dtype.is_ptr() else np.int64)
            arguments.append(tl.tensor(interpreter.TensorHandle(data, dtype), dtype))
        return handle, sides.gridDimX, arguments

    def _run(self, handle, tasks, arguments):
        function = self._modules[handle][1]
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
