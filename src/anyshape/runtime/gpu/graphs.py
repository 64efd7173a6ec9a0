"""Builds a CUDA graph from kernel nodes.

Stream capture would be shorter, but while any stream captures, no thread may synchronise the context.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from anyshape.gpu import driver

# CUDA_KERNEL_NODE_PARAMS_v2: the function, the grid, the block, the shared bytes, the parameters and three nulls.
_KERNEL_NODE = struct.Struct("Q7IQ24x")
# CUgraphEdgeData: the port that it leaves, the port that it enters, and its type.
_EDGE = struct.Struct("3B5x")
_PROGRAMMATIC_PORT = _PROGRAMMATIC_TYPE = 1


class Launch(NamedTuple):
    function: int
    tasks: int
    threads: int
    shared_bytes: int
    parameters: Sequence[int]


def instantiate(launches: Sequence[Launch], overlaps_launches: bool) -> int:
    """Returns an executable graph that makes the launches in order."""
    graph = ctypes.c_uint64()
    driver.call("cuGraphCreate", ctypes.addressof(graph), 0)
    try:
        nodes = array("Q", [_add_node(graph.value, launch) for launch in launches])
        if (count := len(nodes) - 1) > 0:
            edge = _EDGE.pack(_PROGRAMMATIC_PORT, 0, _PROGRAMMATIC_TYPE) if overlaps_launches else _EDGE.pack(0, 0, 0)
            edges, first = array("Q", edge * count), _address(nodes)
            driver.call("cuGraphAddDependencies_v2", graph.value, first, first + 8, _address(edges), count)
        return driver.query("cuGraphInstantiateWithFlags", graph.value, 0)
    finally:
        driver.call("cuGraphDestroy", graph.value)


def _add_node(graph: int, launch: Launch) -> int:
    values = array("q", launch.parameters)
    addresses = array("Q", range(_address(values), _address(values) + 8 * len(values), 8))
    sides = launch.tasks, 1, 1, launch.threads, 1, 1
    node = array("Q", _KERNEL_NODE.pack(launch.function, *sides, launch.shared_bytes, _address(addresses)))
    return driver.query("cuGraphAddKernelNode_v2", graph, 0, 0, _address(node))


def _address(words: array[int]) -> int:
    return words.buffer_info()[0]
