"""Guide toward a high, low or given value of a scalar reward.

Rewards are quantile-normalized over the training dataset, so their units and tails do not matter.
"""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.special import ndtr, ndtri

from ppap_framework import Backbone, InputError, ModelError, Photo, RelativeTask, Teacher
from ppap_framework.config import Section
from ppap_framework.files.fingerprint import is_file
from ppap_framework.progress import emit_warning

KNOT_SPACING = 0.25
"""The distance between the knots of the quantile map, in standard deviations."""


class Reward(RelativeTask):
    """`statistics` holds the knots of a monotonic map: rewards in row 0, and z-scores in row 1.

    A target is an interval of z-scores. An output used as a target is both of its bounds.
    """

    name = "reward"
    metric = "closeness in rank"

    class Options(Section):
        reach: float = Field(default=1.2, gt=0, allow_inf_nan=False)
        """The z-score that "max" and "min" aim for. 1.2 is the outer 12% of the training dataset."""
        tolerance: float = Field(default=0.5, ge=0, allow_inf_nan=False)
        """The largest distance from the target, in standard deviations, that counts as satisfied."""

    def default_backbone(self) -> Any:
        raise InputError(
            "The reward task needs a backbone: a function from a PIL image to a number, or a model with one "
            "output. Pass backbone=, or --backbone my_module:function."
        )

    def prepare(self, backbone: Backbone, example: Any) -> None:
        if not isinstance(example, Tensor) or example.ndim == 0 or example[0].numel() != 1:
            detail = f", not {tuple(example.shape[1:])}" if isinstance(example, Tensor) else ""
            raise ModelError(f"The reward task needs one number for each image{detail}.")

    def read(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), 1)

    def calibrate(self, outputs: Tensor) -> Tensor:
        values, counts = outputs.double().unique(return_counts=True)
        if len(values) == 1:
            if len(outputs) > 2:  # two are only the probe images
                raise ModelError(
                    f"The reward is {values[0]:g} on all {len(outputs)} generated images, so there is "
                    "nothing to learn. Use one that tells this prior's images apart, or raise data.images."
                )
            values, counts = torch.cat([values, values + values.abs() + 1]), counts.repeat(2)
        scores = ndtri((counts.cumsum(0) - counts.double() / 2) / counts.sum())  # ties share a rank
        grid = torch.linspace(scores[0], scores[-1], 2 + int((scores[-1] - scores[0]) / KNOT_SPACING))
        knots = (scores[:, None] - grid).abs().argmin(0).unique()
        return torch.stack([values[knots], scores[knots]])

    def standardise(self, output: Tensor, statistics: Tensor) -> Tensor:
        values, scores = statistics
        extrapolated = _interpolate_linearly(output.cpu().double(), values, scores)
        clamped = extrapolated.clamp(scores[0], scores[-1])
        # Beyond the dataset's range the map is logarithmic, so that an outlier cannot dominate a loss.
        return (clamped + (extrapolated - clamped).asinh()).to(output)

    def _convert_to_reward(self, score: Tensor) -> float:
        """The inverse of `standardise`, rounded to the precision of `score`."""
        if self.statistics is None:
            return float(score)
        values, scores = self.statistics
        score = score.cpu().double()
        clamped = score.clamp(scores[0], scores[-1])
        extrapolated = clamped + (score - clamped).sinh()
        bounds = extrapolated + torch.tensor([0, 1])
        reward, upper_reward = _interpolate_linearly(bounds, scores, values).tolist()
        if not upper_reward > reward:
            return reward
        return round(reward, 5 - math.ceil(math.log10(upper_reward - reward)))

    @property
    def _score_range(self) -> list[float]:
        return [-math.inf, math.inf] if self.statistics is None else self.statistics[1, [0, -1]].tolist()

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        """Convert "max", "min", a number in the reward's units, or a photo to an interval of z-scores."""
        lowest, highest = self._score_range
        keyword = value.strip().casefold() if isinstance(value, str) else None
        if keyword == "max":
            return torch.tensor([min(self.options.reach, highest), math.inf])
        if keyword == "min":
            return torch.tensor([-math.inf, max(-self.options.reach, lowest)])
        if isinstance(value, Photo) or is_file(value):
            return super().make_target(value, teacher).repeat(2)
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f'A reward\'s target is "max", "min", a number or a photo, not {value!r:.60}.')
        if self.statistics is None:
            return torch.zeros(2)
        minimum, maximum = self.statistics[0, [0, -1]].tolist()
        if not minimum <= number <= maximum:
            emit_warning(
                f"The prior's rewards span {minimum:.6g} to {maximum:.6g}, so {number:.6g} is out of reach."
            )
        return teacher.calibrated(torch.tensor([[number]], dtype=torch.float64))[0].repeat(2)

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher)[:, 0].square()

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return half the squared distance to the target interval, clamped to the dataset's range."""
        lowest, highest = self._score_range
        score = output[:, 0]
        goal = score.detach().clamp(target[:, 0].clamp_max(highest), target[:, -1].clamp_min(lowest))
        return (score - goal).square() / 2

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """Return 1 minus the fraction of the dataset that ranks between the output and its target."""
        return 1 - (ndtr(output[:, 0]) - ndtr(_clamp_to_target(output, reference))).abs()

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor:
        return (output[:, 0] - _clamp_to_target(output, target)).abs() <= self.options.tolerance

    def verdict(self, output: Tensor) -> dict[str, Any]:
        if output.isnan().any():
            return {"reward": None, "percentile": None}
        return {
            "reward": self._convert_to_reward(output[0]),
            "percentile": round(100 * float(ndtr(output[0])), 2),
        }

    def trial_targets(self, n: int) -> list[Any]:
        return [("max", "min")[index % 2] for index in range(n)]

    def draw(self, output: Tensor) -> str:
        if output.isinf().any():
            return "max" if output[0].isfinite() else "min"
        return f"{self._convert_to_reward(output[0]):.6g}"


def _interpolate_linearly(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Interpolate through increasing knots, and extrapolate linearly beyond them."""
    right = torch.searchsorted(xs.contiguous(), x.detach().contiguous()).clamp(1, len(xs) - 1)
    left = right - 1
    return ys[left] + (x - xs[left]) / (xs[right] - xs[left]) * (ys[right] - ys[left])


def _clamp_to_target(output: Tensor, target: Tensor) -> Tensor:
    """Return the z-score in the target interval that is nearest to the output."""
    return output[:, 0].clamp(target[:, 0], target[:, -1])
