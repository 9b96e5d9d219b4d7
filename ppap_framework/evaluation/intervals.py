"""Point estimates with 95% confidence intervals."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

CONFIDENCE_LEVEL = 0.95
Z_SCORE = float(stats.norm.ppf((1 + CONFIDENCE_LEVEL) / 2))
KEY_SUFFIXES = ("", "_low", "_high")
"""The suffixes of an estimate's value and bounds in report.json."""


class Estimate(NamedTuple):
    """A value and the bounds of its confidence interval, which are None if there are too few samples."""

    value: float
    low: float | None = None
    high: float | None = None


def _compute_wilson_bounds(proportion: float, count: float) -> tuple[float, float]:
    center = proportion + Z_SCORE**2 / (2 * count)
    half_width = Z_SCORE * math.sqrt(proportion * (1 - proportion) / count + Z_SCORE**2 / (4 * count**2))
    scale = 1 + Z_SCORE**2 / count
    low, high = (center - half_width) / scale, (center + half_width) / scale
    return min(max(low, 0.0), proportion), max(min(high, 1.0), proportion)


def estimate_proportion(proportion: float, trial_count: float) -> Estimate:
    """Return `proportion` with its Wilson score interval for `trial_count` trials."""
    return Estimate(proportion, *_compute_wilson_bounds(proportion, trial_count))


def estimate_by_jackknife(value: float, *replicates: Tensor, minimum: float = -math.inf) -> Estimate:
    """Add a jackknife interval to a statistic.

    Args:
        value: The statistic on all data.
        *replicates: For each independent sample, a (count,) tensor of the statistic with one image or one
            equal-sized block omitted at a time.
        minimum: The lower bound of the statistic's range.

    Returns:
        The estimate. It has no interval if a replicate is not finite, or if there are fewer than two.
    """
    count = min(map(len, replicates))
    if count < 2 or not torch.cat(replicates).isfinite().all():
        return Estimate(value)
    variance = sum((len(sample) - 1) * float(sample.double().var(correction=0)) for sample in replicates)
    half_width = float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, count - 1)) * math.sqrt(variance)
    return Estimate(value, max(value - half_width, min(minimum, value)), value + half_width)


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _estimate_continuous_mean(values: Tensor) -> Estimate:
    """The jackknife interval of a mean equals Student's t interval."""
    return estimate_by_jackknife(float(values.mean()), (values.sum() - values) / (len(values) - 1))


def estimate_mean(values: Tensor) -> Estimate | None:
    """Return the mean of the finite entries of a (count,) tensor, or None if there are none."""
    values = values[values.isfinite()].double()
    if not len(values):
        return None
    if _is_binary(values):
        return estimate_proportion(float(values.mean()), len(values))
    return _estimate_continuous_mean(values)


def estimate_paired_difference(values: Tensor, baseline: Tensor) -> Estimate | None:
    """Estimate the mean of `values - baseline` over the pairs in which both are finite.

    Args:
        values: (count,) scores.
        baseline: (count,) scores, paired with `values` by index.

    Returns:
        The estimate, with Newcombe's score interval for binary scores and Student's t interval otherwise.
        None if no pair is finite.
    """
    is_finite = values.isfinite() & baseline.isfinite()
    values, baseline = values[is_finite].double(), baseline[is_finite].double()
    count = len(values)
    if not count:
        return None
    if not (_is_binary(values) and _is_binary(baseline)):
        return _estimate_continuous_mean(values - baseline)
    p, q = float(values.mean()), float(baseline.mean())
    p_low, p_high = _compute_wilson_bounds(p, count)
    q_low, q_high = _compute_wilson_bounds(q, count)
    covariance = float((values * baseline).mean()) - p * q
    if covariance > 0:
        covariance = max(0.0, covariance - 1 / (2 * count))  # continuity correction
    correlation = covariance / max(math.sqrt(p * (1 - p) * q * (1 - q)), 1e-12)

    def combine_errors(x: float, y: float) -> float:
        return math.sqrt(max(0.0, x**2 - 2 * correlation * x * y + y**2))

    low = p - q - combine_errors(p - p_low, q_high - q)
    high = p - q + combine_errors(p_high - p, q - q_low)
    return Estimate(p - q, low, high)


def create_jackknife_subsets(count: int, block_count: int) -> list[Tensor]:
    """Split `range(count)` into random blocks, and return the indices that remain without each block."""
    block_count = min(block_count, count)
    block_ids = torch.randperm(count, generator=torch.Generator().manual_seed(0)) % block_count
    return [(block_ids != omitted).nonzero()[:, 0] for omitted in range(block_count)]


def flatten_estimates(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """Return a table row with the keys NAME, NAME_low and NAME_high for each estimate that is not None."""
    return {
        name + suffix: number
        for name, estimate in estimates.items()
        if estimate
        for suffix, number in zip(KEY_SUFFIXES, estimate, strict=True)
    }
