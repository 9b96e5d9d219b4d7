"""Conversion of class scores to logits. The class axis is 1."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppap_framework import Backbone, ModelError
from ppap_framework.config import Section
from ppap_framework.contracts.backbone import select_output
from ppap_framework.contracts.task_state import SavableState
from ppap_framework.progress import emit_warning

ScoreKind = Literal["logits", "probabilities", "log_probabilities"]
TINY = 1e-30
"""Replaces a probability of 0. Its reciprocal, the gradient of its log, is finite."""
MIN_COMPLEMENT = 1e-7


class ScoreOptions(Section):
    scores: ScoreKind | None = None
    """The kind of the backbone's outputs. By default it is inferred from them."""
    multi_label: bool | None = None
    """Whether classes are independent. By default the model's config or a final sigmoid decides."""


class Scores(SavableState):
    """The score convention of one backbone. A single score becomes a negative and a positive class."""

    def __init__(self, options: ScoreOptions, backbone: Backbone, example: Tensor) -> None:
        if not example.is_floating_point():
            raise ModelError(
                "The backbone gives whole numbers, such as class indices, where scores are needed."
            )
        example = _add_class_axis(example)
        self.single = example.shape[1] == 1
        self.count = 2 if self.single else example.shape[1]
        self.kind: ScoreKind = options.scores or _infer_score_kind(backbone, example)
        if self.kind == "logits":
            default_multi_label = backbone.multi_label
        else:
            probabilities = example if self.kind == "probabilities" else example.exp()
            if not _is_in_unit_interval(probabilities):
                raise ModelError(
                    f"options.scores is {self.kind!r}, but the backbone's outputs span "
                    f"{example.min():.3g} to {example.max():.3g}."
                )
            default_multi_label = backbone.multi_label or not _sum_to_one(probabilities)
        self.multi_label = not self.single and (
            default_multi_label if options.multi_label is None else options.multi_label
        )

    def to_logits(self, output: Tensor) -> Tensor:
        """Convert scores to logits.

        Args:
            output: (batch, classes, ...) scores. A single score may omit the class axis.

        Returns:
            (batch, classes, ...) logits for a softmax, or for sigmoids if `multi_label`.
        """
        output = _add_class_axis(output)
        if self.kind == "probabilities":
            output = output.clamp_min(TINY).log()
        if self.kind != "logits" and (self.single or self.multi_label):
            output = output - (-output.expm1()).clamp_min(MIN_COMPLEMENT).log()  # log p - log(1 - p)
        return torch.cat([-output, output], 1) / 2 if self.single else output


def _add_class_axis(output: Tensor) -> Tensor:
    """Add the class axis that a single score, shaped (batch,) or (batch, h, w), omits."""
    return output[:, None] if output.ndim % 2 else output


def _is_in_unit_interval(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + 1e-3)


def _sum_to_one(values: Tensor) -> bool:
    return values.shape[1] > 1 and bool((values.float().sum(1) - 1).abs().max() < 1e-2)


class _CallRecorder(TorchFunctionMode):
    """Records the names of the torch functions that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))


def _infer_score_kind(backbone: Backbone, example: Tensor) -> ScoreKind:
    """Distinguish probabilities from small logits by probing with high-contrast images."""
    if not _is_in_unit_interval(example):
        return "logits"  # Log probabilities are logits too.
    blocks = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0)).round()
    blocks[0], blocks[1] = 0, 1
    with torch.no_grad(), _CallRecorder() as calls:
        probes = F.interpolate(blocks, backbone.probe_size).to(example.device)
        outputs = _add_class_axis(select_output(backbone(probes), backbone.part))
    if not _is_in_unit_interval(outputs):
        return "logits"
    if _sum_to_one(example) and _sum_to_one(outputs):
        return "probabilities"
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in backbone.modules())
    if any("sigmoid" in name or "expit" in name for name in calls.names):
        return "probabilities"
    kind: ScoreKind = "probabilities" if is_scripted or not backbone.differentiable else "logits"
    emit_warning(
        f"The backbone's outputs stay in [0, 1], and are read as {kind}. Set options.scores to override."
    )
    return kind
