"""The built-in guidance rules. Every norm is per image.

Adding s * grad to the score changes the predicted x0 by (sigma^2 / alpha) * s * grad. That is the paper's
DDIM update, epsilon -= s * sigma * grad, where grad is the negative gradient of the guidance loss.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from ppap_framework import InputError, Push, Rule, SearchAxis
from ppap_framework.config import Guidance, Section
from ppap_framework.contracts.rule import rms

from .spectrum import apply_wiener_filter

DEFAULT_CAP = 0.15
"""For experts without a calibration, such as the baselines."""


class Constant(Rule):
    """The paper's rule for ADM: add `scale` times the gradient to the score."""

    name = "constant"

    def __init__(self, settings: Guidance) -> None:
        super().__init__(settings)
        if settings.scale is None:
            raise InputError(f"guidance: the rule {self.name!r} needs a scale. Set guidance.scale.")
        self.scale = settings.scale

    def shift(self, push: Push) -> Tensor:
        return push.level.sigma**2 / push.level.alpha * self.scale * push.grad


class Norm(Constant):
    """The paper's rule for GLIDE: rescale the gradient to `scale` times the norm of the score."""

    name = "norm"

    def shift(self, push: Push) -> Tensor:
        score = (push.level.alpha * push.x0 - push.x) / push.level.sigma**2
        return super().shift(replace(push, grad=push.grad / rms(push.grad) * rms(score)))


class Capped(Rule):
    """The `constant` update, with its RMS limited by `cap` and by `max_polyak_ratio`."""

    name = "capped"
    search_space = (*Rule.search_space, SearchAxis({"smoothing": 0.0}, 0.5, (0, 3)))

    class Settings(Section):
        cap: float | None = Field(default=None, gt=0)
        """Maximum RMS of the update to the predicted `x0`, in units of sigma. Default: calibrated."""
        max_polyak_ratio: float | None = Field(default=None, gt=0)
        """Maximum update, as a multiple of the Polyak step, which takes the linearized loss to 0."""
        smoothing: float | None = Field(default=None, ge=0, le=2)
        """Exponent of the Wiener filter that attenuates the gradient's noise-dominated frequencies."""

    @property
    def calibrates(self) -> bool:
        return self.settings.cap is None

    def shift(self, push: Push) -> Tensor:
        settings, level = self.settings, push.level
        grad_rms = rms(push.grad)
        update_rms = torch.full_like(grad_rms, (settings.cap or DEFAULT_CAP) * level.sigma)
        if settings.scale is not None:
            update_rms = update_rms.minimum(level.sigma**2 / level.alpha * settings.scale * grad_rms)
        if settings.max_polyak_ratio is not None:
            polyak_rms = push.loss.clamp_min(0) / grad_rms / push.grad[0].numel()  # RMS change of x
            update_rms = update_rms.minimum(settings.max_polyak_ratio * polyak_rms / level.alpha)
        direction = push.grad / grad_rms
        if settings.smoothing:
            direction = apply_wiener_filter(direction, push.x0, level, settings.smoothing)
        return direction / rms(direction) * update_rms
