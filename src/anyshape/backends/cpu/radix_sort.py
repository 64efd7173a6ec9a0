"""Stable sorting and selection of items, each of which is an int64 key followed by an int64 position.

The sort distributes the items by the leading bits in which their keys differ, and enters only the buckets that hold a
wanted rank. So it takes linear time on any input, and a median costs less than a sort.
"""

from __future__ import annotations

from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.shapes import Size, minimum

ITEM = "[2 x i64]"
LONGEST_INSERTION = 24  # Insertion sorts so few items more quickly.
_DIGIT = 11  # Bits. The ends of so many buckets stay in the first cache.
_LAST_DIGIT = 16  # A longer one is worth it if it spares a level.
_SPARE_CANDIDATES = 256
_VECTOR = 8


def key_of(item: Pointer) -> Value:
    return item.of("i64").load()


def position_of(item: Pointer) -> Value:
    return (item.of("i64") + 1).load()


def put_item(item: Pointer, key: Value, position: Value) -> None:
    item.of("i64").store(key)
    (item.of("i64") + 1).store(position)


def counters_for(length: Size) -> Size:
    """The digits of all the levels of a sort add up to at most 64 bits."""
    return minimum(length * 2, 1 << _LAST_DIGIT) + (6 << _DIGIT)


def room_for_candidates(count: Value) -> Value:
    """Returns how many items `keep_least` may hold. It needs as many more as spare."""
    return count * 2 + _SPARE_CANDIDATES


def define_sorts(module: Module) -> None:
    if "sort_items" not in module.functions:
        _define_sort(module)
        _define_keep_least(module)
        _define_rank_keys(module)


def _bit_length(number: Value) -> Value:
    function = number.function
    return number.like(64) - function.call("llvm.ctlz.i64", [number, function.constant(False, "i1")], "i64")


def _insert(items: Pointer, end: Value, key: Value, position: Value) -> None:
    """Adds an item to the sorted ones before `end`, behind those with an equal key."""
    function, place, passed = key.function, Variable(end), Variable(key)

    def moves_up() -> Value:
        passed.set(key)
        with function.when(place.get() > 0):
            passed.set(key_of(items + (place.get() - 1)))
        return key < passed.get()

    with function.repeat_while(moves_up):
        put_item(items + place.get(), passed.get(), position_of(items + (place.get() - 1)))
        place.set(place.get() - 1)
    put_item(items + place.get(), key, position)


def _insertion_sort(source: Pointer, target: Pointer, length: Value) -> None:
    with length.function.loop(0, length) as step:
        _insert(target, step, key_of(source + step), position_of(source + step))


def _define_sort(module: Module) -> None:
    """`sort_items(items, spare, counters, length, first, end)` puts those of the ranks from `first` to `end` in place.

    It needs `0 <= first < end <= length`, and leaves any items at the other ranks.
    """
    function = Function(module, "sort_items", ["ptr", "ptr", "ptr", "i64", "i64", "i64"])
    items, spare, counters = map(Pointer, function.parameters[:3], (ITEM, ITEM, "i64"))
    length, first, end = function.parameters[3:]
    with function.when(length < LONGEST_INSERTION + 1):
        _insertion_sort(items, items, length)
        function.leave()
    lowest, highest = Variable(key_of(items)), Variable(key_of(items))
    with function.loop(1, length) as step:
        lowest.set(lowest.get().intrinsic("smin", key_of(items + step)))
        highest.set(highest.get().intrinsic("smax", key_of(items + step)))
    least, span = lowest.get(), highest.get() - lowest.get()  # The span is unsigned.
    with function.when(span.equals(0)):
        function.leave()
    bits, digit = _bit_length(span), _bit_length(length)
    shift = (bits > digit.at_most(_LAST_DIGIT)).select(bits - digit.at_most(_DIGIT), 0)
    buckets = (span >> shift) + 1

    counters.clear(buckets * 8)
    with function.loop(0, length) as step:
        counter = counters + ((key_of(items + step) - least) >> shift)
        counter.store(counter.load() + 1)
    passed = Variable(function.integer(0))
    with function.loop(0, buckets) as bucket:
        size = (counters + bucket).load()
        (counters + bucket).store(passed.get())
        passed.set(passed.get() + size)
    with function.loop(0, length) as step:
        key = key_of(items + step)
        counter = counters + ((key - least) >> shift)
        place = counter.load()
        counter.store(place + 1)
        (spare + (place + 4)).prefetch(1)  # The bucket's next cache line.
        put_item(spare + place, key, position_of(items + step))

    passed.set(0)
    with function.loop(0, (shift > 0).select(buckets, 0)) as bucket:
        start, stop = passed.get(), (counters + bucket).load()
        passed.set(stop)
        low, high = first.at_least(start), end.at_most(stop)
        # A small bucket that is wanted whole is left to the insertion below.
        with function.when((high - low).at_most(LONGEST_INSERTION) < stop - start), function.when(low < high):
            sizes = stop - start, low - start, high - start
            function.call("sort_items", [spare + start, items + start, counters + buckets, *sizes])
    _insertion_sort(spare + first, items + first, end - first)


def _define_keep_least(module: Module) -> None:
    """`keep_least(keys, items, counters, length, count)` leaves the `count` least keys as items, in order.

    It skips each vector of keys in which none beats the last of the best so far. It may read a vector past the keys.
    """
    function = Function(module, "keep_least", ["ptr", "ptr", "ptr", "i64", "i64"])
    keys, items, counters = map(Pointer, function.parameters[:3], ("i64", ITEM, "i64"))
    length, count = function.parameters[3:]
    room, is_few = room_for_candidates(count), count < LONGEST_INSERTION + 1
    held, limit = Variable(count), Variable(function.integer(0))

    def drop_the_rest() -> None:
        function.call("sort_items", [items, items + room, counters, held.get(), 0, count])
        held.set(count)
        limit.set(key_of(items + (count - 1)))

    with function.loop(0, count) as position:
        put_item(items + position, (keys + position).load(), position)
    drop_the_rest()
    with function.loop(count, length, _VECTOR) as start:
        beats = (keys + start).load(_VECTOR) < limit.get()
        with function.when(beats.any()):
            with function.loop(start, (start + _VECTOR).at_most(length)) as position:
                key = (keys + position).load()
                with function.when(~is_few):
                    put_item(items + held.get(), key, position)
                    held.set(held.get() + (key < limit.get()).cast("zext", "i64"))
                with function.when(is_few & (key < limit.get())):
                    _insert(items, count - 1, key, position)
                    limit.set(key_of(items + (count - 1)))
            with function.when(held.get() > room - _VECTOR):
                drop_the_rest()
    with function.when(held.get() > count):
        drop_the_rest()


def _define_rank_keys(module: Module) -> None:
    """`rank_keys(keys, items, counters, length)` sorts a few keys into items, by counting those that precede each.

    It has no branch that depends on a key, and so none to mispredict.
    """
    function = Function(module, "rank_keys", ["ptr", "ptr", "ptr", "i64"])
    keys, items, ranks = map(Pointer, function.parameters[:3], ("i64", ITEM, "i64"))
    length = function.parameters[3]
    with function.loop(0, length) as position:
        key, rank = (keys + position).load(), Variable(position)
        with function.loop(0, position) as earlier:
            follows = ((keys + earlier).load() > key).cast("zext", "i64")
            (ranks + earlier).store((ranks + earlier).load() + follows)
            rank.set(rank.get() - follows)
        (ranks + position).store(rank.get())
    with function.loop(0, length) as position:
        put_item(items + (ranks + position).load(), (keys + position).load(), position)
