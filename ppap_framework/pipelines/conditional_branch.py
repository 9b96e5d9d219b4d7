"""Finding the denoiser call and rows that carry the prompt, and repeating that pass with its features."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..guidance.step import DenoiserInput
from ..priors.activations import ForwardRequirements, capture_activations, to_feature_maps
from ..priors.gradient_support import check_gradient_support
from .adapter import PipelineAdapter
from .denoiser_call import DenoiserCall, get_output, replace_output
from .token_layout import Layout

MAX_UNSEPARATED_AREA = 64 * 64
"""For one image of up to this many latents, a second call costs more than the wider backward pass."""


@dataclass(frozen=True)
class ConditionalBranch:
    call_index: int
    """Among the denoiser calls of one step."""
    start: int
    stop: int
    sign: float
    """-1 if the pipeline negates the denoiser's output."""

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def find_conditional_branch(
    outputs: Sequence[Tensor], combined: Tensor, layout: Layout, has_guider: bool
) -> tuple[ConditionalBranch | None, bool]:
    """Regress the scheduler's input on the branches. Guidance gives the conditional one the largest weight.

    Args:
        outputs: The output of each denoiser call of the step.
        combined: What the pipeline passed to the scheduler, (batch, C, H, W).
        layout: Converts the outputs to that shape.
        has_guider: Whether a diffusers guider combines the branches. It runs the conditional one first.

    Returns:
        The branch, or None if the denoiser did not run on whole images, and whether the result is conclusive.
        It is not while the branches are equal, as with an empty prompt.
    """
    batch_size = len(combined)
    branches = [
        (call_index, start)
        for call_index, output in enumerate(outputs)
        for start in range(0, len(output) - batch_size + 1, batch_size)
    ]
    first_images = [layout.to_grid(outputs[call_index])[start] for call_index, start in branches]
    if not first_images or any(image.shape != combined.shape[1:] for image in first_images):
        return None, True
    design = torch.stack([image.flatten() for image in first_images], 1).nan_to_num(0, 0, 0).cpu().double()
    weights = torch.linalg.pinv(design, rtol=1e-7) @ combined[0].flatten().cpu().double()
    sign = 1.0 if weights.sum() >= 0 else -1.0
    if has_guider and len(branches) == len(outputs):  # CFG-Zero* passes zeros on its first steps
        return ConditionalBranch(0, 0, batch_size, sign), bool(weights.any())
    weights, order = (sign * weights).sort(descending=True, stable=True)
    call_index, start = branches[int(order[0])]
    is_conclusive = len(weights) == 1 or bool(weights[0] > 2 * weights[1])
    return ConditionalBranch(call_index, start, start + batch_size, sign), is_conclusive


@dataclass(frozen=True)
class RecordedForward:
    """One denoiser call that met a step's requirements."""

    requirements: ForwardRequirements
    result: Any
    """The whole result for the pipeline, without a graph."""
    leaf: Tensor
    """The denoiser's input, where the graph starts."""
    rows: slice
    """The conditional rows of `leaf`."""
    output: Tensor
    """(batch, C, H, W): the output for those rows."""
    features: dict[str, Tensor]


class BranchRecorder:
    """Runs the conditional branch with hooks and autograd, on the steps that share one call pattern."""

    def __init__(self, prior: PipelineAdapter, branch: ConditionalBranch, layout: Layout) -> None:
        self.prior = prior
        self.branch = branch
        self.layout = layout
        self.is_separable: bool | None = None
        """Whether the conditional rows can run alone, so that the backward pass covers no other rows."""
        self._selectors = {separate: prior.create_token_selector(layout) for separate in (False, True)}
        self._checked_requirements: set[ForwardRequirements] = set()
        self._is_input_checked = False

    def test_separability(self, call: DenoiserCall, output: Tensor) -> None:
        """Set `is_separable`. It is false for perturbed attention, for example, which splits its batch."""
        self.is_separable = False
        boundaries = sorted({0, self.branch.start, self.branch.stop, len(output)})
        _, height, width = self.layout.shape
        is_small = self.branch.stop - self.branch.start == 1 and height * width <= MAX_UNSEPARATED_AREA
        if len(boundaries) == 2 or is_small:
            return
        try:
            parts = [
                get_output(call.select_rows(slice(start, stop))()) for start, stop in pairwise(boundaries)
            ]
            error = (torch.cat(parts).float() - output.float()).norm()
        except Exception:
            return
        branches = output.float().unflatten(0, (-1, self.branch.stop - self.branch.start))
        tolerance = max(1e-4 * branches.norm(), 0.2 * (branches - branches.mean(0)).norm())
        self.is_separable = bool(error <= tolerance)

    @torch.inference_mode(False)
    @torch.no_grad()
    def record_forward(self, call: DenoiserCall, requirements: ForwardRequirements) -> RecordedForward:
        branch, denoiser = self.branch, self.prior.denoiser
        separate = requirements.gradient and bool(self.is_separable)
        hooked_call = call.select_rows(branch.rows if separate else slice(None))
        rows = slice(None) if separate else branch.rows
        leaf = hooked_call.sample.detach().float().requires_grad_(requirements.gradient)
        is_checked = requirements in self._checked_requirements
        self._checked_requirements.add(requirements)
        with (
            nullcontext() if is_checked else check_gradient_support(denoiser, requirements),
            capture_activations(denoiser, requirements) as activations,
        ):
            result = hooked_call(leaf.to(hooked_call.sample.dtype))
            output = self.layout.to_grid(get_output(result))[rows].float()

        def to_map(tap: str, activation: Any) -> Tensor | None:
            selector = self._selectors[separate]
            features = selector.select_tokens(tap, activation, hooked_call) if selector else None
            if features is None:
                features = self.prior.feature_map(activation, leaf.new_empty(0, *self.layout.shape))
            return None if features is None else features[rows]

        features = to_feature_maps(activations, requirements.taps, to_map)
        parts = [get_output(result).detach()]
        if separate and branch.start:
            parts.insert(0, get_output(call.select_rows(slice(branch.start))()))
        if separate and branch.stop < len(call.sample):
            parts.append(get_output(call.select_rows(slice(branch.stop, None))()))
        return RecordedForward(
            requirements, replace_output(result, torch.cat(parts)), leaf, rows, output, features
        )

    def get_denoiser_input(self, forward: RecordedForward, x: Tensor) -> DenoiserInput:
        """Relate the denoiser's input to the sample `x`, of which it must be a multiple."""
        denoiser_input = self.layout.to_grid(forward.leaf.detach())[forward.rows]
        scale = (denoiser_input * x).sum() / x.square().sum()
        if not self._is_input_checked and (denoiser_input - scale * x).norm() > 0.05 * denoiser_input.norm():
            raise ModelError(
                "The denoiser's input is not a multiple of the scheduler's sample. Use kind=\"lora\"."
            )
        self._is_input_checked = True
        return DenoiserInput(
            forward.leaf, lambda gradient: scale * self.layout.to_grid(gradient)[forward.rows]
        )
