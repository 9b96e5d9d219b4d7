"""Our solver behind the interface of a diffusers scheduler, for a recipe that sets a solver or a spacing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..priors.parameterization import Parameterization
from ..sampling.solver import Stepper


class SchedulerOutput(NamedTuple):
    prev_sample: Tensor
    pred_original_sample: Tensor


class SolverScheduler:
    """Replaces a pipeline's scheduler. Its samples are already scaled as the denoiser's input.

    Args:
        stepper: The solver.
        parameterization: That of the pipeline's own scheduler, which the denoiser was trained for.
    """

    order = 1

    def __init__(self, stepper: Stepper, parameterization: Parameterization) -> None:
        self.stepper = stepper
        self.parameterization = parameterization
        self.config = parameterization.scheduler.config
        self.init_noise_sigma = parameterization.get_input_scale(stepper.levels[0])

    def set_timesteps(
        self, num_inference_steps: Any = None, device: Any = None, sigmas: Any = None, **_: Any
    ) -> None:
        timesteps = [self.parameterization.get_timestep(level) for level in self.stepper.levels]
        self.timesteps = torch.tensor(timesteps, device=device)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Not needed, because each step finds its index from its timestep."""

    def scale_model_input(self, sample: Tensor, timestep: Tensor) -> Tensor:
        return sample

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        level = self.parameterization.get_level(timesteps)
        return (level.alpha * clean + level.sigma * noise) * self.parameterization.get_input_scale(level)

    def scale_noise(self, clean: Tensor, timesteps: Tensor, noise: Tensor) -> Tensor:
        return self.add_noise(clean, noise, timesteps)

    def find_step_index(self, timestep: Tensor) -> int:
        return int((self.timesteps - timestep).abs().argmin())

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor,
        sample: Tensor,
        generator: Sequence[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> SchedulerOutput:
        index = self.find_step_index(timestep)
        level, *later_levels = self.stepper.levels[index:]
        x = sample.float() / self.parameterization.get_input_scale(level)
        a, b = self.parameterization.get_x0_coefficients(level)
        x0 = a * x + b * model_output[:, : sample.shape[1]].float()
        x = self.stepper.step(index, x, x0, None, generator)
        if later_levels:
            x = x * self.parameterization.get_input_scale(later_levels[0])
        return SchedulerOutput(x.to(sample.dtype), x0)
