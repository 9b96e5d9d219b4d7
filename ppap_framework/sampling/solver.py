"""The noise levels of a sampling run, and the diffusers solver that steps through them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Solver
from ..noise import Level, Schedule, sample_noise


def get_start_timestep(schedule: Schedule, denoising_strength: float) -> float:
    """Return the timestep at or below which this fraction of the training timesteps lies."""
    return max(denoising_strength * len(schedule.table) - 1, 0)


def compute_levels(settings: Solver, schedule: Schedule, denoising_strength: float = 1.0) -> list[Level]:
    """Return the levels at which the denoiser runs, from most to least noise.

    Args:
        settings: The number of steps and their spacing.
        schedule: The prior's training schedule.
        denoising_strength: Below 1, all the steps lie in this fraction of the training timesteps.
    """
    start = settings.start_log_snr
    first_timestep = schedule.last_timestep if start is None else schedule.timestep(start)
    spacing = "trailing" if settings.spacing == "auto" else settings.spacing
    if denoising_strength < 1:
        first_timestep = get_start_timestep(schedule, denoising_strength)
        spacing = "linspace" if spacing == "leading" else spacing  # `leading` omits the first timestep
    if spacing == "focused":
        timesteps = _compute_focused_timesteps(settings, schedule, first_timestep)
    else:
        remaining = np.arange(settings.steps, 0, -1)
        timesteps = {
            "quadratic": first_timestep * (remaining / settings.steps) ** 2,
            "trailing": ((first_timestep + 1) * remaining / settings.steps).round() - 1,
            "leading": (remaining - 1) * max((first_timestep + 1) // settings.steps, 1),
            "linspace": np.linspace(first_timestep, 0, settings.steps).round(),
        }[spacing]
    if schedule.integer_timesteps:
        timesteps = timesteps.round()
    return [Level(float(log_snr)) for log_snr in np.unique(schedule.log_snr(timesteps))]


def _compute_focused_timesteps(settings: Solver, schedule: Schedule, first_timestep: float) -> np.ndarray:
    """Space the steps uniformly in arcsinh((log_snr - focus) / focus_width)."""
    focus = schedule.get_log_snr_quantile(0.5) if settings.focus is None else settings.focus
    last_timestep = 0 if settings.stop_log_snr is None else schedule.timestep(settings.stop_log_snr)
    if last_timestep >= first_timestep:  # an edit may start after `stop_log_snr`
        last_timestep = 0
    first, last = np.arcsinh(
        (schedule.log_snr([first_timestep, last_timestep]) - focus) / settings.focus_width
    )
    log_snrs = focus + settings.focus_width * np.sinh(np.linspace(first, last, settings.steps))
    return np.array([schedule.timestep(log_snr) for log_snr in log_snrs])


class Stepper:
    """A diffusers scheduler whose training schedule is `levels`, so that any spacing suits any solver."""

    def __init__(
        self, settings: Solver, schedule: Schedule, variance_type: str, denoising_strength: float = 1.0
    ) -> None:
        from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, SASolverScheduler

        self.settings = settings
        self.variance_type = variance_type
        self.levels = compute_levels(settings, schedule, denoising_strength)
        self.solver = "sde-dpm++" if settings.solver == "auto" else settings.solver
        config = {
            "num_train_timesteps": len(self.levels),
            "prediction_type": "sample",
            "timestep_spacing": "trailing",
        }
        if self.solver == "ddim":
            self.scheduler = DDIMScheduler(**config, clip_sample=False)
        elif self.solver == "ddpm":
            self.scheduler = DDPMScheduler(**config, clip_sample=False, variance_type=variance_type)
        elif self.solver == "sa":
            self.scheduler = SASolverScheduler(**config, tau_func=lambda _: settings.eta)
        else:
            algorithm_type = self.solver.replace("dpm", "dpmsolver")
            self.scheduler = DPMSolverMultistepScheduler(**config, algorithm_type=algorithm_type)
        self.scheduler.alphas_cumprod = torch.tensor([level.alpha**2 for level in reversed(self.levels)])
        self.scheduler.set_timesteps(len(self.levels))
        self._timesteps: list[int] = self.scheduler.timesteps.tolist()
        self._last_extrapolated: Tensor | None = None

    def get_update_weight(self, step: int, variance: Tensor | None) -> Tensor | float:
        """Return the factor on a guidance update. DDPM's gives the paper's mean += s * variance * grad."""
        if self.solver != "ddpm":
            return 1.0
        if step + 1 == len(self.levels):
            return 0.0
        level, next_level = self.levels[step : step + 2]
        variance_ratio: Tensor | float = 1.0
        if self.variance_type != "fixed_large":
            variance_ratio = (next_level.sigma / level.sigma) ** 2
        if variance is not None:
            variance_ratio = variance_ratio ** ((1 - variance) / 2)
        return variance_ratio * level.alpha / next_level.alpha

    def step(
        self,
        step: int,
        x: Tensor,
        x0: Tensor,
        variance: Tensor | None,
        generators: Sequence[torch.Generator] | None,
        unguided_x0: Tensor | None = None,
    ) -> Tensor:
        """Return the sample at the next level, or `x0` after the last level. All are (batch, C, H, W)."""
        if step + 1 == len(self.levels):
            return x0
        threshold = self.settings.deterministic_from_log_snr
        if self.solver == "sde-dpm++" and threshold is not None and self.levels[step].log_snr >= threshold:
            self.scheduler.register_to_config(algorithm_type="dpmsolver++")
        if self.solver.endswith("dpm++"):
            extrapolated = None if self.settings.extrapolate_guidance else unguided_x0
            self._set_second_order_term(x0, x0 if extrapolated is None else extrapolated)
        if self.solver == "ddpm" and variance is not None:
            x0 = torch.cat([x0, variance], 1)
        options: dict[str, Any] = {"eta": self.settings.eta} if self.solver == "ddim" else {}
        is_sde = self.scheduler.config.get("algorithm_type") == "sde-dpmsolver++"
        if generators and (is_sde or options.get("eta")):
            options["variance_noise"] = _copy_asynchronously(sample_noise(x.shape[1:], generators), x)
        else:
            options["generator"] = generators
        return self.scheduler.step(x0, self._timesteps[step], x, **options).prev_sample

    def _set_second_order_term(self, x0: Tensor, extrapolated: Tensor) -> None:
        """Rewrite the scheduler's history, so that it sees only the weighted change of `extrapolated`."""
        weight = 1.0 if self.settings.extrapolation is None else self.settings.extrapolation
        if self._last_extrapolated is not None:
            previous = extrapolated.lerp(self._last_extrapolated, weight)
            self.scheduler.model_outputs[-1] = previous + (x0 - extrapolated)
        self._last_extrapolated = extrapolated


def _copy_asynchronously(values: Tensor, template: Tensor) -> Tensor:
    """Convert to the device and dtype of `template`. A copy from pageable memory would wait for the GPU."""
    if template.is_cuda and values.is_cpu:
        return values.pin_memory().to(template, non_blocking=True)
    return values.to(template)
