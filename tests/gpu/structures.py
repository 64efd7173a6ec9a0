"""The driver's structures and constants as the simulator reads them. test_driver.py holds them to cuda.h."""

from ctypes import Structure, c_int, c_uint8, c_uint32, c_uint64

CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1
CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901

_SIDES = [(f"{part}Dim{axis}", c_uint32) for part in ("grid", "block") for axis in "XYZ"]
_SIDES += [("sharedMemBytes", c_uint32)]
IN_THE_HEADER = {}


def _structure(name, *fields):
    return IN_THE_HEADER.setdefault(name, type(name, (Structure,), {"_fields_": fields}))


LaunchConfig = _structure("CUlaunchConfig", *_SIDES, ("hStream", c_uint64), ("attrs", c_uint64), ("numAttrs", c_uint32))
LaunchAttribute = _structure("CUlaunchAttribute", ("id", c_int), ("value", c_uint64 * 8))
KernelNode = _structure(
    "CUDA_KERNEL_NODE_PARAMS_v2",
    ("func", c_uint64),
    *_SIDES,
    *((name, c_uint64) for name in ("kernelParams", "extra", "kern", "ctx")),
)
Edge = _structure(
    "CUgraphEdgeData", *((name, c_uint8) for name in ("from_port", "to_port", "type")), ("reserved", c_uint8 * 5)
)
