"""Runs calibration's trials. All use the same seeds, prompts and targets, so that they compare in pairs."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..config import Guidance, Recipe, Sampling, Solver
from ..contracts.task import compute_loss
from ..experts.calibration_record import Calibration
from ..experts.expert_collection import Experts
from ..files.cache import SAMPLE_STRIDE
from ..guidance.guide import Guide, ResolvedGuide
from ..guidance.guided_denoiser import GuidedDenoiser
from ..noise import create_generator
from ..sampling.runner import Batch, create_runner
from ..sampling.timestep_spacing import resolve_solver
from .drift import FeatureExtractor, compute_drift
from .labels import Labels

MAX_CANDIDATE_IMAGES = 1024
"""The number of dataset images among which one is matched to each target."""


@dataclass(frozen=True)
class TrialResult:
    losses: Tensor
    """(images,): the guidance loss of the teacher's output."""
    drift: float
    drift_error: float


class TrialRunner:
    """Samples with `experts` and the guidance `settings`, on the prior and dataset of `labels`."""

    def __init__(self, experts: Experts, labels: Labels, settings: Guidance) -> None:
        self.experts, self.labels, self.builder, self.settings = experts, labels, labels.builder, settings
        search, data = experts.recipe.search, experts.recipe.data
        self.image_count = search.images
        self.prompts = [
            self.builder.prompts[index * SAMPLE_STRIDE % len(self.builder.prompts)]
            for index in range(self.image_count)
        ]
        self.extract_features = FeatureExtractor(self.builder)
        # `recipe.sampling` is not used, so that changing it does not invalidate the cached result.
        sampling = Sampling(steps=search.steps, size=data.size, cfg=data.cfg, batch_size=data.batch_size)
        recipe = resolve_solver(
            Recipe(sampling=sampling), "sampling", self.builder.prior, self.builder.hardware
        )
        self.solver: Solver = recipe.sampling

    @cached_property
    def guide(self) -> ResolvedGuide:
        """Targets are the task's `trial_targets`, or else the first labels of the dataset."""
        experts, schedule = self.experts, self.builder.prior.schedule
        targets = experts.task.trial_targets(self.image_count)
        guide = Guide(experts, targets, guidance=self.settings.model_dump())
        if targets is not None:
            return ResolvedGuide.from_guide(guide, 0, self.builder.image_size, schedule)
        labels = list(self._read_labels(self.image_count))
        return ResolvedGuide(
            guide, "the calibration guide", experts.teacher, labels, None, schedule, guide.resolve_settings()
        )

    @cached_property
    def targets(self) -> Tensor:
        return self.guide.get_targets(range(self.image_count))

    def compute_loss_matrix(self, outputs: Tensor) -> Tensor:
        """Return the guidance loss of each of `outputs` for each target, shaped (targets, outputs)."""
        targets = (target.to(outputs.device).expand(len(outputs), *target.shape) for target in self.targets)
        return torch.stack([self.guide.compute_loss(outputs, target) for target in targets])

    def has_guided_step(self, calibration: Calibration) -> bool:
        levels = create_runner(self.builder.prior, self.solver, self.builder.hardware).levels
        return any(map(self.guide.with_calibration(calibration).is_active_at, levels))

    @cached_property
    def unguided(self) -> tuple[Tensor, Tensor]:
        """The losses and features of unguided samples."""
        if self.builder.runner.has_own_scheduler:
            return self._sample_images(self.solver, None)
        # Late stochastic steps and a damped second-order term both narrow the prior's distribution.
        faithful = {"deterministic_from_log_snr": self.solver.focus, "extrapolation": 1.0}
        return self._sample_images(self.solver.model_copy(update=faithful), None)

    def run_trial(self, calibration: Calibration) -> TrialResult:
        """Sample with the settings of `calibration`, and compare with the unguided samples."""
        solver = self.solver.model_copy(update={"deterministic_from_log_snr": None})
        guide = self.guide.with_calibration(calibration) if self.has_guided_step(calibration) else None
        losses, features = self._sample_images(calibration.apply_to_solver(solver), guide)
        return TrialResult(losses, *compute_drift(features, self.unguided[1], self._expected_shifts))

    def _sample_images(self, solver: Solver, guide: ResolvedGuide | None) -> tuple[Tensor, Tensor]:
        builder = self.builder
        runner, batches = create_runner(builder.prior, solver, builder.hardware), []
        for batch in torch.arange(self.image_count).split(builder.data.batch_size):
            indices = batch.tolist()
            denoiser = GuidedDenoiser.from_resolved(builder.prior, [guide], indices) if guide else None
            generators = [create_generator("trial", builder.seed, index) for index in indices]
            prompts = [self.prompts[index] for index in indices]
            batches.append(runner.generate_samples(Batch(generators, prompts, denoiser)))
        samples = torch.cat(batches)
        losses = compute_loss(
            self.experts.task, "guidance", self.labels.run_teacher(samples).cpu(), self.targets
        )
        return losses, self.extract_features(samples, self.prompts)

    def _read_labels(self, count: int) -> Tensor:
        shards = [shard for shard in self.labels.shards if shard.start < count]
        return torch.cat([self.labels.read_labels(shard) for shard in shards])[:count]

    @cached_property
    def _expected_shifts(self) -> Tensor:
        """How the features of dataset images that match the targets differ from those of random ones.

        Real images of a rare class or an extreme reward differ from the average too, which is not drift.
        """
        if self.guide.guide.target is None:  # the targets are a random sample of the labels
            return torch.zeros(())
        losses = self.compute_loss_matrix(self._read_labels(MAX_CANDIDATE_IMAGES))
        use_counts, matched = torch.zeros(losses.shape[1]), []
        for row in losses:
            matched.append(int(row.where(use_counts == use_counts.min(), torch.inf).argmin()))
            use_counts[matched[-1]] += 1
        shards = [shard for shard in self.labels.shards if shard.start < len(use_counts)]
        samples = torch.cat([self.labels.read_samples(shard) for shard in shards])
        random_indices = torch.arange(self.image_count) % len(samples)
        matched_features, random_features = (
            self.extract_features(samples[indices], self.prompts) for indices in (matched, random_indices)
        )
        return matched_features - random_features
