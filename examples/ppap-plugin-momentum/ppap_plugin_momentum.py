"""A rule plugin: `guidance={"rule": "momentum"}` uses an exponential moving average of the gradients."""

from pydantic import BaseModel, Field
from torch import Tensor

from ppap_framework import Push, Rule
from ppap_framework.contracts.rule import rms

DEFAULT_CAP = 0.15
"""For experts without a calibration."""


class Momentum(Rule):
    name = "momentum"
    velocity: Tensor | float = 0.0

    class Options(BaseModel, extra="forbid"):
        decay: float = Field(0.5, ge=0, lt=1)

    @property
    def calibrates(self) -> bool:
        return self.settings.cap is None

    def shift(self, push: Push) -> Tensor:
        velocity = self.options.decay * self.velocity + push.grad / rms(push.grad)
        self.velocity = velocity
        update_rms = (self.settings.cap or DEFAULT_CAP) * push.level.sigma
        return update_rms * velocity / rms(velocity)
