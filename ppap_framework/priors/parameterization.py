"""Conversion between a diffusers scheduler's timesteps, samples and outputs and our noise convention.

A scheduler does not declare its parameterization, so each known one is tested on a Gaussian distribution,
whose exact denoiser has a closed form.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError, format_exception
from ..noise import Level, Schedule

TIMESTEP_PARAMETERIZATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log": lambda ratio: np.log(ratio) / 4,
    "scaled_log": lambda ratio: np.log(ratio) * 250,
    "angle": np.arctan,
    "normalized_angle": lambda ratio: np.arctan(ratio) * 2 / np.pi,
    "cosine": lambda ratio: (
        np.arccos(np.cos(0.004 * np.pi / 1.008) / np.hypot(1, ratio)) * 2.016 / np.pi - 0.008
    ),
    "flow": lambda ratio: ratio / (1 + ratio),
}
"""The timestep as a function of sigma / alpha, for models trained without a table of timesteps."""
NOISE_RATIOS = np.exp(np.linspace(-20, 20, 8001))
"""The values of sigma / alpha at which those functions are tabulated for inversion."""
TEST_MEAN, TEST_STD = 0.7, 0.05
MAX_MOMENT_ERROR = 0.12
"""The largest accepted error in the mean or standard deviation of the test samples, at any step."""


@dataclass(frozen=True)
class Parameterization:
    """One interpretation of a scheduler's timesteps, samples and outputs."""

    scheduler: Any
    timestep_type: str
    """`table`, or a key of `TIMESTEP_PARAMETERIZATIONS`."""
    sample_type: Literal["variance_preserving", "variance_exploding", "flow"]
    """The sample is x_t, x_t / alpha or x_t / (alpha + sigma)."""
    prediction_type: str
    """One of diffusers' prediction types, or `preconditioned` for EDM's."""
    data_scale: float = 1.0
    """A constant factor on the scheduler's samples and outputs."""

    @cached_property
    def _timestep_table(self) -> np.ndarray:
        scale = self.scheduler.config.num_train_timesteps if self.timestep_type == "flow" else 1
        return TIMESTEP_PARAMETERIZATIONS[self.timestep_type](NOISE_RATIOS) * scale

    @cached_property
    def schedule(self) -> Schedule:
        if self.timestep_type in ("table", "flow"):
            return Schedule.of(self.scheduler, flow=self.timestep_type == "flow")
        # Karras et al., 2022, with rho = 7.
        sigma_min = self.scheduler.config.get("sigma_min") or 0.002
        sigma_max = self.scheduler.config.get("sigma_max") or 80.0
        ratios = torch.linspace(sigma_min ** (1 / 7), sigma_max ** (1 / 7), 1000, dtype=torch.float64) ** 7
        return Schedule(1 / (1 + ratios**2))

    @property
    def lists_final_timestep(self) -> bool:
        """Whether `scheduler.timesteps` ends with the target of the last step."""
        return self.timestep_type in ("angle", "cosine")

    def get_level(self, timestep: Any) -> Level:
        """Return the noise level of a timestep: a number, or a tensor of equal numbers."""
        time = to_scalar(timestep)
        if self.timestep_type == "table":
            return Level(float(self.schedule.log_snr([time])[0]))
        return Level.from_scales(1, float(np.interp(time, self._timestep_table, NOISE_RATIOS)))

    def get_timestep(self, level: Level) -> float:
        if self.timestep_type == "table":
            return self.schedule.timestep(level.log_snr)
        return float(np.interp(level.sigma / level.alpha, NOISE_RATIOS, self._timestep_table))

    def get_sample_scale(self, level: Level) -> float:
        """Return the ratio of the scheduler's sample to x_t."""
        divisors = {
            "variance_preserving": 1.0,
            "variance_exploding": level.alpha,
            "flow": level.alpha + level.sigma,
        }
        return self.data_scale / divisors[self.sample_type]

    def get_input_scale(self, level: Level) -> float:
        """Return the ratio of the denoiser's input to x_t."""
        if self.prediction_type == "preconditioned":
            return 1 / math.hypot(level.sigma, level.alpha * self.scheduler.config.sigma_data)
        return 1.0 if self.sample_type == "variance_exploding" else self.get_sample_scale(level)

    def get_x0_coefficients(self, level: Level) -> tuple[float, float]:
        """Return (a, b) such that x_0 = a * x_t + b * output."""
        if self.prediction_type != "preconditioned":
            a, b = level.get_x0_coefficients(self.prediction_type)
            return a, b / self.data_scale
        ratio = torch.tensor(level.sigma / level.alpha, dtype=torch.float64)
        if hasattr(self.scheduler, "precondition_outputs"):
            c_skip = self.scheduler.precondition_outputs(1, 0, ratio)
            c_out = self.scheduler.precondition_outputs(0, 1, ratio)
        else:
            c_skip, c_out = self.scheduler.get_scalings_for_boundary_condition(ratio)
        return float(c_skip) / level.alpha, float(c_out)


def to_scalar(timestep: Any) -> float:
    """Return a timestep as a float. For a tensor on an accelerator, this synchronizes with the host."""
    return float(timestep.flatten()[0] if isinstance(timestep, Tensor) else timestep)


def _list_candidates(scheduler: Any) -> Iterator[Parameterization]:
    declared_type = scheduler.config.get("prediction_type") or "epsilon"
    if hasattr(scheduler, "alphas_cumprod"):
        yield Parameterization(scheduler, "table", "variance_preserving", declared_type)
        yield Parameterization(scheduler, "table", "variance_exploding", declared_type)
        yield Parameterization(scheduler, "log", "variance_exploding", declared_type)
    for prediction_type in dict.fromkeys(["flow_prediction", declared_type]):
        yield Parameterization(scheduler, "flow", "flow", prediction_type)
    for timestep_type in ("log", "scaled_log", "normalized_angle"):
        yield Parameterization(scheduler, timestep_type, "variance_exploding", "preconditioned")
    yield Parameterization(
        scheduler, "cosine", "variance_preserving", declared_type
    )  # Nichol and Dhariwal, 2021
    sigma_data = scheduler.config.get("sigma_data", 1.0)
    for timestep_type in ("angle", "normalized_angle"):
        yield Parameterization(scheduler, timestep_type, "variance_preserving", "v_prediction", sigma_data)


def _measure_moment_error(candidate: Parameterization) -> float:
    """Sample the test Gaussian with its exact denoiser, and return the largest error of any marginal."""
    scheduler = copy_scheduler(candidate.scheduler)
    options = {
        "mu": 1.0 if scheduler.config.get("use_dynamic_shifting") else None,
        "intermediate_timesteps": None,
    }
    scheduler.set_timesteps(40, **filter_arguments(scheduler.set_timesteps, options))
    generator = torch.Generator().manual_seed(0)
    initial_scale = candidate.get_sample_scale(candidate.get_level(scheduler.timesteps[0]))
    sample = initial_scale * torch.randn(2, 4, 16, 16, generator=generator)
    timesteps: list[Any] = (
        [*scheduler.timesteps] if candidate.lists_final_timestep else [*scheduler.timesteps, None]
    )
    errors = []
    for timestep, next_timestep in pairwise(timesteps):
        level = candidate.get_level(timestep)
        if hasattr(scheduler, "scale_model_input"):
            scheduler.scale_model_input(sample, timestep)  # some schedulers warn unless this is called
        x = sample.double() / candidate.get_sample_scale(level)
        mean, std = level.alpha * TEST_MEAN, math.hypot(level.alpha * TEST_STD, level.sigma)
        errors += [abs(float(x.mean()) - mean), abs(float(x.std()) - std)]
        x0 = TEST_MEAN + level.alpha * (TEST_STD / std) ** 2 * (x - mean)
        a, b = candidate.get_x0_coefficients(level)
        output = ((x0 - a * x) / b).float() if b else torch.zeros_like(sample)
        if str(scheduler.config.get("variance_type")).startswith("learned"):
            output = torch.cat([output, torch.zeros_like(output)], 1)
        if candidate.timestep_type == "cosine":
            timestep = timestep.expand(2)
        options = filter_arguments(scheduler.step, {"generator": generator, "prev_timestep": next_timestep})
        sample = scheduler.step(output, timestep, sample, **options, return_dict=False)[0]
    x = sample / candidate.data_scale
    return float(np.max([*errors, abs(float(x.mean()) - TEST_MEAN), abs(float(x.std()) - TEST_STD)]))


_CANDIDATE_INDICES: dict[tuple[type, str], int] = {}


def infer_parameterization(scheduler: Any) -> Parameterization:
    """Return the first parameterization under which a copy of `scheduler` samples the test Gaussian.

    Raises:
        ModelError: If there is none.
    """
    name = type(scheduler).__name__
    if not all(hasattr(scheduler, member) for member in ("config", "set_timesteps", "step")):
        raise ModelError(f"Expected a diffusers scheduler with `set_timesteps` and `step`, not a {name}.")
    candidates = list(_list_candidates(scheduler))
    key = (type(scheduler), repr(dict(scheduler.config)))
    if key in _CANDIDATE_INDICES:
        return candidates[_CANDIDATE_INDICES[key]]
    reasons = []
    for index, candidate in enumerate(candidates):
        try:
            if _measure_moment_error(candidate) < MAX_MOMENT_ERROR:
                _CANDIDATE_INDICES[key] = index
                return candidate
            reasons.append("given an exact denoiser, it does not sample that denoiser's distribution")
        except Exception as error:
            reasons.append(f"its `step` is not a standard denoising step ({format_exception(error)})")
    raise ModelError(f"{name} cannot be guided: {reasons[0]}. Use another scheduler.")


def filter_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `arguments` that `function` has parameters for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def copy_scheduler(scheduler: Any) -> Any:
    """Return a deep copy without an intercepted `step`."""
    duplicate = deepcopy(scheduler)
    vars(duplicate).pop("step", None)
    return duplicate


@cache
def _list_init_parameters(scheduler_class: type) -> set[str]:
    return {name for cls in scheduler_class.__mro__ for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]


def get_clipping_flags(scheduler: Any) -> list[str]:
    """Return the enabled flags that limit x0. A config may hold keys that its scheduler ignores."""
    supported = _list_init_parameters(scheduler.__class__)
    return [
        flag for flag in ("thresholding", "clip_sample") if flag in supported and scheduler.config.get(flag)
    ]


def clip_prediction(scheduler: Any, x0: Tensor) -> Tensor:
    """Clip or threshold `x0`, shaped (batch, C, H, W), as the scheduler would."""
    flags, config = get_clipping_flags(scheduler), scheduler.config
    if "thresholding" in flags:  # Saharia et al., 2022
        limit = x0.detach().abs().flatten(1).quantile(config.dynamic_thresholding_ratio, 1)
        limit = limit.clamp(1, config.sample_max_value).view(-1, 1, 1, 1)
        return x0.clamp(-limit, limit) / limit
    limit = config.get("clip_sample_range", 1.0)
    return x0.clamp(-limit, limit) if flags else x0


@contextmanager
def disable_clipping(scheduler: Any) -> Iterator[Any]:
    """Yield a shallow copy that does not clip x0, and copy its state back afterward.

    Clipping a guided prediction would reverse the guidance at high noise. The scheduler's own config is not
    changed, since other threads may use it.
    """
    unclipped = copy(scheduler)
    vars(unclipped).pop("step", None)
    unclipped.register_to_config(**dict.fromkeys(get_clipping_flags(scheduler), False))
    yield unclipped
    vars(scheduler).update(
        {name: value for name, value in vars(unclipped).items() if name != "_internal_dict"}
    )
