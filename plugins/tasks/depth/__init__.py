"""Guide toward a depth map. Outputs and targets are inverse depth: near is large."""

from typing import Any, Literal

import torch
from torch import Tensor

from ppap_framework import Backbone, GuidanceTask, InputError, ModelError, Photo, Teacher
from ppap_framework.config import Section

from ..maps import compute_masked_mean, wrap_target
from . import depth_maps


def standardize_depth(depth: Tensor, valid: Tensor) -> Tensor:
    """Normalize (batch, 1, h, w) maps to zero mean and unit mean absolute deviation over `valid` pixels."""
    centered = depth.where(valid, 0) - compute_masked_mean(depth, valid)
    return centered / (compute_masked_mean(centered.abs(), valid) + 1e-20)


def _compute_ranks(depth: Tensor, valid: Tensor) -> Tensor:
    """Rank each map's valid pixels. Equal values get the same rank."""
    values = depth.where(valid, torch.inf).flatten(1)
    sorted_values = values.sort(1).values
    ranks = torch.searchsorted(sorted_values, values) + torch.searchsorted(sorted_values, values, right=True)
    return ranks.view_as(depth).to(depth)


class Depth(GuidanceTask):
    """Outputs and targets are (1, h, w) maps. NaN marks a missing pixel in a target."""

    name = "depth"
    metric = "rank correlation"

    class Options(Section):
        compare: Literal["relative", "plain"] = "relative"
        """`relative` removes each map's scale and shift first. `plain` compares the raw values."""
        error: Literal["squared", "absolute"] = "squared"
        """The guidance loss. The gradient of `absolute`, the paper's L1, does not decay near the target."""
        metric: bool | None = None
        """Whether the backbone outputs distances. Unset, the model's config decides."""
        near: Literal["bright", "dark"] | None = None
        """Whether the backbone outputs large (`bright`) or small (`dark`) values for near pixels."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.options.metric and self.options.near == "bright":
            raise InputError('options.metric=True excludes near="bright": distances are small where near.')

    def default_backbone(self) -> str:
        return "hf:depth-anything/Depth-Anything-V2-Small-hf"

    def prepare(self, backbone: Backbone, example: Any) -> None:
        if not isinstance(example, Tensor) or example.shape[1:-2] not in ((), (1,)) or example.ndim < 3:
            raise ModelError("The depth task needs a backbone that returns one map, shaped (batch, h, w).")
        self.is_relative = self.options.compare == "relative"
        self.convention = self._resolve_convention(backbone)

    def _resolve_convention(self, backbone: Backbone) -> str:
        """Combine the options `metric` and `near` with the backbone's `depth_convention`."""
        metric, near = self.options.metric, self.options.near
        declared_convention = backbone.depth_convention
        if metric or (metric is None and near != "bright" and declared_convention == "metric"):
            return "metric"
        if near is not None:
            return "affine" if near == "dark" else "inverse"
        if metric is False:
            return "affine" if declared_convention == "affine" else "inverse"
        if declared_convention is None:
            raise InputError(
                'The backbone does not declare its depth convention. Set options={"metric": True} for '
                'distances, {"near": "dark"} for affine depth, or {"near": "bright"} for inverse depth.'
            )
        return declared_convention

    def read(self, output: Tensor) -> Tensor:
        depth = output if output.ndim == 4 else output[:, None]
        if not self.is_relative:
            return depth
        if self.convention == "metric":
            depth = 1 / depth.clamp_min(1e-3)
        elif self.convention == "affine":
            depth = -depth
        return standardize_depth(depth, torch.ones_like(depth, dtype=torch.bool))

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher).abs().mean((1, 2, 3))

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        valid = target.isfinite()
        if self.is_relative:
            output, target = standardize_depth(output, valid), standardize_depth(target, valid)
        errors = (output - target.nan_to_num(0)).abs()
        return compute_masked_mean(
            errors.square() if self.options.error == "squared" else errors, valid
        ).flatten()

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        value = wrap_target(value, "a depth map in which near is bright")
        if isinstance(value, Photo):
            return teacher.look(value.source)
        is_distance_map = bool(value.how.get("metric"))
        if self.convention == "affine" and is_distance_map and self.is_relative:
            # Negated like the outputs, because 1 / distance is not an affine function of them.
            return -depth_maps.read_depth_map(value, teacher.map_shape, relative=False, metric_teacher=True)
        if not self.is_relative and self.convention != "inverse" and not is_distance_map:
            raise InputError(
                'options.compare="plain" compares raw values, and the backbone outputs distances. Pass '
                'ppap.Map(..., metric=True) in the backbone\'s units, or use compare="relative".'
            )
        return depth_maps.read_depth_map(
            value, teacher.map_shape, relative=self.is_relative, metric_teacher=self.convention != "inverse"
        )

    def format_example_target(self) -> str:
        """Return a ground plane, whose bottom row is nearest."""
        if not self.is_relative and self.convention != "inverse":
            return "ppap.Map(np.linspace(10, 1, 64)[:, None].repeat(64, 1), metric=True)"
        return 'ppap.Map(np.linspace(0, 1, 64)[:, None].repeat(64, 1), near="bright")'

    def restrict(self, target: Tensor, mask: Tensor) -> Tensor:
        return target.where(mask > 0, torch.nan)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        valid = reference.isfinite()
        output_ranks = standardize_depth(_compute_ranks(output, valid), valid).where(valid, 0)
        reference_ranks = standardize_depth(_compute_ranks(reference, valid), valid).where(valid, 0)
        return torch.cosine_similarity(output_ranks.flatten(1), reference_ranks.flatten(1))
