"""The native sweep sees each way in which Python can change a container. It needs no PyTorch."""

from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest

from anyshape.capture.state.containers import Entries
from anyshape.capture.state.discovery import Discovery
from anyshape.capture.state.guards import StateGuards
from anyshape.runtime.guard_table import UNCHANGED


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


def guards_of(holder, reads_all):
    """Returns the guards for code that names each attribute, or that reads them all through `vars`."""
    state = Discovery((), (), lambda function: None, lambda frontend: None)
    state.reach(holder)
    state.finish()
    state.open(holder) if reads_all else state.mention(vars(holder))
    state.finish()
    for source in state.sources.values():
        if isinstance(source, Entries):
            source.settle()
    return StateGuards(list(state.sources.values()))


@pytest.mark.parametrize("reads_all", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("has_equal_number", [False, True])
def test_a_change_is_seen(change, has_equal_number, reads_all):
    holder = Holder()
    state_guards = guards_of(holder, reads_all)
    for _ in range(200):  # The interpreter then specialises the store.
        store(holder, int("1000") if has_equal_number else holder.number)
        assert state_guards.holds()
    assert state_guards.table.first_failure() == UNCHANGED
    change(holder)
    assert not state_guards.holds()
