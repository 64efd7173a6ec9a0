"""Random formulas that can be computed both on sizes and, as the oracle, on plain integers."""

import operator

from anyshape.shapes import eq, floor_div, ge, gt, le, lt, maximum, minimum, mod, ne

# Each operation on integers, and on sizes.
OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: floor_div,
    operator.mod: mod,
    min: minimum,
    max: maximum,
}
RELATIONS = {operator.eq: eq, operator.ne: ne, operator.lt: lt, operator.le: le, operator.gt: gt, operator.ge: ge}


def random_formula(rng, leaves, depth, operations=tuple(OPERATIONS)):
    """A leaf, or `(operation, left, right)`. Parts recur, since that is where rules fire."""
    made = []

    def grow(depth):
        if made and rng.random() < 0.15:
            return rng.choice(made)
        if depth == 0 or rng.random() < 0.15:
            return rng.choice(leaves)
        made.append((rng.choice(operations), grow(depth - 1), grow(rng.randrange(depth))))
        return made[-1]

    return grow(depth)


def as_size(formula):
    if not isinstance(formula, tuple):
        return formula
    operation, left, right = formula
    return OPERATIONS[operation](as_size(left), as_size(right))


def as_integer(formula, values):
    if not isinstance(formula, tuple):
        return values.get(formula, formula)
    operation, left, right = formula
    return operation(as_integer(left, values), as_integer(right, values))
