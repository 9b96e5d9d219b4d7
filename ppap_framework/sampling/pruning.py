"""Stopping an attempt early when the experts predict that it will not beat the best one so far."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..contracts.expert import NoisySample
from ..contracts.prior import Prediction
from ..experts.expert_collection import Experts
from ..guidance.guide import ResolvedGuide
from ..guidance.guided_denoiser import GuidedDenoiser
from ..guidance.step import DenoiserOutput
from ..noise import Level
from ..patching import intercept_method
from ..priors.activations import ForwardRequirements
from .sampler import Sampler
from .scoring import call_task_metric

MIN_PROGRESS, MAX_PROGRESS = 0.4, 0.75
"""When to prune, as a fraction of steps. Earlier, guidance can still change an image; later saves little."""
MAX_PRUNING_LOSS_RATIO = 0.5
"""An expert is used for pruning if its validation loss is at most this fraction of the baseline loss."""


class BatchPruned(Exception):
    """Restarting the remaining attempts as a smaller batch costs less than finishing this batch."""


def _is_reliable(experts: Experts, level: Level) -> bool:
    index = experts.ranges.find_expert_index(level.log_snr)
    if index is None or index >= len(experts.scores):
        return False
    loss, baseline_loss = experts.scores[index].loss, experts.scores[index].chance_loss
    return (
        loss is not None and baseline_loss is not None and 0 <= loss <= MAX_PRUNING_LOSS_RATIO * baseline_loss
    )


def find_pruning_level(guides: Sequence[ResolvedGuide], levels: Sequence[Level]) -> Level | None:
    """Return the first eligible level at which the experts of every guide are reliable."""
    eligible = levels[math.ceil(MIN_PROGRESS * len(levels)) : math.ceil(MAX_PROGRESS * len(levels))]
    return next(
        (level for level in eligible if all(_is_reliable(g.guide.experts, level) for g in guides)), None
    )


class CandidatePruner:
    """A step callback that guides a batch, and at one level predicts the final loss of each attempt.

    Args:
        sampler: Generates the batch.
        guides: The guides of the run.
        indices: The image index of each row.
        thresholds: For each row, the predicted loss above which it is pruned. None for first attempts.
    """

    def __init__(
        self,
        sampler: Sampler,
        guides: Sequence[ResolvedGuide],
        indices: Sequence[int],
        thresholds: Sequence[float] | None,
    ) -> None:
        self.sampler = sampler
        self.guides = guides
        self.indices = indices
        self.thresholds = thresholds
        self.predicted_losses = [math.inf] * len(indices)
        self.active_rows = list(range(len(indices)))
        self._denoiser = GuidedDenoiser.from_resolved(sampler.prior, guides, indices)
        self._pending_level = find_pruning_level(guides, sampler.runner.levels)

    def _get_due_level(self, level: Level) -> Level | None:
        pending = self._pending_level
        return pending if pending and level.log_snr > pending.log_snr - 1e-3 else None

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements | None:
        requirements = self._denoiser.get_requirements(step, level)
        if not (due_level := self._get_due_level(level)):
            return requirements
        requirements = requirements or ForwardRequirements()
        taps = [
            tap for guide in self.guides for tap in guide.guide.experts.get_expert(due_level.log_snr).taps
        ]
        return replace(requirements, taps=tuple(dict.fromkeys((*requirements.taps, *taps))))

    def compute_update(self, output: DenoiserOutput) -> Tensor:
        update = self._denoiser.compute_update(output)
        if due_level := self._get_due_level(output.level):
            self._pending_level = None
            self._prune_rows(output, due_level)
        return update

    def finish_batch(self) -> None:
        if self.thresholds is None:
            self._denoiser.finish_batch()
        else:  # a small batch of repeated attempts may have a zero gradient by chance
            self._denoiser.check_finite()

    @torch.no_grad()
    def _prune_rows(self, output: DenoiserOutput, expert_level: Level) -> None:
        x = output.x
        log_snr = x.new_full(x.shape[:1], output.level.log_snr)
        losses, is_satisfied = x.new_zeros(len(x)), [True] * len(x)
        for guide in self.guides:
            sample = NoisySample(
                x, log_snr, guide.teacher.image_size, self.sampler.prior.decode, output.x0, output.features
            )
            prediction = guide.guide.experts.get_expert(expert_level.log_snr)(sample)
            targets = guide.get_targets(self.indices).to(x.device)
            losses += guide.compute_loss(prediction, targets)
            flags = call_task_metric(guide.teacher.task, "satisfied", prediction, targets)
            is_satisfied = [bool(a and b) for a, b in zip(is_satisfied, flags, strict=True)]
        self.predicted_losses = losses.tolist()
        if self.thresholds is None:
            return
        self.active_rows = [
            row
            for row in self.active_rows
            if is_satisfied[row] or self.predicted_losses[row] <= self.thresholds[row]
        ]
        runner = self.sampler.runner
        remaining_fraction = 1 - (output.step + 1) / len(runner.levels)
        should_restart = runner.has_own_scheduler and len(self.active_rows) < remaining_fraction * len(x)
        if should_restart or not self.active_rows:
            raise BatchPruned

    @property
    def _has_pruned(self) -> bool:
        return len(self.active_rows) < len(self.indices)

    def _expand_rows(self, values: Tensor | None) -> Any:
        """Restore the batch size, for which the solver and rules hold state. Pruned rows get dummy values."""
        if values is None or not self._has_pruned:
            return values
        filler = values[:1].detach().expand(len(self.indices), *values.shape[1:])
        return filler.index_copy(0, torch.tensor(self.active_rows, device=values.device), values)

    @contextmanager
    def skip_pruned_samples(self) -> Iterator[None]:
        """Run the denoiser on the active rows only. A pipeline's batch cannot shrink."""
        prior = self.sampler.prior
        if self.sampler.runner.has_own_scheduler or self.thresholds is None:
            yield
            return
        get_active_condition: Callable[[], Any]

        def record_condition(condition: Callable[..., Any], prompts: Sequence[str], *args: Any) -> Any:
            nonlocal get_active_condition
            get_active_condition = cache(
                torch.no_grad()(lambda: condition([prompts[row] for row in self.active_rows], *args))
            )
            return condition(prompts, *args)

        def predict_active_rows(
            predict: Callable[..., Prediction], x: Tensor, level: Level, condition: Any
        ) -> Prediction:
            if not self._has_pruned:
                return predict(x, level, condition)
            prediction = predict(x[self.active_rows], level, get_active_condition())
            return Prediction(self._expand_rows(prediction.x0), self._expand_rows(prediction.variance))

        def map_active_rows(
            feature_map: Callable[..., Tensor | None], output: Any, x: Tensor
        ) -> Tensor | None:
            return self._expand_rows(feature_map(output, x[self.active_rows] if self._has_pruned else x))

        with (
            intercept_method(prior, "condition", record_condition),
            intercept_method(prior, "predict", predict_active_rows),
            intercept_method(prior, "feature_map", map_active_rows),
        ):
            yield
