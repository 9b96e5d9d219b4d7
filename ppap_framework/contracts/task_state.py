"""The attributes that a task's `prepare` sets, as JSON and tensors. Restoring them runs no code."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError, format_exception
from .task import GuidanceTask

COLLECTION_TYPES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}

_SAVABLE_CLASSES: dict[str, type] = {}


class SavableState:
    """The base class of a task's helper objects whose attributes are saved with the experts.

    An instance is restored without calling `__init__`. Its class is identified by its top-level package and
    its qualified name, and is never imported.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _SAVABLE_CLASSES[_get_class_key(cls)] = cls


def _get_class_key(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


class _UnsupportedValueError(Exception):
    """A value has no saved form, or its class is not defined in this process."""


@dataclass
class TaskState:
    """The saved form of a prepared task. `values` is None if an attribute cannot be saved."""

    values: dict[str, Any] | None = None
    """JSON, which refers to `tensors` by key."""
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def restore(self, task: GuidanceTask) -> bool:
        """Set the attributes on a new task.

        Args:
            task: A task with the options that the state was saved with.

        Returns:
            Whether the task is usable without `prepare`. If not, it is unchanged.

        Raises:
            FormatError: The state is malformed.
        """
        if self.values is None or self.values.get("prepared_by") != _list_preparing_classes(task):
            return False
        try:
            attributes = self._decode_attributes(self.values["attributes"])
        except _UnsupportedValueError:
            return False
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"The saved task_state is damaged ({format_exception(error)}).") from error
        vars(task).update(attributes, _prepared_attributes=frozenset(attributes))
        return True

    def _decode_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._decode_value(value) for name, value in attributes.items()}

    def _decode_value(self, value: Any) -> Any:
        match value:
            case list():
                return [self._decode_value(item) for item in value]
            case {"float": text}:
                return float(text)
            case {"tensor": key}:
                return self.tensors[key].clone()
            case {"array": key}:
                return self.tensors[key].numpy().copy()
            case {"dict": items}:
                return dict(self._decode_value(items))
            case {"collection": type_name, "items": items}:
                return COLLECTION_TYPES[type_name](self._decode_value(items))
            case {"class": key, "attributes": attributes}:
                if key not in _SAVABLE_CLASSES:
                    raise _UnsupportedValueError
                instance: Any = object.__new__(_SAVABLE_CLASSES[key])
                vars(instance).update(self._decode_attributes(attributes))
                return instance
            case dict():
                raise ValueError(f"unknown keys {list(value)}")
        return value


def _encode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON of `value`, and add copies of its tensors to `tensors`."""
    value_type = type(value)
    if value_type is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or value_type in (bool, int, float, str):
        return value
    if value_type is list:
        return [_encode_value(item, tensors) for item in value]
    if value_type is dict:
        return {"dict": _encode_value([list(item) for item in value.items()], tensors)}
    if value_type in COLLECTION_TYPES.values():
        items = list(value) if isinstance(value, tuple) else sorted(value, key=repr)
        return {"collection": value_type.__name__, "items": _encode_value(items, tensors)}
    key = str(len(tensors))
    if value_type is Tensor and value.layout == torch.strided:
        tensors[key] = value.detach().to("cpu", copy=True)
        return {"tensor": key}
    if value_type is np.ndarray and value.dtype.kind in "biuf":
        tensors[key] = torch.from_numpy(value.copy())
        return {"array": key}
    if isinstance(value, SavableState):
        attributes = {name: _encode_value(item, tensors) for name, item in vars(value).items()}
        return {"class": _get_class_key(value_type), "attributes": attributes}
    raise _UnsupportedValueError


def _list_preparing_classes(task: GuidanceTask) -> list[str]:
    """Name the classes that define `prepare`. A subclass with its own needs other attributes."""
    return [cls.__name__ for cls in type(task).__mro__ if "prepare" in vars(cls)]


def _take_snapshot(value: Any) -> Any:
    """Return a comparable copy of the content of `value`, or None if it has no saved form."""
    tensors: dict[str, Tensor] = {}
    try:
        encoded = _encode_value(value, tensors)
    except (_UnsupportedValueError, RecursionError):
        return None
    return [encoded, [tensor.tolist() for tensor in tensors.values()]]


@contextmanager
def record_task_state(task: GuidanceTask) -> Iterator[TaskState]:
    """Yield a state that, on exit, holds the attributes of `task` that the block set or modified."""
    initial_values = dict(vars(task))
    snapshots = {name: _take_snapshot(value) for name, value in initial_values.items()}
    state = TaskState()
    yield state
    changed_names = {
        name
        for name, value in vars(task).items()
        if name not in snapshots
        or value is not initial_values[name]
        or _take_snapshot(value) != snapshots[name]
    }
    # A task that was prepared before may get the same values again.
    task._prepared_attributes = task._prepared_attributes | changed_names
    names = sorted((task._prepared_attributes & vars(task).keys()) - set(task.unsaved_attributes))
    tensors: dict[str, Tensor] = {}
    try:
        attributes = {name: _encode_value(vars(task)[name], tensors) for name in names}
    except (_UnsupportedValueError, RecursionError):
        return
    state.values = {"prepared_by": _list_preparing_classes(task), "attributes": attributes}
    state.tensors = tensors
