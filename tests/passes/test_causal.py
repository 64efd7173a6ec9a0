"""Only a mask that hides exactly the future becomes the flag."""

import pytest
import torch
from support import assert_matches_eager
from torch.nn import functional


def positions(queries, keys):
    return torch.arange(queries)[:, None], torch.arange(keys)


MASKS = {
    "compared": (lambda row, column: column <= row, True),
    "added": (lambda row, column: torch.where(column > row, -torch.inf, 0.0), True),
    "one further": (lambda row, column: column <= row + 1, False),
    "from the end": (lambda row, column: column <= row + (len(column) - len(row)), False),
    "window": (lambda row, column: (column <= row) & (column > row - 2), False),
    "finite": (lambda row, column: torch.where(column > row, -1.0, 0.0), False),
}


@pytest.mark.parametrize(("mask", "is_causal"), MASKS.values(), ids=MASKS)
def test_a_mask_is_recognised_or_kept(mask, is_causal):
    def attend(x, y):
        return functional.scaled_dot_product_attention(x, y, y, mask(*positions(x.shape[1], y.shape[1])))

    fast = assert_matches_eager(
        attend, [(torch.randn(2, n, 4), torch.randn(2, m, 4)) for n, m in [(3, 5), (4, 4), (1, 3)]]
    )
    (node,) = (node for node in fast.programs[0].graph.nodes if str(node.primitive) == "attention")
    assert (node.args[3] is None, node.args[5]) == (is_causal, is_causal)
