"""A guide combines experts with a target and a strength."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..config import Guidance
from ..contracts.task import compute_loss
from ..contracts.teacher import Teacher
from ..errors import InputError
from ..experts.calibration_record import Calibration
from ..experts.expert_collection import Experts
from ..files import images
from ..files.images import Size
from ..models import loading
from ..noise import MIN_GUIDED_LOG_SNR, Level, Schedule
from ..progress import emit_warning
from .custom_loss import Loss, replace_task_loss, rescale_calibration
from .strength import Strength, evaluate_strength, tabulate_strength
from .targets import LazyTargets


@dataclass(frozen=True)
class Guide:
    """Experts, and the target that they guide toward.

    Args:
        experts: From `ppap.train` or `ppap.load`.
        target: One target, or a list that is assigned to the images round-robin. With None, the target is the
            teacher's prediction on one unguided sample.
        strength: Multiplies the guidance update, and 0 disables it. A number, a list that is assigned to the
            images round-robin, or a function of the progress through the prior's timesteps, from 0 to 1.
        interval: The fraction of the prior's timesteps in which it is active: 0 is clean, 1 is pure noise.
        mask: For a map task, an image that is white where the target applies.
        guidance: Overrides for the recipe's `guidance` section.
        loss: Replaces the target. It maps the expert's output, (batch, C) or (batch, C, h, w), to a
            differentiable loss shaped (batch,).
    """

    experts: Experts
    target: Any = None
    strength: Strength = 1.0
    _: KW_ONLY
    interval: tuple[float, float] = (0.0, 1.0)
    mask: Any = None
    guidance: Mapping[str, Any] | None = None
    loss: Loss | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.experts, Experts):
            raise InputError(f"A guide needs experts from ppap.train or ppap.load, not {self.experts!r:.60}.")
        tabulate_strength(self.strength)
        if self.loss is not None and (self.target is not None or not callable(self.loss)):
            raise InputError("loss must be a function of the expert's output, and replaces the target.")
        try:
            low, high = self.interval
            is_valid = 0 <= low < high <= 1
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(f"interval: expected (low, high) within 0 to 1, but got {self.interval!r}.")

    def resolve_settings(self) -> Guidance:
        """Return the validated guidance settings, before calibration fills in the unset ones."""
        settings = self.experts.recipe.with_settings({"guidance": self.guidance or {}}).guidance
        loading.create_rule(settings)
        return settings

    @property
    def has_objective(self) -> bool:
        """Whether it has a target or a loss."""
        return self.target is not None or self.loss is not None

    @cached_property
    def is_enabled(self) -> bool:
        """Whether the strength is ever above 0."""
        return any(map(any, tabulate_strength(self.strength)))

    @property
    def targets(self) -> list[Any]:
        return list(self.target) if isinstance(self.target, list | tuple) else [self.target]


@dataclass(frozen=True)
class ResolvedGuide:
    """A guide whose targets, mask and settings have been validated for one image size."""

    guide: Guide
    name: str
    """Identifies the guide in messages."""
    teacher: Teacher
    targets: Sequence[Tensor]
    """Each is shaped like the teacher's output for one image."""
    mask: Tensor | None
    """(1, h, w) weights in [0, 1]."""
    schedule: Schedule
    settings: Guidance

    @classmethod
    def from_guide(
        cls, guide: Guide, index: int, size: Size, schedule: Schedule, teacher: Teacher | None = None
    ) -> "ResolvedGuide":
        """Validate a guide.

        Args:
            guide: As the user gave it.
            index: Its position among the guides of a run.
            size: The image height and width in pixels.
            schedule: The prior's noise schedule.
            teacher: A judge that builds the targets in place of the experts' teacher.
        """
        experts = guide.experts
        experts.warn_if_unreliable()
        teacher = (teacher or experts.teacher).with_image_size(size)
        if guide.loss:
            teacher.task = replace_task_loss(experts, teacher.task, guide.loss)
        mask = None if guide.mask is None else _read_mask(guide.mask, teacher)
        targets = LazyTargets(guide.targets, teacher, mask)
        name = f"guide {index + 1} ({teacher.task.name})"
        resolved = cls(guide, name, teacher, targets, mask, schedule, guide.resolve_settings())
        is_calibrated_rule = resolved.settings.rule == experts.recipe.guidance.rule
        calibration = experts.manifest.calibration if is_calibrated_rule else None
        if calibration and calibration.feedback and not teacher.is_available:
            emit_warning(
                f"{name} was calibrated with teacher feedback, but runs without it: its manifest does not "
                "name the teacher. Pass it: ppap.load(path, backbone=...), or --backbone."
            )
            calibration = calibration.model_copy(update={"feedback": None})
        if calibration and guide.loss:
            calibration = rescale_calibration(calibration, guide.loss, teacher.shape, teacher.hardware.device)
        return resolved.with_calibration(calibration)

    def with_calibration(self, calibration: Calibration | None) -> "ResolvedGuide":
        return replace(self, settings=calibration.apply_to(self.settings)) if calibration else self

    def check_batch_size(self, image_count: int) -> None:
        if len(self.targets) not in (1, image_count):
            raise InputError(
                f"{self.name} has {len(self.targets)} targets for {image_count} images. Give one target, or "
                "one for each image."
            )
        if (strength_count := len(evaluate_strength(self.guide.strength, 0))) not in (1, image_count):
            raise InputError(f"{self.name} has {strength_count} strengths for {image_count} images.")

    def get_targets(self, indices: Sequence[int]) -> Tensor:
        """Return the targets of the images with these indices, stacked on the CPU."""
        return torch.stack([self.targets[index % len(self.targets)] for index in indices])

    @cached_property
    def log_snr_bounds(self) -> tuple[float, float]:
        """The half-open interval of log SNR in which the guide is active."""
        upper, lower = (self.schedule.get_log_snr_quantile(fraction) for fraction in self.guide.interval)
        lower_bounds = [
            lower,
            MIN_GUIDED_LOG_SNR,
            self.guide.experts.ranges.floors[-1],
            self.settings.min_log_snr,
        ]
        upper_bounds = [upper, self.settings.max_log_snr]
        return (
            max(bound for bound in lower_bounds if bound is not None),
            min(bound for bound in upper_bounds if bound is not None),
        )

    def is_active_at(self, level: Level) -> bool:
        lower, upper = self.log_snr_bounds
        return lower <= level.log_snr < upper and any(self.get_strengths(level))

    def get_strengths(self, level: Level) -> list[float]:
        """Return the strengths at this level. Images take them round-robin."""
        progress = 1 - self.schedule.timestep(level.log_snr) / self.schedule.last_timestep
        return evaluate_strength(self.guide.strength, progress)

    def create_inactive_error(self) -> InputError:
        lower, upper = self.log_snr_bounds
        return InputError(
            f"No step falls in the log SNR interval [{lower:.2f}, {upper:.2f}) of {self.name}, so it has no "
            f"effect (interval={self.guide.interval}, guidance.min_log_snr={self.settings.min_log_snr}, "
            f"guidance.max_log_snr={self.settings.max_log_snr}). Increase steps, or widen these bounds."
        )

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return the guidance loss, shaped (batch,). Its gradient is weighted by the mask."""
        if self.mask is not None:
            output = output.detach().lerp(output, self.mask.to(output.device))
        return compute_loss(self.teacher.task, "guidance", output, targets)


def _read_mask(source: Any, teacher: Teacher) -> Tensor:
    if len(teacher.shape) != 3:
        raise InputError(
            f"mask needs a task whose output is a map, but {teacher.task.name!r} returns a vector."
        )
    return images.read_weight_mask(source, teacher.map_shape)
