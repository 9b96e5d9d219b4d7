"""The contract for a guidance rule, which converts a gradient to an update of the predicted `x0`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel
from torch import Tensor

from ..config import Guidance, Section, declare_plugin_settings, validate_settings
from ..noise import Level

UNIT_LOSS_SCALE = 115.0
"""`guidance.scale` for a loss whose standard deviation over the prior's images is 1."""


@dataclass(frozen=True)
class Push:
    """The input of a rule, for one guide at one sampling step."""

    grad: Tensor
    """(batch, C, H, W): the negative gradient of the guidance loss with respect to `x`."""
    level: Level
    """The noise level of `x`."""
    x: Tensor
    """(batch, C, H, W): the noisy sample."""
    x0: Tensor
    """(batch, C, H, W): the prior's predicted clean sample."""
    loss: Tensor
    """(batch, 1, 1, 1): the guidance loss of the expert's output."""


@dataclass(frozen=True)
class SearchAxis:
    """One dimension of calibration's search: settings that move together, by a number of steps."""

    start: Mapping[str, float]
    """The initial value of each setting, by its key in `guidance`. The settings must default to None."""
    step: float
    """The change that is tried first. It should be large enough to show in a few dozen samples."""
    bounds: tuple[float, float] = (-2, 2)
    """The lowest and highest position, in steps from `start`."""
    is_logarithmic: bool = False
    """Whether `step` is a factor."""

    def get_settings(self, position: float) -> dict[str, float]:
        """Return the settings at `position` steps from `start`, clamped to `bounds`."""
        position = min(max(round(position, 2), self.bounds[0]), self.bounds[1])
        return {
            name: value * self.step**position if self.is_logarithmic else value + self.step * position
            for name, value in self.start.items()
        }


STEP_SIZE_AXIS = SearchAxis(
    {"cap": 0.3, "scale": UNIT_LOSS_SCALE, "max_polyak_ratio": 3.0}, 1.5, (-5, 4), is_logarithmic=True
)
"""All limits on the size of an update, since any of them can bind."""


class Rule(ABC):
    """One instance is created for each guide and batch, so it may keep state between steps.

    A subclass may define a nested pydantic model `Settings`, with a default for every field. Its fields
    become keys of the recipe's `guidance` table, and attributes of `self.settings`.
    """

    name: ClassVar[str]
    Options: ClassVar[type[BaseModel]] = Section
    """The pydantic model of `guidance.options`. The validated values are `self.options`."""
    search_space: ClassVar[Sequence[SearchAxis]] = (STEP_SIZE_AXIS,)
    """What calibration searches if `calibrates`, the most influential axis first."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_plugin_settings("rules", cls)

    def __init__(self, settings: Guidance) -> None:
        """Store the recipe's `guidance` table. Raise `InputError` if the rule cannot use it."""
        self.settings = settings
        self.options: Any = validate_settings(self.Options, settings.options, "guidance.options.")

    @property
    def calibrates(self) -> bool:
        """Whether calibration after training supplies the `settings` that are unset, such as `cap`."""
        return False

    @abstractmethod
    def shift(self, push: Push) -> Tensor:
        """Compute the guidance update. An image's update must not depend on the rest of its batch.

        Args:
            push: The gradient and the state of the step. It must not be modified.

        Returns:
            (batch, C, H, W): the tensor to add to `push.x0`.
        """


def rms(values: Tensor) -> Tensor:
    """Compute the root mean square of each image.

    Args:
        values: (batch, ...)

    Returns:
        (batch, 1, ..., 1), at least 1e-30.
    """
    dims = tuple(range(1, values.ndim))
    # Dividing by the peak prevents underflow when small gradients are squared.
    peak = values.abs().amax(dims, keepdim=True).clamp_min(1e-30)
    relative_rms = (values / peak).square().mean(dims, keepdim=True).sqrt()
    return (peak * relative_rms).clamp_min(1e-30)
