"""The judge's scores for each image of one run, and the estimates computed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..files import fingerprint, images
from ..guidance.guide import ResolvedGuide
from ..outputs.metadata import GRID_IMAGES
from ..outputs.result import Result
from ..sampling.scoring import PERMUTATION_COUNT, TeacherEvaluation, evaluate_outputs, get_score
from .distribution_metrics import FeatureExtractor
from .intervals import Estimate, estimate_by_jackknife, estimate_mean, estimate_paired_difference

THUMBNAIL_SIZE = 32
"""Without an extractor, diversity is measured on pixels, with the longest side limited to this size."""


def group_by_target(guide: ResolvedGuide, image_count: int) -> list[Tensor]:
    """Return the image indices for each distinct target, in order of first occurrence."""
    digests = [
        fingerprint.hash_tensors(guide.get_targets([i])) for i in range(min(image_count, len(guide.targets)))
    ]
    groups: dict[str, list[int]] = {}
    for index in range(image_count):
        groups.setdefault(digests[index % len(digests)], []).append(index)
    return [torch.tensor(indices) for indices in groups.values()]


def _evaluate_batch(
    guide: ResolvedGuide, outputs: Tensor, target_indices: Sequence[int], is_invalid: Tensor
) -> list[TeacherEvaluation]:
    evaluations = evaluate_outputs(guide.teacher.task, outputs, guide.get_targets(target_indices))
    return [e.as_failure() if invalid else e for e, invalid in zip(evaluations, is_invalid, strict=True)]


@dataclass(frozen=True)
class ImageScores:
    """The scores of one run. Tensors have one row per image, with NaN for what the task does not measure."""

    loss: Tensor
    agreement: Tensor
    satisfied: Tensor
    is_invalid: Tensor
    """Whether the safety checker blanked the image, or the judge's output is not finite."""
    permutation_baseline: Tensor
    """The image's mean score against the targets of other images."""
    features: list[Tensor]
    """The extractor's outputs, or flattened thumbnails."""
    previews: list[tuple[Tensor, Tensor]]
    """The images shown in the grid, each with the judge's output."""

    @classmethod
    def from_result(
        cls, result: Result, guide: ResolvedGuide, extractor: FeatureExtractor | None
    ) -> "ImageScores":
        """Score the images of `result` with `guide.teacher`, which is the judge."""
        count = len(result)
        is_blanked = torch.tensor([bool(row.get("blanked")) for row in result.metadata])
        generator = torch.Generator().manual_seed(0)
        rows, invalid_flags, baselines, features, previews = [], [], [], [], []
        for indices, rgb in result.chunks():
            rgb = images.quantize_to_uint8(rgb) / 255  # the values of the saved files
            outputs = guide.teacher.predict_resized(rgb)
            is_invalid = is_blanked[indices.start : indices.stop] | ~outputs.isfinite().flatten(1).all(1)
            invalid_flags.append(is_invalid)
            for evaluation in _evaluate_batch(guide, outputs, indices, is_invalid):
                values = (evaluation.loss, evaluation.agreement, evaluation.satisfied)
                rows.append([torch.nan if value is None else value for value in values])
            offsets = torch.randint(1, count, (PERMUTATION_COUNT, len(rgb)), generator=generator)
            permuted_scores = [
                list(map(get_score, _evaluate_batch(guide, outputs, other_indices, is_invalid)))
                for other_indices in ((torch.tensor(indices) + offsets) % count).tolist()
            ]
            baselines.append(torch.tensor(permuted_scores).nanmean(0))
            thumbnails = images.resize_batch(rgb, images.limit_longest_side(rgb.shape[2:], THUMBNAIL_SIZE))
            features.append(extractor(rgb) if extractor else [thumbnails.flatten(1)])
            if indices.start == 0:
                previews = list(zip(rgb[:GRID_IMAGES], outputs[:GRID_IMAGES], strict=True))
        loss, agreement, satisfied = torch.tensor(rows, dtype=torch.float32).T
        all_features = [torch.cat(chunks) for chunks in zip(*features, strict=True)]
        return cls(
            loss, agreement, satisfied, torch.cat(invalid_flags), torch.cat(baselines), all_features, previews
        )

    @property
    def score(self) -> Tensor:
        """The task's metric, or the loss if it has none."""
        return self.loss if self.agreement.isnan().all() else self.agreement

    def compute_estimates(
        self, unguided: "ImageScores", groups: Sequence[Tensor]
    ) -> dict[str, Estimate | None]:
        """Aggregate the scores of some images.

        Args:
            unguided: The scores of the unguided run with the same seed.
            groups: The indices of the images to include, grouped by target.

        Returns:
            The estimates, by their names in report.json. None marks one that cannot be computed.
        """
        indices = torch.cat(list(groups))
        baseline = (self.permutation_baseline if len(groups) > 1 else unguided.score)[indices]
        estimates = {
            name: estimate_mean(getattr(self, name)[indices]) for name in ("loss", "agreement", "satisfied")
        }
        if self.is_invalid.any():
            estimates["invalid"] = estimate_mean(self.is_invalid[indices].float())
        estimates["chance"] = estimate_mean(baseline)
        if self is not unguided:
            estimates["margin"] = estimate_paired_difference(self.score[indices], baseline)
            estimates["change"] = estimate_paired_difference(self.score[indices], unguided.score[indices])
        diversity_groups = groups if len(groups) <= len(indices) / 2 else [indices]
        estimates["variety"] = estimate_diversity(self.features[0], unguided.features[0], diversity_groups)
        return estimates


def score_images(
    result: Result, guides: Sequence[ResolvedGuide], extractor: FeatureExtractor | None
) -> list[ImageScores]:
    """Score the images of `result` with each guide's judge. The features are extracted only once."""
    first = ImageScores.from_result(result, guides[0], extractor)
    others = [ImageScores.from_result(result, guide, None) for guide in guides[1:]]
    return [first, *(replace(scores, features=first.features) for scores in others)]


def estimate_joint_satisfaction(scores: Sequence[ImageScores]) -> Estimate | None:
    """Estimate the fraction of images that satisfy all guides with a threshold, or None if none has one."""
    columns = [guide.satisfied for guide in scores if not guide.satisfied.isnan().all()]
    if not columns:
        return None
    is_invalid = torch.stack([guide.is_invalid for guide in scores]).any(0)
    return estimate_mean(((torch.stack(columns) == 1).all(0) & ~is_invalid).float())


def _sum_squared_deviations(features: Tensor, groups: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the within-group sum of squares, and its leave-one-out replicates."""
    squares = [(features[group] - features[group].mean(0)).square().sum(1).double() for group in groups]
    total = torch.cat(squares).sum()
    return total, total - torch.cat([values * len(values) / max(len(values) - 1, 1) for values in squares])


def estimate_diversity(features: Tensor, unguided: Tensor, groups: Sequence[Tensor]) -> Estimate | None:
    """Estimate the RMS distance between images with the same target, relative to unguided images.

    Args:
        features: (n, width) features of the guided images.
        unguided: (n, width) features of the unguided images with the same seeds.
        groups: Image indices, grouped by target.

    Returns:
        The ratio, or None if the unguided images do not vary within groups.
    """
    total, replicates = _sum_squared_deviations(features, groups)
    unguided_total, unguided_replicates = _sum_squared_deviations(unguided, groups)
    if not unguided_total > 0:
        return None
    ratio = float((total / unguided_total).sqrt())
    if sum(len(group) - 1 for group in groups) < 2:
        return Estimate(ratio)
    return estimate_by_jackknife(ratio, (replicates.clamp_min(0) / unguided_replicates).sqrt(), minimum=0)
