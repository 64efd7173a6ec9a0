"""Our forms of NumPy's ufuncs, functions and array methods. They take and give tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Function = Callable[..., Any]

UFUNCS: dict[np.ufunc, Function] = {}
FUNCTIONS: dict[Function, Function] = {}
METHODS: dict[str, Function] = {}
UFUNC_METHODS: dict[str, Function] = {}  # By names such as "add.at".


def offers(*names: str) -> Callable[[Function], Function]:
    """Registers a function as the NumPy functions and the array methods that have these names."""

    def register(function: Function) -> Function:
        for name in names:
            if hasattr(np.ndarray, name):
                METHODS[name] = function
            if hasattr(np, name.partition(".")[0]):
                FUNCTIONS[reduce(getattr, name.split("."), np)] = function  # type: ignore[index]
        return function

    return register


def offer(functions: dict[str, Function]) -> None:
    for names, function in functions.items():
        offers(*names.split())(function)
