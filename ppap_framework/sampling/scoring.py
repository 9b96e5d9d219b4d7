"""Evaluating finished images with the teachers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from ..contracts.task import GuidanceTask, compute_loss, describe_task
from ..errors import PluginError
from ..files import images
from ..guidance.guide import ResolvedGuide

PERMUTATION_COUNT = 16
"""The number of other images' targets that each image is scored against for the permutation baseline."""


@dataclass(frozen=True)
class TeacherEvaluation:
    """One teacher's result on one image."""

    output: Tensor
    loss: float
    agreement: float | None
    """The task's metric, or None if it has none."""
    satisfied: bool | None
    """Whether the target is met, or None if the task has no threshold."""
    is_finite: bool = True
    """Whether `output` is finite."""

    def as_failure(self) -> "TeacherEvaluation":
        """Return the evaluation of an unusable image: unsatisfied, with no loss and a metric of 0."""
        agreement = None if self.agreement is None else 0.0
        satisfied = None if self.satisfied is None else False
        return replace(self, loss=math.nan, agreement=agreement, satisfied=satisfied)


@dataclass(frozen=True)
class GeneratedImage:
    """One attempt at an image."""

    index: int
    attempt: int
    rgb: Tensor
    """(3, H, W) in [0, 1], on the CPU."""
    evaluations: Sequence[TeacherEvaluation] = ()
    """One for each guide, once the image has been evaluated."""
    is_blanked: bool = False
    """Whether the pipeline's safety checker replaced the image."""

    @property
    def is_satisfied(self) -> bool:
        """Whether it was evaluated and meets the target of every guide."""
        return bool(self.evaluations) and all(evaluation.satisfied for evaluation in self.evaluations)


@dataclass(frozen=True)
class Metric:
    """The mean of a task's metric over the images, by the teacher."""

    name: str
    value: float
    chance: float | None
    """The baseline value. None if all images share a target and unguided images were not requested."""
    against: str | None
    """What the baseline was measured on."""
    guide: str | None = None
    """The name of the guide, if the run has several."""
    satisfied: float | None = None
    """The fraction of images that satisfy this guide. None if its task has no threshold."""
    joint_satisfied: float | None = None
    """The fraction of images that satisfy every guide that has a threshold."""

    def __str__(self) -> str:
        text = f"{self.name} {self.value:.2f}"
        if self.chance is not None:
            text += f", baseline {self.chance:.2f} ({self.against})"
        if self.guide is None:
            return text
        return f"{self.guide}: {text}" + (
            "" if self.satisfied is None else f", satisfied {self.satisfied:.2f}"
        )


def call_task_metric(task: GuidanceTask, method: str, outputs: Tensor, targets: Tensor) -> list:
    """Call `task.agreement` or `task.satisfied`, and return one Python value or None for each image."""
    values = getattr(task, method)(outputs, targets)
    if values is None:
        return [None] * len(outputs)
    if not isinstance(values, Tensor) or values.shape != outputs.shape[:1]:
        raise PluginError(f"{describe_task(task)} must return None or one value an image from `{method}`.")
    return (values.bool() if method == "satisfied" else values.float()).tolist()


def evaluate_outputs(task: GuidanceTask, outputs: Tensor, targets: Tensor) -> list[TeacherEvaluation]:
    """Compare a batch of teacher outputs with their targets. A non-finite output is a failure."""
    evaluations = map(
        TeacherEvaluation,
        outputs,
        compute_loss(task, "guidance", outputs, targets).tolist(),
        call_task_metric(task, "agreement", outputs, targets),
        call_task_metric(task, "satisfied", outputs, targets),
        outputs.isfinite().flatten(1).all(1).tolist(),
    )
    return [evaluation if evaluation.is_finite else evaluation.as_failure() for evaluation in evaluations]


def evaluate_images(guides: Sequence[ResolvedGuide], batch: Sequence[GeneratedImage]) -> list[GeneratedImage]:
    """Add each guide's evaluation to the images. The teachers get the 8-bit values that a file would hold."""
    if not guides or all(image.evaluations for image in batch):
        return list(batch)
    rgb = images.quantize_to_uint8(torch.stack([image.rgb for image in batch])) / 255
    indices = [image.index for image in batch]
    evaluations_by_guide = [
        evaluate_outputs(guide.teacher.task, guide.teacher.predict_resized(rgb), guide.get_targets(indices))
        for guide in guides
    ]
    return [
        replace(image, evaluations=[e.as_failure() for e in evaluations] if image.is_blanked else evaluations)
        for image, *evaluations in zip(batch, *evaluations_by_guide, strict=True)
    ]


def get_score(evaluation: TeacherEvaluation) -> float:
    """Return the task's metric, or the loss if it has none."""
    return evaluation.loss if evaluation.agreement is None else evaluation.agreement


def compute_mean_score(task: GuidanceTask, outputs: Tensor, targets: Tensor) -> float:
    """Return the mean of `get_score` over a batch of teacher outputs."""
    scores = [get_score(evaluation) for evaluation in evaluate_outputs(task, outputs, targets)]
    return float(torch.tensor(scores).nanmean())


def compute_permutation_baseline(task: GuidanceTask, outputs: Tensor, targets: Tensor) -> float:
    """Return the mean score of outputs, given in random order, against the targets of other images."""
    offsets = range(1, min(len(outputs), PERMUTATION_COUNT + 1))
    return fmean(compute_mean_score(task, outputs, targets.roll(offset, 0)) for offset in offsets)
