"""The noise convention: x_t = alpha * x_0 + sigma * noise, with alpha^2 + sigma^2 = 1.

A noise level is identified by its log signal-to-noise ratio, log(alpha^2 / sigma^2). The same timestep is a
different log SNR on each schedule, so only a prior handles timesteps.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .errors import ModelError

MAX_LOG_SNR = 40.0
"""Levels lie in [-MAX_LOG_SNR, MAX_LOG_SNR). The bounds represent pure noise and a clean sample."""

MIN_GUIDED_LOG_SNR = -15.0
"""No step below this log SNR is guided, because dividing by alpha would only amplify rounding errors."""

Stream = Literal["data", "sample", "reference", "probe", "trial", "train", "order", "score"]
"""The purpose of a random generator. The string is part of the seed."""


@dataclass(frozen=True)
class Level:
    """A noise level, with `log_snr`, `alpha` and `sigma`."""

    log_snr: float

    @classmethod
    def from_scales(cls, signal: float, noise: float) -> "Level":
        """Return the level of `signal * x_0 + noise * eps`. Only the ratio of the two scales matters."""
        log_snr = 2 * (math.log(max(signal, 1e-30)) - math.log(max(noise, 1e-30)))
        return cls(min(max(log_snr, -MAX_LOG_SNR), MAX_LOG_SNR - 1))

    @property
    def alpha(self) -> float:
        return (1 + math.exp(-self.log_snr)) ** -0.5

    @property
    def sigma(self) -> float:
        return (1 + math.exp(self.log_snr)) ** -0.5

    def get_x0_coefficients(self, prediction_type: str) -> tuple[float, float]:
        """Return (a, b) such that x_0 = a * x_t + b * output, for one of diffusers' prediction types."""
        alpha, sigma = self.alpha, self.sigma
        coefficients = {
            "epsilon": (1 / alpha, -sigma / alpha),
            "v_prediction": (alpha, -sigma),
            "sample": (0.0, 1.0),
            "flow_prediction": (1 / (alpha + sigma), -sigma / (alpha + sigma)),
        }
        if prediction_type not in coefficients:
            raise ModelError(f"prediction_type={prediction_type!r} is not supported.")
        return coefficients[prediction_type]


def compute_alpha_sigma(log_snr: Tensor) -> tuple[Tensor, Tensor]:
    """Return alpha and sigma, each shaped (batch, 1, 1, 1), for a log SNR shaped (batch,)."""
    log_snr = log_snr.view(-1, 1, 1, 1)
    return log_snr.sigmoid().sqrt(), (-log_snr).sigmoid().sqrt()


class Schedule:
    """The log SNR of each timestep that a prior was trained on. Fractional timesteps are interpolated.

    Args:
        alphas_cumprod: alpha^2 at each timestep, shaped (timesteps,), from least to most noise.
    """

    integer_timesteps = False
    """Whether the network accepts integer timesteps only."""

    def __init__(self, alphas_cumprod: Tensor) -> None:
        self.table = alphas_cumprod.double().cpu().clamp(1e-9, 1 - 1e-9).logit().numpy()
        self.last_timestep = len(self.table) - 1

    @classmethod
    def of(cls, scheduler: Any, flow: bool = False) -> "Schedule":
        """Read the training schedule of a diffusers scheduler.

        Args:
            scheduler: Any scheduler. One without `alphas_cumprod` is read as flow matching.
            flow: Read it as flow matching, x = (1 - s) x_0 + s noise, even if it has `alphas_cumprod`.
        """
        config = scheduler.config
        is_flow = flow or config.get("prediction_type") == "flow_prediction"
        if hasattr(scheduler, "alphas_cumprod") and not is_flow:
            return cls(scheduler.alphas_cumprod)
        shift = config.get("shift") or config.get("flow_shift", 1.0)
        times = (
            torch.arange(1, config.num_train_timesteps + 1, dtype=torch.float64) / config.num_train_timesteps
        )
        s = shift * times / (1 + (shift - 1) * times)
        return cls((1 - s) ** 2 / ((1 - s) ** 2 + s**2))

    def log_snr(self, timesteps: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the log SNR at each of `timesteps`."""
        return np.interp(timesteps, np.arange(len(self.table)), self.table)

    def timestep(self, log_snr: float) -> float:
        """Return the fractional timestep at which the schedule has this log SNR."""
        return float(np.interp(-log_snr, -self.table, np.arange(len(self.table))))

    def get_log_snr_quantile(self, fraction: float) -> float:
        """Return the log SNR above which this fraction of the timesteps lies."""
        if not 0 < fraction < 1:
            return MAX_LOG_SNR if fraction <= 0 else -MAX_LOG_SNR
        return float(self.log_snr([fraction * len(self.table) - 0.5])[0])


@dataclass(frozen=True)
class NoiseRanges:
    """Expert i serves log SNRs in [floors[i], floors[i - 1]). No expert serves those below the last floor."""

    floors: tuple[float, ...]

    @classmethod
    def from_setting(cls, setting: int | tuple[float, ...], schedule: Schedule) -> "NoiseRanges":
        """Build ranges from `training.ranges`: a number of equal timestep ranges, or the floors."""
        if isinstance(setting, int):
            return cls(tuple(schedule.get_log_snr_quantile((i + 1) / setting) for i in range(setting)))
        return cls(setting)

    def __len__(self) -> int:
        return len(self.floors)

    def get_bounds(self, index: int) -> tuple[float, float]:
        return self.floors[index], self.floors[index - 1] if index else MAX_LOG_SNR

    def find_expert_index(self, log_snr: float) -> int | None:
        index = bisect_left(self.floors, -log_snr, key=lambda floor: -floor)
        return index if index < len(self.floors) else None


def create_generator(purpose: Stream, *key: int) -> torch.Generator:
    """Return a CPU generator that is independent of those with another purpose or key."""
    entropy = [int.from_bytes(purpose.encode().ljust(12)), *(part + (1 << 64) for part in key)]
    seed = np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]
    return torch.Generator().manual_seed(int(seed))


def sample_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    """Return Gaussian noise shaped (len(generators), *shape), each row from its own generator."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])
