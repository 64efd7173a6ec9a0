"""Two locations share a label exactly when they agreed in every run."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from anyshape.shapes.size_classes import SizeClasses, Varying

RANKS = {"x": 2, "y": 1, "z": 3}
LOCATIONS = [(value, axis) for value, rank in RANKS.items() for axis in range(rank)]
runs = st.fixed_dictionaries({value: st.tuples(*[st.integers(0, 2)] * rank) for value, rank in RANKS.items()})


def observe(partition, **shapes):
    return partition.observe({value: [shape] for value, shape in shapes.items()})


def spelled(partition):
    letters = {}
    return [
        "".join(str(n) if isinstance(n, int) else letters.setdefault(n, "abcdef"[len(letters)]) for n in labels)
        for labels in partition.labels.values()
    ]


@given(st.lists(runs, min_size=1, max_size=6))
def test_labels_follow_the_history_of_sizes(series):
    partition = SizeClasses()
    for count, run in enumerate(series, 1):
        was_accepted = partition.accepts({value: [shape] for value, shape in run.items()})
        assert was_accepted == (observe(partition, **run) == [])
        history = {(value, axis): [past[value][axis] for past in series[:count]] for value, axis in LOCATIONS}
        label = {(value, axis): partition.labels[value][axis] for value, axis in LOCATIONS}
        for one, other in itertools.combinations(LOCATIONS, 2):
            assert (label[one] == label[other]) == (history[one] == history[other])
        for location, sizes in history.items():
            assert label[location] == sizes[0] if len(set(sizes)) == 1 else isinstance(label[location], Varying)


def test_classes_split_and_never_rejoin():
    partition, expected = (
        SizeClasses(),
        [["44", "48", "48"], ["aa", "a8", "a8"], ["ab", "b8", "a8"], ["ab", "b8", "a8"]],
    )
    for (n, k), labels in zip([(4, 4), (6, 6), (3, 5), (7, 7)], expected, strict=True):
        observe(partition, x=(n, k), y=(k, 8), z=(n, 8))
        assert spelled(partition) == labels


def test_another_rank_makes_the_shape_unknown_for_good():
    partition = SizeClasses()
    for shape in (2, 3), (2, 3, 4), (2, 3):
        observe(partition, x=shape)
    assert partition.labels == {"x": None} and partition.accepts({"x": [(9,)]})


def test_an_axis_that_varies_within_a_run_is_unconstrained():
    partition = SizeClasses()
    partition.observe({"x": [(1, 4), (2, 4)], "y": [(1,), (2,)]})
    assert partition.labels == {"x": (None, 4), "y": (None,)}
    assert partition.accepts({"x": [(5, 4)], "y": [(6,)]}) and not partition.accepts({"x": [(5, 5)]})


def test_a_value_that_a_run_skips_keeps_its_labels():
    partition = SizeClasses()
    observe(partition, x=(2,), y=(2, 7))
    observe(partition, x=(3,), y=(3, 7))
    before = partition.labels["y"]
    observe(partition, x=(4,))
    assert partition.labels["y"] == before == (partition.labels["x"][0], 7)
