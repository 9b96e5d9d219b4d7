"""A guide's strength: a number, a list with one number per image, or a function of the sampling progress."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from ..errors import InputError

Strength = float | Sequence[float] | Callable[[float], Any]
PROGRESS_GRID = [index / 100 for index in range(101)]
"""The progress values at which a function is validated and compared."""


def evaluate_strength(strength: Any, progress: float) -> list[float]:
    """Return the validated strengths at `progress`, in [0, 1]. Images take them round-robin."""
    value = strength(progress) if callable(strength) else strength
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, Real) and 0 <= float(item) < math.inf for item in values):
        where = f" at progress {progress:g}" if callable(strength) else ""
        raise InputError(
            "strength: expected a finite number of at least 0, a list of them, or a function, "
            f"but got {value!r:.60}{where}."
        )
    return [float(item) for item in values]


def tabulate_strength(strength: Any) -> list[list[float]]:
    """Return the validated strengths over the whole progress: one row, or 101 for a function."""
    return [
        evaluate_strength(strength, progress) for progress in (PROGRESS_GRID if callable(strength) else [0])
    ]


def multiply_strengths(first: Any, second: Any) -> Strength:
    """Return the product of two strengths: a float if both are numbers, and a function if either is one."""
    if callable(first) or callable(second):
        return lambda progress: multiply_strengths(
            evaluate_strength(first, progress), evaluate_strength(second, progress)
        )
    first, second = evaluate_strength(first, 0), evaluate_strength(second, 0)
    indices = range(math.lcm(len(first), len(second)))
    products = [first[index % len(first)] * second[index % len(second)] for index in indices]
    return products if len(products) > 1 else products[0]
