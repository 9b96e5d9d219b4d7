"""Editing with a pipeline that starts from noise and takes no image."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..noise import Level, Schedule
from ..patching import intercept_calls, intercept_method
from ..priors.parameterization import infer_parameterization
from ..sampling.editing import EncodedEdit
from ..sampling.solver import get_start_timestep
from .adapter import PipelineAdapter
from .denoiser_call import get_output, replace_output
from .probe import ProbeResult
from .solver_scheduler import SolverScheduler


def count_skipped_steps(
    levels: Sequence[Level], schedule: Schedule, denoising_strength: float, order: int
) -> int:
    """Return how many of a pipeline's `levels` precede the first step of an edit.

    The first is always skipped below a strength of 1, because its input is the pipeline's own noise.

    Args:
        levels: One for each call of `scheduler.step`.
        schedule: The prior's training schedule.
        denoising_strength: The fraction of that schedule at which the edit starts.
        order: The number of calls of `scheduler.step` that make one solver step.
    """
    if denoising_strength == 1:
        return 0
    start_timestep = get_start_timestep(schedule, denoising_strength)
    for index in range(order, len(levels), order):
        if schedule.timestep(levels[index].log_snr) <= start_timestep + 0.5:
            return index
    raise InputError(
        f"With denoising_strength={denoising_strength}, none of this pipeline's {len(levels)} steps would "
        "run. Raise denoising_strength or steps."
    )


class PipelineEditor(ExitStack):
    """A context manager that makes one pipeline call edit images. Enter it after the `PipelineHook`.

    In a skipped step the denoiser does not run, and the scheduler gets the exact prediction of the originals.
    That advances any scheduler's counters and history through its public interface.

    Args:
        prior: The pipeline whose denoiser is hooked.
        probe: Gives the layout of the samples and the type of the denoiser's result.
        edit: The encoded originals.
        levels: One for each call of `scheduler.step`.
        skipped_count: The number of those calls that are skipped.
        scheduler: The scheduler of the call.
    """

    def __init__(
        self,
        prior: PipelineAdapter,
        probe: ProbeResult,
        edit: EncodedEdit,
        levels: Sequence[Level],
        skipped_count: int,
        scheduler: Any,
    ) -> None:
        super().__init__()
        self.prior = prior
        self.probe = probe
        self.edit = edit
        self.levels = levels
        self.skipped_count = skipped_count
        self._step_count = 0
        self._parameterization = infer_parameterization(prior.pipeline.scheduler)
        self._get_scale = self._parameterization.get_sample_scale
        if isinstance(scheduler, SolverScheduler):
            self._get_scale = self._parameterization.get_input_scale
        step_wrapper = partial(self._step_scheduler, inspect.signature(scheduler.step))
        self.enter_context(intercept_calls(prior.denoiser, self._call_denoiser))
        self.enter_context(intercept_method(scheduler, "step", step_wrapper))

    def _call_denoiser(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._step_count >= self.skipped_count:
            return forward(*args, **kwargs)
        sample = self.prior.create_call(forward, args, kwargs).sample
        template = self.probe.denoiser_result
        return replace_output(template, sample.new_zeros(len(sample), *get_output(template).shape[1:]))

    def _step_scheduler(
        self, signature: inspect.Signature, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        bound = signature.bind(*args, **kwargs)
        output_name, _, sample_name = list(signature.parameters)[:3]
        is_skipped = self._step_count < self.skipped_count
        if is_skipped:
            level = self.levels[self._step_count]
            x = self.edit.add_noise(level)
            a, b = self._parameterization.get_x0_coefficients(level)
            exact_output = (self.edit.samples - a * x) / b
            bound.arguments[output_name] = self._pack_grid(exact_output, bound.arguments[output_name])
            bound.arguments[sample_name] = self._pack_grid(
                x * self._get_scale(level), bound.arguments[sample_name]
            )
        result = step(*bound.args, **bound.kwargs)
        self._step_count += 1
        if is_skipped or self.edit.masks is not None:
            self._restore_originals(result[0], is_skipped)
        return result

    def _restore_originals(self, sample: Tensor, is_skipped: bool) -> None:
        """Overwrite the scheduler's next sample: all of it after a skipped step, else outside the masks."""
        level = self.levels[self._step_count] if self._step_count < len(self.levels) else None
        scale = self._get_scale(level) if level else self._parameterization.data_scale
        if is_skipped:
            x = self.edit.add_noise(level)
        else:
            x = self.probe.layout.to_grid(sample)[: len(self.edit.samples)].float() / scale
            x = self.edit.restore_unmasked(x, level)
        sample.copy_(self._pack_grid(x * scale, sample))

    def _pack_grid(self, grid: Tensor, template: Tensor) -> Tensor:
        """Convert (batch, C, H, W) to the layout, the dtype and the number of rows of `template`."""
        rows = grid.repeat(len(template) // len(grid), 1, 1, 1)
        return self.probe.layout.add_grid(torch.zeros_like(template), rows)
