"""The state of one pipeline call, and the conversion of its steps to and from our noise convention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..guidance.step import DenoiserOutput, StepCallback
from ..noise import Level
from ..priors.activations import ForwardRequirements
from ..priors.parameterization import clip_prediction, infer_parameterization
from .adapter import PipelineAdapter
from .conditional_branch import BranchRecorder, RecordedForward, find_conditional_branch
from .denoiser_call import DenoiserCall
from .modular import get_guider
from .solver_scheduler import SolverScheduler
from .token_layout import Layout

StepCalls = Sequence[tuple[DenoiserCall, Tensor]]
"""The denoiser calls of one step, each with its output."""


class Trajectory:
    """One pass of a scheduler over its timesteps.

    Only `scheduler.step` reveals the noise level and the conditional branch, and it comes after the denoiser
    calls. So each call is prepared for the predicted next step, and repeated if the prediction was wrong.

    Args:
        prior: The pipeline.
        scheduler: The scheduler that is stepping.
        layout: The layout of its samples.
        image_count: The batch size, excluding duplicated rows.
        create_callback: Gets the first noisy sample, and returns the callback for this batch.
    """

    def __init__(
        self,
        prior: PipelineAdapter,
        scheduler: Any,
        layout: Layout,
        image_count: int,
        create_callback: Callable[[Tensor], StepCallback | None],
    ) -> None:
        self.prior = prior
        self.scheduler = scheduler
        self.layout = layout
        self.image_count = image_count
        self.callback: StepCallback | None = None
        self._create_callback = create_callback
        self._is_our_solver = isinstance(scheduler, SolverScheduler)
        self._parameterization = (
            scheduler.parameterization if self._is_our_solver else infer_parameterization(scheduler)
        )
        self._timesteps = scheduler.timesteps
        self._timestep_values: list[float] = scheduler.timesteps.tolist()
        self._timestep_index = -1
        self._step_count = 0
        self._call_pattern: tuple[torch.Size, ...] = ()
        self._recorders: dict[tuple[torch.Size, ...], BranchRecorder | None] = {}
        self._conclusive_patterns: set[tuple[torch.Size, ...]] = set()
        self._next_requirements: ForwardRequirements | None = None
        self._forward: RecordedForward | None = None

    @property
    def is_at_last_step(self) -> bool:
        return self._timestep_index + 1 + self._parameterization.lists_final_timestep >= len(
            self._timestep_values
        )

    def is_continued_by(self, scheduler: Any, timestep: float) -> bool:
        """A pipeline sets new timesteps for each call, but a custom loop may run the same ones again."""
        has_restarted = (
            timestep in self._timestep_values
            and timestep not in self._timestep_values[max(self._timestep_index, 0) :]
        )
        return scheduler is self.scheduler and scheduler.timesteps is self._timesteps and not has_restarted

    def run_denoiser(self, call: DenoiserCall, call_index: int) -> Any:
        """Run a call of the pipeline, and record it if it is expected to be the conditional one."""
        recorder = self._recorders.get(self._call_pattern)
        if (
            self._next_requirements
            and self.scheduler.timesteps is self._timesteps
            and recorder
            and recorder.branch.call_index == call_index
            and call.sample.shape == self._call_pattern[call_index]
        ):
            self._forward = recorder.record_forward(call, self._next_requirements)
            return self._forward.result
        return call()

    @torch.inference_mode(False)
    @torch.no_grad()
    def guide_output(
        self, model_output: Tensor, timestep: float, sample: Tensor, calls: StepCalls
    ) -> Tensor | None:
        """Return the guided replacement for the `model_output` of `scheduler.step`, or None to keep it.

        `model_output` and `sample` have the pipeline's own layout, which may be packed tokens.
        """
        level = self._parameterization.get_level(timestep)
        get_scale = (
            self._parameterization.get_input_scale
            if self._is_our_solver
            else self._parameterization.get_sample_scale
        )
        x = self._unpack_batch(sample) / get_scale(level)
        if not self._step_count:
            self.callback = self._create_callback(x)
        if self.callback is None:
            return None
        cfg_output = self._unpack_batch(model_output)
        recorder = self._update_recorder(calls, cfg_output)
        requirements = self.callback.get_requirements(self._step_count, level)
        if requirements is None:
            return None

        features, denoiser_input = {}, None
        if requirements.reads_denoiser:
            if recorder is None:
                raise ModelError(
                    'A step did not run this pipeline\'s denoiser on whole images. Use kind="lora".'
                )
            forward = self._get_forward(recorder, calls, requirements)
            features = forward.features
            denoiser_input = recorder.get_denoiser_input(forward, x) if requirements.gradient else None
        a, b = self._parameterization.get_x0_coefficients(level)
        with torch.enable_grad():
            if recorder and requirements.output_gradient:  # the combined value, with the branch's gradient
                cfg_output = cfg_output + recorder.branch.sign * (forward.output - forward.output.detach())
            unclipped_x0 = a * x.requires_grad_(requirements.gradient) + b * cfg_output
            x0 = clip_prediction(self._parameterization.scheduler, unclipped_x0)
        update = self.callback.compute_update(
            DenoiserOutput(self._step_count, level, x, x0, features, denoiser_input)
        )
        if update is None or not b:
            return None
        if self._is_our_solver:
            update = update * self.scheduler.stepper.get_update_weight(
                self._timestep_values.index(timestep), None
            )
        output_update = (x0 + update - unclipped_x0) / b
        return self.layout.add_grid(
            model_output.clone(), output_update.repeat(len(sample) // len(x), 1, 1, 1)
        )

    def finish_step(self, timestep: float) -> None:
        """Advance to the next timestep, and predict its requirements."""
        remaining = self._timestep_values[self._timestep_index + 1 :]
        if timestep in remaining:
            self._timestep_index += remaining.index(timestep) + 1
        self._step_count += 1
        self._forward = self._next_requirements = None
        if self.callback and not self.is_at_last_step:
            next_level: Level = self._parameterization.get_level(
                self._timestep_values[self._timestep_index + 1]
            )
            requirements = self.callback.get_requirements(self._step_count, next_level)
            self._next_requirements = requirements if requirements and requirements.reads_denoiser else None

    def _unpack_batch(self, values: Tensor) -> Tensor:
        return self.layout.to_grid(values)[: self.image_count].to(torch.float32, copy=True)

    def _update_recorder(self, calls: StepCalls, cfg_output: Tensor) -> BranchRecorder | None:
        """Find the conditional branch once for each call pattern. A pipeline may use several in one call."""
        pattern = tuple(call.sample.shape for call, _ in calls)
        previous = self._recorders.get(self._call_pattern)
        self._call_pattern = pattern
        if pattern not in self._conclusive_patterns:
            branch, is_conclusive = find_conditional_branch(
                [output for _, output in calls],
                cfg_output,
                self.layout,
                get_guider(self.prior.pipeline) is not None,
            )
            known = self._recorders.get(pattern)
            if known is None or (is_conclusive and known.branch != branch):
                self._recorders[pattern] = BranchRecorder(self.prior, branch, self.layout) if branch else None
            if is_conclusive:
                self._conclusive_patterns.add(pattern)
        if self._recorders[pattern] is not previous:
            self._forward = None
        return self._recorders[pattern]

    def _get_forward(
        self, recorder: BranchRecorder, calls: StepCalls, requirements: ForwardRequirements
    ) -> RecordedForward:
        call, output = calls[recorder.branch.call_index]
        if requirements.gradient and recorder.is_separable is None:
            recorder.test_separability(call, output)
        if self._forward and self._forward.requirements == requirements:
            return self._forward
        return recorder.record_forward(call, requirements)
