"""Step callbacks that record denoiser features during generation, and the storage plan for them."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..contracts.transforms import pool_features
from ..files.images import limit_longest_side
from ..guidance.step import DenoiserOutput, StopSampling
from ..noise import MIN_GUIDED_LOG_SNR, Level
from ..priors.activations import ForwardRequirements
from .image_dataset import SPAN_BYTES, quantize_features

MIN_STORED_STEPS = 6
"""To meet the storage budget, feature maps are downsampled before fewer steps than this are stored."""


@dataclass(frozen=True)
class FeatureStoragePlan:
    """The sampling steps and the resolution at which features are stored."""

    steps: tuple[int, ...]
    side: int
    """Longest side of a stored feature map."""
    bytes_per_image: int

    @classmethod
    def within_budget(
        cls, levels: Sequence[Level], shapes: Sequence[Sequence[int]], side: int, megabytes: float
    ) -> "FeatureStoragePlan":
        """Select evenly spaced steps and a resolution that fit a storage budget.

        Args:
            levels: Noise level of each sampling step.
            shapes: (C, h, w) of each tensor that is stored for a step.
            side: Upper limit for the longest side of a feature map.
            megabytes: Budget per image.

        Returns:
            The plan. It exceeds the budget only if 1 x 1 maps do.
        """

        def compute_step_bytes(max_side: int) -> int:
            sizes = [(shape[0], *limit_longest_side((shape[1], shape[2]), max_side)) for shape in shapes]
            return sum(channels * (height * width + SPAN_BYTES) for channels, height, width in sizes)

        # Higher-order schedulers visit a level twice. Only the first visit is a candidate.
        candidates = [
            step
            for step, level in enumerate(levels)
            if abs(level.log_snr) < -MIN_GUIDED_LOG_SNR and levels.index(level) == step
        ]
        budget_bytes = megabytes * 2**20
        min_step_count = min(len(candidates), MIN_STORED_STEPS)
        while side > 1 and min_step_count * compute_step_bytes(side) > budget_bytes:
            side -= 1
        # The count follows the final side, so a recipe that records that side gives the same plan.
        step_count = min(len(candidates), max(min_step_count, int(budget_bytes // compute_step_bytes(side))))
        steps = [candidates[int((index + 0.5) * len(candidates) / step_count)] for index in range(step_count)]
        return cls(tuple(steps), side, step_count * compute_step_bytes(side))


@dataclass
class FeatureRecorder:
    """A `StepCallback` that stores features from the forward passes that generate the images."""

    taps: tuple[str, ...]
    storage_plan: FeatureStoragePlan
    clean_samples: Tensor | None = None
    """If set, replaces the predicted x0, so that each step's input is a noisy version of these samples."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Quantized features, under the keys that `ImageDataset.read_features` takes."""

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements | None:
        if step in self.storage_plan.steps:
            return ForwardRequirements(self.taps)
        return None if self.clean_samples is None else ForwardRequirements()

    def compute_update(self, output: DenoiserOutput) -> Tensor | None:
        if output.step in self.storage_plan.steps:
            step_index = self.storage_plan.steps.index(output.step)
            for name, features in {"x": output.x, **output.features}.items():
                pooled = pool_features(features, self.storage_plan.side)
                self.tensors |= quantize_features(f"{step_index}/{name}", pooled)
        return None if self.clean_samples is None else self.clean_samples - output.x0

    def finish_batch(self) -> None:
        return


@dataclass
class StepProfiler:
    """A `StepCallback` that stops after `step_count` steps, and keeps the last one's features.

    `step_seconds` is the time of the fastest step, because the first includes setup and warm-up.
    """

    taps: tuple[str, ...]
    step_count: int
    features: Mapping[str, Tensor] = field(default_factory=dict)
    step_seconds: float = math.inf
    _step_start_time: float = field(default_factory=time.perf_counter)

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements:
        return ForwardRequirements(self.taps)

    def compute_update(self, output: DenoiserOutput) -> None:
        self.features = {"x": output.x.cpu(), **output.features}  # the copy synchronizes the device
        self.step_seconds = min(self.step_seconds, time.perf_counter() - self._step_start_time)
        self._step_start_time = time.perf_counter()
        if output.step + 1 >= self.step_count:
            raise StopSampling

    def finish_batch(self) -> None:
        return
