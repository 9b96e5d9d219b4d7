"""One denoising step, and the callback through which guides and recorders observe or change it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..contracts.prior import Prediction, Prior
from ..errors import ModelError, format_exception
from ..hardware import Hardware
from ..noise import Level
from ..priors.activations import ForwardRequirements, capture_activations, to_feature_maps
from ..priors.gradient_support import ADVICE, check_gradient_support


class StopSampling(Exception):
    """Raised by a callback to end sampling early."""


@dataclass(frozen=True)
class DenoiserInput:
    """The tensor at which a pipeline's autograd graph starts: the sample, scaled and possibly packed."""

    leaf: Tensor
    to_sample_gradient: Callable[[Tensor], Tensor]
    """Converts a gradient with respect to `leaf` into one with respect to the sample."""


@dataclass(frozen=True)
class DenoiserOutput:
    """The result of one forward pass. All tensors are (batch, channels, height, width) in float32."""

    step: int
    level: Level
    x: Tensor
    """The noisy sample, `alpha * x0 + sigma * noise`."""
    x0: Tensor
    """The predicted clean sample. It is already clipped, so a guidance update is never clipped away."""
    features: Mapping[str, Tensor]
    """The output of each requested denoiser module, by name. Each has its own channels and size."""
    denoiser_input: DenoiserInput | None = None

    def backpropagate(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool
    ) -> Tensor:
        """Return the vector-Jacobian product of `gradients` with `outputs`, with respect to `x`.

        Each image's gradients are scaled to a maximum of 1 for the backward pass, where float16 could
        otherwise underflow.

        Args:
            outputs: Any of `features` and `x0`.
            gradients: A gradient with respect to each of them.
            retain_graph: Whether another backward pass follows.
        """
        maxima = torch.stack([gradient.abs().amax((1, 2, 3), keepdim=True) for gradient in gradients])
        scale = maxima.amax(0).clamp_min(1e-30)
        leaves = [self.x, self.denoiser_input.leaf] if self.denoiser_input else [self.x]
        try:
            results = list(
                torch.autograd.grad(
                    outputs,
                    leaves,
                    [gradient / scale for gradient in gradients],
                    retain_graph,
                    materialize_grads=True,
                )
            )
        except RuntimeError as error:
            if "memory" in str(error):
                raise
            raise ModelError(
                f"The denoiser's backward pass fails ({format_exception(error)}). Change its attention "
                f"backend, cache or quantization, {ADVICE}."
            ) from error
        if self.denoiser_input:
            results[0] = results[0] + self.denoiser_input.to_sample_gradient(results[1])
        return results[0] * scale


class StepCallback(Protocol):
    """Observes the steps of one batch, and may change them. `GuidedDenoiser` is the main implementation."""

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements | None:
        """Return what this step needs from the forward pass, or None to skip the step."""

    def compute_update(self, output: DenoiserOutput, /) -> Tensor | None:
        """Return the tensor to add to `output.x0`, or None to leave it unchanged."""

    def finish_batch(self) -> None:
        """Called after the last step of the batch."""


class DenoisingStep:
    """Runs a prior on the successive steps of one batch, and passes each result to a callback.

    Args:
        prior: The diffusion model.
        condition: The result of `prior.condition` for the batch.
        hardware: Sets the precision of the forward pass. With None, the caller's autocast state applies.
        callback: May request features, and return an update to the prediction.
    """

    def __init__(
        self, prior: Prior, condition: Any, hardware: Hardware | None, callback: StepCallback | None
    ) -> None:
        self.prior = prior
        self.condition = condition
        self.hardware = hardware
        self.callback = callback
        self._step_count = 0
        self._checked_requirements = {ForwardRequirements()}

    def __call__(self, x: Tensor, level: Level) -> tuple[Prediction, Tensor | None]:
        """Return the unguided prediction for `x`, (batch, C, H, W), and the callback's update to its x0."""
        step = self._step_count
        self._step_count += 1
        requirements = self.callback.get_requirements(step, level) if self.callback else None
        x = x.detach().requires_grad_(bool(requirements and requirements.gradient))
        prediction, features = self._run_forward(x, level, requirements or ForwardRequirements())
        update = None
        if self.callback and requirements:
            update = self.callback.compute_update(DenoiserOutput(step, level, x, prediction.x0, features))
        return Prediction(prediction.x0.detach(), prediction.variance), update

    def _run_forward(
        self, x: Tensor, level: Level, requirements: ForwardRequirements
    ) -> tuple[Prediction, dict[str, Tensor]]:
        prior = self.prior
        is_checked = requirements in self._checked_requirements
        self._checked_requirements.add(requirements)
        with (
            nullcontext() if is_checked else check_gradient_support(prior.denoiser, requirements),
            capture_activations(prior.denoiser, requirements) as activations,
        ):
            with self.hardware.autocast() if self.hardware else nullcontext():
                prediction = prior.predict(x, level, self.condition)
            x0 = prediction.x0.clamp(-prior.clip, prior.clip) if prior.clip else prediction.x0
        features = to_feature_maps(
            activations, requirements.taps, lambda _, output: prior.feature_map(output, x)
        )
        return Prediction(x0, prediction.variance), features
