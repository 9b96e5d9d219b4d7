"""Guide toward a class."""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from ppap_framework import Backbone, GuidanceTask, ModelError, Not, Teacher
from ppap_framework.files.migrations import LEGACY_VOCABULARY

from ..classes import CIFAR10, Classes, ClassOptions, compute_balancing_offset
from ..scores import Scores
from . import targets

MAX_LOGIT_STD, MIN_TEMPERATURE = 2.5, 0.5
MIN_CONSTRAINED_LOGIT = 1.0
"""With several labels, a target logit nearer 0 than this need not be met."""


class Classifier(GuidanceTask):
    name = "classifier"
    metric = "accuracy"

    class Options(ClassOptions):
        temperature: PositiveFloat | None = None
        """Divides the teacher's logits in the transfer loss; the paper's is 0.25. Default: per image."""
        balance: bool | None = None
        """Bias the classes to equal frequency on the dataset. By default, only if `vocabulary` pools."""
        confidence: float = Field(default=0.75, gt=0, lt=1)
        """The teacher's probability of the target from which it counts as satisfied."""

    def default_backbone(self) -> str:
        return "timm:convnext_tiny.fb_in22k_ft_in1k"

    def prepare(self, backbone: Backbone, example: Any) -> None:
        if not isinstance(example, Tensor) or example.ndim not in (1, 2):
            raise ModelError(
                "The classifier task needs a backbone that gives scores shaped (batch, classes)."
            )
        self.scores = Scores(self.options, backbone, example)
        self.classes = Classes(self.options, backbone, self.scores)

    def read(self, output: Tensor) -> Tensor:
        return self.classes.pool_logits(self.scores.to_logits(output))

    def _apply_temperature(self, logits: Tensor) -> Tensor:
        """Limit the logits' standard deviation, which differs tenfold between models."""
        adaptive = (logits.std(1, correction=0, keepdim=True) / MAX_LOGIT_STD).clamp_min(MIN_TEMPERATURE)
        return logits / (self.options.temperature or adaptive)

    def calibrate(self, outputs: Tensor) -> Tensor | None:
        if self.classes.multi_label:
            return -outputs.median(0).values if self.options.balance else None
        is_balanced = self.options.balance
        if is_balanced is None:
            has_ten_classes = outputs.shape[1] == len(CIFAR10) and not self.options.groups
            is_legacy = self.options.vocabulary == LEGACY_VOCABULARY
            is_balanced = self.classes.vocabulary or (is_legacy and has_ten_classes)
        if not is_balanced:
            return None
        temperature = self.options.temperature or MIN_TEMPERATURE
        return compute_balancing_offset(outputs / temperature) * temperature

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        """KL(softmax(teacher / T) || softmax(expert)), or with several labels, the sum of each one's KL."""
        if self.classes.multi_label:
            return _compute_binary_kl(expert, teacher / (self.options.temperature or 1)).sum(1)
        reference = self._apply_temperature(teacher).log_softmax(1)
        return F.kl_div(expert.log_softmax(1), reference, reduction="none", log_target=True).sum(1)

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """KL(target || output), or for a `Not`, the negative log probability of the other classes."""
        if self.classes.multi_label:
            return _average_constrained_labels(_compute_binary_kl(output, target), target)
        log_probabilities, excluded = output.log_softmax(1), target.isneginf()
        exclusion_loss = -log_probabilities.masked_fill(excluded, -torch.inf).logsumexp(1)
        divergence = F.kl_div(log_probabilities, target.softmax(1), reduction="none").sum(1)
        return exclusion_loss.where(excluded.any(1), divergence)

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        """Convert a class name or index, a dict or `Not` of classes, or an image to (classes,) logits."""
        if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Not):
            return targets.build_exclusion_logits(value.names, self.classes)
        if isinstance(value, Mapping | Set):
            weights = value if isinstance(value, Mapping) else dict.fromkeys(value, 1)
            return targets.build_target_logits(weights, self.classes)
        has_file_suffix = isinstance(value, str) and Path(value).suffix[1:].isalpha()
        is_file = has_file_suffix and value not in self.classes.names
        if is_file or not isinstance(value, str | int | float | np.number):
            return super().make_target(value, teacher)
        return targets.build_target_logits({value: 1}, self.classes)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """Return top-1 accuracy, or the fraction of correct labels if multi-label. NaN scores 0."""
        if self.classes.multi_label:
            accuracy = _average_constrained_labels(((output > 0) == (reference > 0)).float(), reference)
        else:
            predicted = output.argmax(1, keepdim=True)
            accuracy = (reference.gather(1, predicted)[:, 0] == reference.amax(1)).float()
        return accuracy.masked_fill(output.isnan().any(1), 0)

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor:
        """Test whether the probability mass on the target reaches `options.confidence`."""
        threshold = self.options.confidence
        if self.classes.multi_label:
            is_unconstrained = target.abs() < MIN_CONSTRAINED_LOGIT
            is_met = ((output * target.sign()).sigmoid() >= threshold) | is_unconstrained
            return (is_met & ~output.isnan()).all(1)
        is_exclusion = target.isneginf().any(1, keepdim=True)
        reference = torch.where(is_exclusion, target.isfinite().float(), target.softmax(1))
        return output.softmax(1).minimum(reference).sum(1) >= threshold

    def verdict(self, output: Tensor) -> dict[str, Any]:
        if output.isnan().any():
            return {"classes": None} if self.classes.multi_label else {"class": None, "confidence": None}
        if self.classes.multi_label:
            positives = [index for index in output.argsort(descending=True).tolist() if output[index] > 0]
            return {"classes": [self.classes.get_short_name(index) for index in positives]}
        probability, index = output.softmax(0).max(0)
        return {"class": self.classes.get_short_name(int(index)), "confidence": round(float(probability), 4)}

    def trial_targets(self, n: int) -> list[Any]:
        """Every class equally often, in a fixed random order."""
        order = torch.randperm(len(self.classes.names), generator=torch.Generator().manual_seed(0)).tolist()
        return [order[index % len(order)] for index in range(n)]

    def get_class_names(self) -> list[str]:
        return list(self.classes.names)

    def format_example_target(self) -> str:
        has_negative_class = self.scores.single and not self.classes.members
        return repr(self.classes.get_unique_key(1 if has_negative_class else 0))

    def draw(self, output: Tensor) -> str:
        return targets.format_caption(output, self.classes)


def _compute_binary_kl(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(sigmoid(reference) || sigmoid(logits)) for each label."""
    probabilities = reference.sigmoid()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, probabilities, reduction="none")
    entropy = F.binary_cross_entropy_with_logits(reference, probabilities, reduction="none")
    return cross_entropy - entropy


def _average_constrained_labels(values: Tensor, target: Tensor) -> Tensor:
    """The mean over labels, weighted by |2p - 1|. A target logit of 0 leaves its label free."""
    weights = (target / 2).tanh().abs()
    return (values * weights).sum(1) / weights.sum(1).clamp_min(1e-12)
