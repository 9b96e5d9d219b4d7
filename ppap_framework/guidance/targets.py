"""A guide's targets as tensors, built when they are needed."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts.task import compute_loss, describe_task
from ..contracts.teacher import Teacher
from ..errors import PluginError
from ..hardware import isolate_autograd_state

CACHE_BYTES = 32 << 20
"""The size of the most recently used targets that stay in memory."""


class LazyTargets(Sequence[Tensor]):
    """Converts the user's target values with the task's `make_target`, and caches the recent results.

    Construction converts each distinct value once, so an invalid one fails before sampling starts.

    Args:
        values: The targets as the user gave them.
        teacher: Defines the task and the output shape.
        mask: (1, h, w) weights that restrict a map target.
    """

    def __init__(self, values: Sequence[Any], teacher: Teacher, mask: Tensor | None) -> None:
        self._values = values
        self._teacher = teacher
        self._mask = mask
        self._cache: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._check_targets()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        value = self._values[index]
        key = _get_key(value)
        target = self._cache.pop(key, None)
        if target is None:
            target = self._build_target(value)
        self._cache[key] = target
        if len(self._cache) > max(1, CACHE_BYTES // max(target.nbytes, 1)):
            self._cache.popitem(last=False)
        return target

    @isolate_autograd_state()
    def _build_target(self, value: Any) -> Tensor:
        task = self._teacher.task
        target = task.make_target(value, self._teacher)
        if not isinstance(target, Tensor):
            raise PluginError(
                f"{describe_task(task)} must make each target a tensor, not a {type(target).__name__}."
            )
        return target.cpu() if self._mask is None else task.restrict(target.cpu(), self._mask)

    @isolate_autograd_state()
    def _check_targets(self) -> None:
        """Build each distinct target, and evaluate the loss once for each target shape."""
        distinct_indices = {_get_key(value): index for index, value in enumerate(self._values)}
        checked_shapes = set()
        for index in distinct_indices.values():
            target = self[index]
            if target.shape not in checked_shapes:
                checked_shapes.add(target.shape)
                outputs = torch.randn(2, *self._teacher.shape, generator=torch.Generator().manual_seed(0))
                compute_loss(self._teacher.task, "guidance", outputs, torch.stack([target, target]))


def _get_key(value: Any) -> Hashable:
    return repr(value) if isinstance(value, str | int) else id(value)
