"""Point estimates with 95% confidence intervals."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

RESAMPLE_COUNT = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"


def estimate_proportion(successes: Tensor) -> Estimate:
    """Use Wilson's interval, which keeps its coverage near 0 and 1."""
    test = stats.binomtest(int(successes.sum()), len(successes))
    return Estimate(*map(float, (test.statistic, *test.proportion_ci(method="wilson"))))


def estimate_from_influences(value: float, influences: Tensor) -> Estimate:
    """Student's interval for a statistic that varies as the mean of `influences` does."""
    count = len(influences)
    half_width = float(stats.t.ppf(0.975, count - 1) * float(influences.std()) / count**0.5)
    return Estimate(value, value - half_width, value + half_width)


def estimate_mean(values: Tensor) -> Estimate:
    return estimate_from_influences(float(values.double().mean()), values.double())


def estimate_by_bootstrap(statistic: Callable[..., Tensor], *columns: Tensor) -> Estimate:
    """Resample rows with replacement. Columns stay paired, since they share a seed or a class."""
    count, generator = len(columns[0]), torch.Generator().manual_seed(0)
    resamples = torch.randint(count, (RESAMPLE_COUNT, count), generator=generator)
    values = torch.stack([statistic(*(column[rows] for column in columns)) for rows in resamples]).float()
    return Estimate(float(statistic(*columns)), *values.nanquantile(torch.tensor([0.025, 0.975])).tolist())


def estimate_ratio(numerator: Tensor, denominator: Tensor) -> Estimate:
    """Estimate the ratio of two paired means."""
    return estimate_by_bootstrap(lambda a, b: a.float().mean() / b.float().mean(), numerator, denominator)


def estimate_time_ratio(numerator: Tensor, denominator: Tensor) -> Estimate:
    """Estimate the geometric mean of the per-round time ratios."""
    return Estimate(*torch.tensor(estimate_mean((numerator / denominator).log())).exp().tolist())
