"""Long division of polynomials."""

from __future__ import annotations

from anyshape.shapes.expr import Monomial, Size, from_terms, terms_of


def divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """Returns `(q, r)` with `numerator == q*divisor + r`, where the divisor's leading term divides no term of `r`."""
    leading, scale = terms_of(divisor)[0]
    quotient: Size = 0
    remainder = numerator
    while True:
        step = from_terms(
            (rest, c // scale)
            for monomial, c in terms_of(remainder)
            if c % scale == 0 and (rest := without(monomial, leading)) is not None
        )
        if step == 0:
            return quotient, remainder
        quotient, remainder = quotient + step, remainder - step * divisor


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Returns `monomial / factors`, or None if that is not a monomial."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)
