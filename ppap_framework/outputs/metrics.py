"""The metric of each guide on the images of a result, and its baseline."""

import math

import torch

from ..files import images
from ..sampling.scoring import Metric, compute_mean_score, compute_permutation_baseline
from .image_collection import ImageCollection
from .metadata import get_column_suffix, select_baseline_positions


def compute_metrics(result: ImageCollection, unguided: bool) -> list[Metric]:
    """Return one metric for each guide. The arguments and the result are as in `Result.metrics`."""
    guides, summary = result.run.resolved, result.summary
    if not (result.run.can_evaluate and len(result)):
        return []

    def compute_rate(count: int | None) -> float | None:
        return None if count is None else count / len(result)

    metrics = []
    for guide_index, guide in enumerate(guides):
        suffix = get_column_suffix(guide_index)
        has_agreement = f"agreement{suffix}" in result.annotations[result.indices[0]]
        column = ("agreement" if has_agreement else "loss") + suffix
        scores = [result.annotations[index].get(column) for index in result.indices]
        finite_scores = [score for score in scores if score is not None]
        baseline, baseline_source = _compute_baseline(result, guide_index, unguided)
        metric = Metric(
            name=type(guide.teacher.task).metric if has_agreement else "loss",
            value=math.fsum(finite_scores) / len(finite_scores) if finite_scores else math.nan,
            chance=baseline,
            against=baseline_source,
            guide=guide.name if len(guides) > 1 else None,
            satisfied=compute_rate(summary.satisfied[guide.name]),
            joint_satisfied=compute_rate(summary.jointly_satisfied),
        )
        metrics.append(metric)
    return metrics


def _compute_baseline(
    result: ImageCollection, guide_index: int, unguided: bool
) -> tuple[float | None, str | None]:
    """Return the baseline and its source: permuted targets if they differ, or unguided images."""
    guide = result.run.resolved[guide_index]
    task, positions = guide.teacher.task, select_baseline_positions(len(result))
    indices = [result.indices[position] for position in positions]
    targets = guide.get_targets(indices)
    if not targets.allclose(targets[:1], equal_nan=True):
        outputs = torch.stack(
            [evaluation.output for evaluation in result.get_evaluations(positions, guide_index)]
        )
        is_blanked = [result.annotations[index]["blanked"] for index in indices]
        outputs[torch.tensor(is_blanked)] = math.nan  # A non-finite output is scored as a failure.
        return compute_permutation_baseline(task, outputs, targets), "other images' targets"
    if not unguided:
        return None, None
    outputs = guide.teacher.predict_resized(images.quantize_to_uint8(result.unguided_images) / 255)
    return compute_mean_score(task, outputs, guide.get_targets(indices[:1] * len(outputs))), "unguided images"
