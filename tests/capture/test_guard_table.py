"""The native sweep sees each way in which Python can change a container. It needs no PyTorch."""

from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest

from anyshape.capture.state.discovery import Reachable
from anyshape.capture.state.guards import StateGuards


class Holder:
    def __init__(self):
        self.number, self.other = 1000, 2
        self.items, self.queue, self.members, self.nothing = [1, 2], deque([1, 2]), {1}, set()
        self.ordered, self.one, self.lazy = OrderedDict(a=1, b=1), OrderedDict(a=1), defaultdict(int)
        self.array = np.zeros(3)


def store(holder, value):
    holder.number = value


CHANGES = {
    "attribute": lambda x: store(x, 7),
    "attribute deleted": lambda x: delattr(x, "other"),
    "attribute renamed": lambda x: vars(x).update(renamed=vars(x).pop("array")),
    "list item": lambda x: x.items.__setitem__(1, 3),
    "list reversed": lambda x: x.items.reverse(),
    "list shortened": lambda x: x.items.pop(),
    "deque rotated": lambda x: x.queue.rotate(),
    "set member": lambda x: x.members.symmetric_difference_update({1, 2}),
    "empty set": lambda x: x.nothing.add(1),
    "order": lambda x: x.ordered.move_to_end("a"),
    "only item": lambda x: x.one.update(a=2),
    "default": lambda x: x.lazy["new"],
    "array": lambda x: x.array.fill(1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("has_equal_number", [False, True])
def test_a_change_is_seen(change, has_equal_number):
    holder = Holder()
    state = Reachable([holder])
    state_guards = StateGuards(state.sources, state.arrays)
    for _ in range(200):  # The interpreter then specialises the store.
        store(holder, int("1000") if has_equal_number else holder.number)
        assert state_guards.holds()
    change(holder)
    assert not state_guards.holds()
