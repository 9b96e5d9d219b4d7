"""The part of an evaluation that belongs to one guide: its judge, its targets and its scores."""

from dataclasses import replace
from typing import Any

import torch

from ..contracts.targets import Photo
from ..files.paths import collapse_home, escape_surrogates
from ..guidance.guide import Guide, ResolvedGuide
from ..outputs.result import Result
from . import report
from .judge import identify_model, load_judge
from .scoring import group_by_target

MAX_CALIBRATION_IMAGES = 1024


class GuideEvaluator:
    """Construction loads the judge, and checks that it can read the guide's targets.

    Args:
        guide: The guide, with a placeholder target if `uses_generated_targets`.
        index: Its position among the guides.
        planned: The same guide, resolved for the prior.
        judge: A backbone or its reference, or None for the teacher.
        image_count: The number of images per strength.
        uses_generated_targets: Whether the unguided images become the targets.
    """

    def __init__(
        self,
        guide: Guide,
        index: int,
        planned: ResolvedGuide,
        judge: Any,
        image_count: int,
        uses_generated_targets: bool,
    ) -> None:
        self.guide, self.index, self.image_count = guide, index, image_count
        self._schedule, self._judge_source = planned.schedule, judge
        self._uses_generated_targets = uses_generated_targets
        self.judge = load_judge(guide.experts, judge).with_image_size(planned.teacher.image_size)
        self._resolve_targets()

    def _resolve_targets(self) -> None:
        size = self.judge.image_size
        self.resolved = ResolvedGuide.from_guide(self.guide, self.index, size, self._schedule, self.judge)
        self.groups = group_by_target(self.resolved, self.image_count)

    def identify_judge(self, probe: torch.Tensor) -> str | None:
        """Return a digest of the judge from (batch, 3, H, W) `probe` images, or None for the teacher."""
        if self._judge_source is None:
            return None
        return identify_model(self.judge.backbone, self.judge.predict_resized(probe))

    def use_unguided_images(self, unguided: Result) -> None:
        """Calibrate an independent judge on the unguided images, and take missing targets from them."""
        if self._uses_generated_targets:
            targets = [Photo(unguided.images[index - 1]) for index in range(self.image_count)]
            self.guide = replace(self.guide, target=targets)
        if self._judge_source is not None:
            outputs = self.judge.predict_resized(unguided.images[:MAX_CALIBRATION_IMAGES])
            if (offset := self.judge.task.calibrate(outputs)) is not None:
                self.judge.offset = offset
        if self._uses_generated_targets or self._judge_source is not None:
            self._resolve_targets()

    def describe_scoring(self) -> dict[str, Any]:
        """Return the entries of report.json that name the task, the metric and the judge."""
        task, judge_name = self.guide.experts.task, "the teacher"
        if self._judge_source is not None:
            judge_name = self.judge.backbone.reference or type(self._judge_source).__name__
        judge_name = escape_surrogates(collapse_home(judge_name))
        metric = "loss" if self.guide.loss else type(task).metric
        return {"task": task.name, "metric": metric, "judge": judge_name}

    def describe_experts(self) -> dict[str, Any]:
        """Return the entries of report.json for the baseline, the validation scores and the calibration."""
        manifest = self.guide.experts.manifest
        return {
            "chance": "other images' targets" if len(self.groups) > 1 else "unguided images",
            "experts": [score.model_dump() for score in manifest.scores],
            "calibration": manifest.calibration and manifest.calibration.model_dump(mode="json"),
        }

    def list_target_labels(self) -> list[str]:
        """Return a short label for each member of `groups`."""
        labels = (report.describe_target(self.resolved, int(group[0])) for group in self.groups)
        return [escape_surrogates(label) for label in labels]
