"""Wrappers that declare the type of a target."""

from collections.abc import Sequence, Set
from typing import Any

from ..errors import InputError


class Photo:
    """An image whose teacher prediction is the target."""

    def __init__(self, source: Any) -> None:
        self.source = source


class Map:
    """Target values, such as a depth map or a mask. The task reads `how`, such as `near="dark"`."""

    def __init__(self, source: Any, **how: Any) -> None:
        self.source = source
        self.how = how


class Not:
    """Targets to avoid: classes, prompts for `text`, or images and directories for `likeness`."""

    def __init__(self, *names: Any) -> None:
        self.names = tuple(member for name in names for member in _expand_collection(name))
        if not self.names:
            raise InputError('Not needs something to avoid, as in ppap.Not("cat", "dog").')

    def __repr__(self) -> str:
        return f"Not({', '.join(map(repr, self.names))})"


def _expand_collection(value: Any) -> Sequence[Any]:
    if isinstance(value, Set):
        return sorted(value, key=str)
    return value if isinstance(value, list | tuple | range) else [value]
