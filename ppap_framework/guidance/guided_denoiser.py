"""The guided denoiser. For each active guide, one step computes

    loss = guidance_loss(expert(x, features), target)
    x0 += strength * rule(-d loss / d x)

`step.py` has the forward and backward pass of the denoiser.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..contracts.expert import Expert, NoisySample
from ..contracts.prior import BasePrior, Prior
from ..contracts.rule import UNIT_LOSS_SCALE, Push, Rule, rms
from ..contracts.teacher import Teacher
from ..errors import InputError, NumericalError, PluginError
from ..files.images import Size
from ..hardware import Hardware, isolate_autograd_state
from ..models import loading
from ..noise import MAX_LOG_SNR, Level
from ..patching import use_eval_mode
from ..priors.activations import ForwardRequirements
from ..registry import describe_plugin
from .budget import combine_updates
from .guide import Guide, ResolvedGuide
from .step import DenoiserOutput, DenoisingStep


@dataclass
class _GuideState:
    """One guide during one batch. The flags stay on the device, so that a step never waits for it."""

    guide: ResolvedGuide
    indices: Sequence[int]
    """The index of each image in its run."""
    targets: Tensor
    rule: Rule
    is_finite: dict[int, Tensor] = field(default_factory=dict)
    """By step: whether the loss and the gradient were finite."""
    had_effect: list[Tensor] = field(default_factory=list)
    """For each active step: whether the gradient was nonzero, or the loss was already zero."""

    def get_strength(self, level: Level) -> float | Tensor:
        strengths = self.guide.get_strengths(level)
        if len(strengths) == 1:
            return strengths[0]
        per_image = torch.tensor([strengths[index % len(strengths)] for index in self.indices])
        return per_image.view(-1, 1, 1, 1).to(self.targets.device, non_blocking=True)

    def normalize_loss(self, loss: Tensor) -> Tensor:
        """Return the loss in standard deviations if its minimum is known to be 0, and otherwise 1."""
        settings = self.guide.settings
        if settings.scale is None or settings.max_polyak_ratio is None:
            return torch.ones_like(loss)
        return loss * settings.scale / UNIT_LOSS_SCALE


class GuidedDenoiser:
    """A denoiser whose prediction of x0 is guided, for use in your own sampler.

    `denoiser(x, log_snr)` takes noisy samples `x = alpha * x0 + sigma * noise`, where
    `alpha**2 = sigmoid(log_snr)` and `sigma**2 = sigmoid(-log_snr)`, and returns the guided prediction of x0.
    For a loop over a pipeline's `unet` or `transformer`, use `ppap.guided`.

    Args:
        prior: A `ppap.Prior` or `ppap.Denoiser`, or a `DDPMPipeline` or `DDIMPipeline`, or its reference.
        guides: One guide or several. Each has one target, or one for each image of a batch.
        prompt: For a conditional prior: one prompt, or one for each image of a batch.
        cfg: The classifier-free guidance scale, if not the prior's own.
    """

    def __init__(
        self,
        prior: Any,
        guides: Guide | Sequence[Guide],
        *,
        prompt: str | Sequence[str] = "",
        cfg: float | None = None,
    ) -> None:
        self.guides = list(guides) if isinstance(guides, Sequence) else [guides]
        if any(not isinstance(guide, Guide) or not guide.has_objective for guide in self.guides):
            raise InputError(
                "Each guide must be a ppap.Guide(experts, target) or ppap.Guide(experts, loss=...)."
            )
        self.prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        self.cfg = cfg
        self._resolved: dict[Size, Sequence[ResolvedGuide]] = {}
        self._states: list[_GuideState] = []
        self.reset()
        with isolate_autograd_state():
            self.prior: BasePrior = loading.load_prior(prior)
            if self.prior is not prior and self.prior.movable:
                loading.prepare_prior(self.prior, "auto", "auto")
            loading.check_prompts(self.prior, self.prompts)
            for guide in self.guides:
                guide.experts.require_compatible(self.prior)
                self._resolve_guides(guide.experts.manifest.space.image_size)  # fail now on a bad target

    @classmethod
    def from_resolved(
        cls, prior: BasePrior, guides: Sequence[ResolvedGuide], indices: Sequence[int]
    ) -> "GuidedDenoiser":
        """Return the step callback for the images with these indices, in a run that is already validated."""
        denoiser = cls(prior, [])
        denoiser._bind_guides(guides, indices, prior.device)
        return denoiser

    @property
    def needs_decoder(self) -> bool:
        """Whether an expert or teacher feedback calls `prior.decode` in a guided step."""
        guides = [guide for resolved in self._resolved.values() for guide in resolved]
        return any(guide.guide.experts.kind.decodes or guide.settings.feedback for guide in guides)

    def __call__(self, x: Tensor, log_snr: float | Tensor) -> Tensor:
        """Predict the guided x0.

        Args:
            x: Noisy samples, (batch, C, H, W), on the prior's device.
            log_snr: `log(alpha**2 / sigma**2)`, as a float or shaped (batch,).

        Returns:
            (batch, C, H, W), in the dtype of `x`, without an autograd graph.
        """
        prior = self.prior
        if not isinstance(prior, Prior):
            raise InputError(
                "Only a pipeline's own code can condition its denoiser. Run your loop over pipe.unet or "
                "pipe.transformer inside `with ppap.guided(pipe, guide, scheduler=...)`."
            )
        if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[1] != prior.shape[0]:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"x: expected a tensor shaped (batch, {prior.shape[0]}, H, W), but got {found}.")
        rows_by_level = _group_rows_by_level(log_snr, len(x))
        with torch.inference_mode(False), torch.no_grad(), use_eval_mode(prior.networks()):
            samples = x.to(torch.float32, copy=True)
            x0 = torch.empty_like(samples)
            for level, rows in rows_by_level.items():
                x0[rows] = self._denoise_rows(prior, samples, rows, level)
        return x0.to(x.dtype)

    def reset(self) -> None:
        """Discard the state that a rule such as momentum keeps between steps.

        This is automatic when the batch changes shape, when `log_snr` returns to that of the first step, and
        in each call whose images have different log SNRs.
        """
        self._step: DenoisingStep | None = None
        self._batch_key: object = None
        self._first_log_snr = self._last_log_snr = -math.inf

    def _denoise_rows(self, prior: Prior, x: Tensor, rows: list[int], level: Level) -> Tensor:
        batch_key = (x.shape, x.device, rows)
        has_restarted = level.log_snr <= self._first_log_snr < self._last_log_snr
        if self._step is None or batch_key != self._batch_key or has_restarted:
            if len(self.prompts) not in (1, len(x)):
                raise InputError(f"There are {len(self.prompts)} prompts for {len(x)} images.")
            self.start_batch(x, rows)
            prompts = [self.prompts[row % len(self.prompts)] for row in rows]
            size = (x.shape[2] * prior.downscale, x.shape[3] * prior.downscale)
            condition = prior.condition(prompts, prior.cfg if self.cfg is None else self.cfg, size)
            self._step = DenoisingStep(prior, condition, None, self)
            self._batch_key, self._first_log_snr = batch_key, level.log_snr
        self._last_log_snr = level.log_snr
        prediction, update = self._step(x[rows], level)
        self.check_finite()
        return prediction.x0 if update is None else prediction.x0 + update

    # The solver loop and the pipeline hook call the `StepCallback` methods below: `get_requirements` before
    # the forward pass, `compute_update` after it, and `finish_batch` after the last step.

    @isolate_autograd_state()
    def start_batch(self, x: Tensor, rows: Sequence[int] | None = None) -> "GuidedDenoiser":
        """Move the experts to the device of `x`, (batch, C, H, W), and load the targets of its `rows`."""
        downscale = 1
        for guide in self.guides:
            experts = guide.experts
            downscale = experts.manifest.space.downscale
            if experts.kind.trains:
                experts.manifest.space.require_channels(x.shape[1])
            experts.move_to(Hardware.select_device(str(x.device), experts.recipe.precision))
        resolved = self._resolve_guides((x.shape[2] * downscale, x.shape[3] * downscale))
        for resolved_guide in resolved:
            resolved_guide.check_batch_size(len(x))
        self._bind_guides(resolved, rows or range(len(x)), x.device)
        return self

    def _resolve_guides(self, size: Size) -> Sequence[ResolvedGuide]:
        if size not in self._resolved:
            self._resolved[size] = [
                ResolvedGuide.from_guide(guide, index, size, self.prior.schedule)
                for index, guide in enumerate(self.guides)
            ]
        return self._resolved[size]

    def _bind_guides(
        self, guides: Sequence[ResolvedGuide], indices: Sequence[int], device: torch.device
    ) -> None:
        self._states = [
            _GuideState(
                replace(guide, mask=None if guide.mask is None else guide.mask.to(device)),
                indices,
                guide.get_targets(indices).to(device),
                loading.create_rule(guide.settings),
            )
            for guide in guides
        ]

    def _get_active_experts(self, level: Level) -> list[tuple[_GuideState, Expert]]:
        active = [state for state in self._states if state.guide.is_active_at(level)]
        return [(state, state.guide.guide.experts.get_expert(level.log_snr)) for state in active]

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements | None:
        experts = [expert for _, expert in self._get_active_experts(level)]
        if not experts:
            return None
        # A tap is a denoiser module whose output an expert reads. `through_prior` experts differentiate x0.
        taps = tuple(dict.fromkeys(tap for expert in experts for tap in expert.taps))
        output_gradient = any(expert.through_prior for expert in experts)
        return ForwardRequirements(taps, bool(taps) or output_gradient, output_gradient)

    @torch.no_grad()
    def compute_update(self, output: DenoiserOutput) -> Tensor:
        """Return the active guides' combined update to `output.x0`."""
        x, x0 = output.x.detach(), output.x0.detach()
        active = self._get_active_experts(output.level)
        updates, normalized_losses = [], []
        for state, expert in active:
            with torch.autocast(x.device.type, enabled=False):
                loss, gradient = self._compute_gradient(state, expert, output, state is not active[-1][0])
                loss = loss.view(-1, 1, 1, 1)
                update = state.rule.shift(Push(-gradient, output.level, x, x0, loss))
            if not isinstance(update, Tensor) or update.shape != x.shape:
                rule_name = describe_plugin("rules", state.guide.settings.rule)
                raise PluginError(f"{rule_name} must return a shift shaped like x.")
            is_finite = loss.isfinite().all() & gradient.isfinite().all()
            state.is_finite[output.step] = is_finite
            state.had_effect.append(gradient.any() | ~loss.any())
            strength = state.get_strength(output.level)
            updates.append(strength * update.where(is_finite, 0))
            # Weighting by strength makes a guide's share of the budget vanish as its strength does.
            normalized_losses.append((strength * state.normalize_loss(loss).where(is_finite, 0)).flatten())
        if len(updates) < 2:
            return updates[0] if updates else torch.zeros_like(x)
        return combine_updates(torch.stack(updates), torch.stack(normalized_losses))

    @torch.enable_grad()
    def _compute_gradient(
        self, state: _GuideState, expert: Expert, output: DenoiserOutput, retain_graph: bool
    ) -> tuple[Tensor, Tensor]:
        """Return a guide's loss, (batch,), and its gradient with respect to the noisy sample."""
        # The expert gets detached inputs, so that the denoiser's backward pass can be scaled separately.
        x = output.x.detach().requires_grad_()
        x0 = output.x0.detach().requires_grad_(expert.through_prior)
        features = {tap: output.features[tap].detach().requires_grad_() for tap in expert.taps}
        log_snr = x.new_full(x.shape[:1], output.level.log_snr)
        prediction = expert(
            NoisySample(x, log_snr, state.guide.teacher.image_size, self.prior.decode, x0, features)
        )
        if weight := state.guide.settings.feedback:  # the teacher's value, with the expert's Jacobian
            prediction = prediction + weight * (
                self._run_teacher(state.guide.teacher, x0) - prediction.detach()
            )
        loss = state.guide.compute_loss(prediction, state.targets)
        if not (loss.requires_grad and prediction.requires_grad):
            raise NumericalError(
                f"The loss of {state.guide.name} is detached from the image, so it cannot guide."
            )

        # Each image's gradient is scaled to unit norm, or a half-precision expert would round it to zero.
        (prediction_gradient,) = torch.autograd.grad(loss.sum(), prediction)
        norm = rms(prediction_gradient) * prediction_gradient[0].numel() ** 0.5
        inputs = [*features.values(), *([x0] if expert.through_prior else [])]
        gradient, *input_gradients = torch.autograd.grad(
            prediction, [x, *inputs], prediction_gradient / norm, materialize_grads=True
        )
        if inputs:
            denoiser_outputs = [*(output.features[tap] for tap in features), output.x0][: len(inputs)]
            gradient = gradient + output.backpropagate(denoiser_outputs, input_gradients, retain_graph)
        return loss.detach(), (gradient * norm.view(-1, 1, 1, 1)).detach()

    @torch.no_grad()
    def _run_teacher(self, teacher: Teacher, x0: Tensor) -> Tensor:
        chunks = x0.split(1 if self.prior.encoder else len(x0))
        return teacher(torch.cat([self.prior.decode(chunk) for chunk in chunks]).float().clamp(0, 1))

    def check_finite(self) -> None:
        """Raise `NumericalError` if a loss or gradient since the last check was not finite."""
        for state in self._states:
            flags, state.is_finite = state.is_finite, {}
            if flags and not torch.stack(list(flags.values())).all():
                step = next(step for step, is_finite in flags.items() if not is_finite)
                raise NumericalError(
                    f"The loss or gradient of {state.guide.name} is not finite at step {step + 1}. "
                    'Check its target, lower its strength, or set precision="fp32".'
                )

    def finish_batch(self) -> None:
        """Raise an error if a guide was not finite, or had no effect on the batch."""
        self.check_finite()
        for state in self._states:
            if state.guide.guide.is_enabled and not state.had_effect:
                raise state.guide.create_inactive_error()
            if state.had_effect and not torch.stack(state.had_effect).any():
                raise NumericalError(f"The gradient of {state.guide.name} was zero at every step.")


def _group_rows_by_level(log_snr: float | Tensor, batch_size: int) -> dict[Level, list[int]]:
    values = torch.as_tensor(log_snr, dtype=torch.float64, device="cpu").flatten()
    if len(values) not in (1, batch_size) or values.isnan().any():
        raise InputError(f"log_snr: expected one number or {batch_size}, but got {log_snr!r:.60}.")
    rows_by_level: dict[Level, list[int]] = {}
    for row, value in enumerate(values.clamp(-MAX_LOG_SNR, MAX_LOG_SNR - 1).expand(batch_size).tolist()):
        rows_by_level.setdefault(Level(value), []).append(row)
    return rows_by_level
