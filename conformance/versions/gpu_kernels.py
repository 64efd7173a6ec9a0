"""Has the installed Triton compile the usual kinds of kernel for sm_90, and runs them in the simulator."""

import sys
from pathlib import Path

import numpy as np
import triton

import anyshape

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
from gpu.simulator import Simulator


def layer(x, ids):
    heads = x[ids].half()[None, None]
    attended = anyshape.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return attended.float(), (x @ x.T).softmax(-1).cumsum(0)


(simulator := Simulator()).install(compiles=True)
x, ids = anyshape.randn(5, 16), anyshape.tensor([4, 0, 2])
fast = anyshape.compile(layer, shapes="static")
for actual, expected in zip(fast(x.cuda(), ids.cuda()), layer(x, ids), strict=True):
    np.testing.assert_allclose(actual.cpu().numpy(), expected.numpy(), rtol=2e-3, atol=2e-3)
assert not simulator.faults and {"attention", "matmul", "check"} <= {source.name for source in simulator.launched}
print(f"Triton {triton.__version__} compiles for sm_90")
