"""Guiding a loop that we do not run: record its denoiser calls, and change what its scheduler receives."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..guidance.step import StepCallback
from ..hardware import Hardware
from ..patching import intercept_calls, intercept_method, is_intercepted
from ..priors.parameterization import disable_clipping, get_clipping_flags, to_scalar
from .adapter import PipelineAdapter
from .denoiser_call import DenoiserCall, get_output, replace_output
from .token_layout import read_aspect_ratio
from .trajectory import Trajectory

MAX_CALLS_PER_STEP = 32
"""More denoiser calls than this without a scheduler step mean that an unhooked scheduler is in use."""


class PipelineHook(ExitStack):
    """A context manager that applies a step callback to the current thread's calls of a denoiser.

    Args:
        prior: The pipeline whose denoiser is hooked.
        create_callback: Gets the first noisy sample of each batch, and returns the callback for it.
        image_count: The number of images in each batch, if it is known.
        on_step: Called after each scheduler step, with the trajectory.
        generators: One for each image, passed to every scheduler step that takes a generator.
        hardware: Sets the precision of the denoiser. With None, the caller's autocast state applies.
    """

    def __init__(
        self,
        prior: PipelineAdapter,
        create_callback: Callable[[Tensor], StepCallback | None],
        image_count: int | None,
        on_step: Callable[[Trajectory], object],
        generators: Sequence[torch.Generator] = (),
        hardware: Hardware | None = None,
    ) -> None:
        super().__init__()
        if is_intercepted(prior.denoiser):
            raise InputError("This pipeline is already guided. Give all the guides to one ppap.guided.")
        self.prior = prior
        self.create_callback = create_callback
        self.image_count = image_count
        self.on_step = on_step
        self.generators = list(generators)
        self.hardware = hardware
        self._schedulers: list[Any] = []
        self._calls: list[tuple[DenoiserCall, Tensor]] = []
        self._trajectory: Trajectory | None = None
        self._last_sample: Tensor | None = None
        self.enter_context(intercept_calls(prior.denoiser, self._call_denoiser))

    def add_scheduler(self, scheduler: Any) -> None:
        """Guide the steps of this scheduler too."""
        if not any(scheduler is known for known in self._schedulers):
            self._schedulers.append(scheduler)
            step_wrapper = partial(self._step_scheduler, scheduler, inspect.signature(scheduler.step))
            self.enter_context(intercept_method(scheduler, "step", step_wrapper))

    def get_samples(self) -> Tensor:
        """Return the result of the last step, (batch, C, H, W)."""
        assert self._trajectory is not None and self._last_sample is not None
        return self._trajectory.layout.to_grid(self._last_sample)[: self.image_count].float()

    def finish_batch(self) -> None:
        """End the current batch, and raise an error if any of its denoiser calls was not guided."""
        if self._calls:
            self._calls = []
            raise InputError(
                "The denoiser ran inside ppap.guided, but its output did not reach the `step` of a known "
                "scheduler, so it was not guided. For your own loop, pass its scheduler: "
                "ppap.guided(pipe, guide, scheduler=...)."
            )
        self._finish_trajectory()

    def _finish_trajectory(self) -> None:
        trajectory, self._trajectory = self._trajectory, None
        if trajectory and trajectory.callback:
            trajectory.callback.finish_batch()

    def _call_denoiser(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(self._calls) >= MAX_CALLS_PER_STEP:
            self.finish_batch()
        call = self.prior.create_call(partial(self._run_forward, forward), args, kwargs)
        try:
            result = self._trajectory.run_denoiser(call, len(self._calls)) if self._trajectory else call()
        except BaseException:
            self._calls, self._trajectory = [], None
            raise
        self._calls.append((call, get_output(result)))
        return result

    def _run_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.hardware is None:
            return forward(*args, **kwargs)
        with self.hardware.autocast():
            result = forward(*args, **kwargs)
        # A scheduler casts the sample to the dtype of this output, and the VAE would then reject it.
        input_dtype = self.prior.create_call(forward, args, kwargs).sample.dtype
        return replace_output(result, get_output(result).to(input_dtype))

    def _step_scheduler(
        self,
        scheduler: Any,
        signature: inspect.Signature,
        step: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        bound = signature.bind(*args, **kwargs)
        output_name, timestep_name, sample_name = list(signature.parameters)[:3]
        model_output, sample = bound.arguments[output_name], bound.arguments[sample_name]
        time = to_scalar(bound.arguments[timestep_name])
        if self.generators and "generator" in signature.parameters:
            bound.arguments["generator"] = self.generators * (len(sample) // len(self.generators))
        calls, self._calls = self._calls, []
        if not calls:  # another network made this output
            return step(*bound.args, **bound.kwargs)

        if self._trajectory is None or not self._trajectory.is_continued_by(scheduler, time):
            self._finish_trajectory()
            layout = self.prior.layout(sample, read_aspect_ratio(sample, calls[0][0]))
            image_count = self._count_images(sample, model_output)
            self._trajectory = Trajectory(self.prior, scheduler, layout, image_count, self.create_callback)
        trajectory = self._trajectory
        try:
            guided_output = trajectory.guide_output(model_output, time, sample, calls)
        except BaseException:
            self._trajectory = None
            raise
        if guided_output is not None:
            bound.arguments[output_name] = guided_output
        if guided_output is not None and get_clipping_flags(scheduler):
            with disable_clipping(scheduler) as unclipped:
                result = unclipped.step(*bound.args, **bound.kwargs)
        else:
            result = step(*bound.args, **bound.kwargs)
        self._last_sample = result[0]
        trajectory.finish_step(time)
        self.on_step(trajectory)
        return result

    def _count_images(self, sample: Tensor, model_output: Tensor) -> int:
        """DiT's pipeline steps two copies of each image."""
        if len(sample) % 2 or len(sample) == self.image_count:
            return len(sample)
        is_duplicated = torch.equal(*sample.chunk(2)) and torch.equal(*model_output.chunk(2))
        return len(sample) // 2 if is_duplicated else len(sample)
