"""Selects the dataset size and the readout layers, by pilot training runs of one expert."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor
from tqdm import tqdm

from ..experts.expert_collection import Experts
from .batches import RangeBatches
from .labels import Labels
from .scores import compute_standard_error, compute_transfer_losses, predict_validation_split
from .trainer import Trainer

MIN_GAIN_PER_DOUBLING = 0.03
"""The dataset stops growing when doubling it changes the improvement over the baseline by less than this."""
MIN_GAIN_PER_LAYER = 0.1
"""Higher, because a later layer slows each guided step and lets guidance add unrealistic fine detail."""
MAX_PILOT_STEPS = 300


@dataclass(frozen=True)
class PilotResult:
    """Validation losses of a pilot run and their permutation baselines, each of shape (images,)."""

    losses: Tensor
    baseline_losses: Tensor

    def compute_gain_over(self, other: "PilotResult") -> tuple[float, float]:
        """Return the mean loss reduction and its standard error, relative to the gain over the baseline."""
        improvement = (self.baseline_losses - self.losses).mean().clamp_min(1e-20)
        gains = (other.losses - self.losses) / improvement
        return float(gains.mean()), float(compute_standard_error(gains))


def _list_smaller_sizes(max_size: int, shard_size: int, validation_count: int) -> list[int]:
    """Return up to three successive halvings of `max_size`, in ascending order and in whole shards."""
    sizes = [max_size // divisor // shard_size * shard_size for divisor in (8, 4, 2)]
    return [size for size in sizes if size >= 2 * validation_count]


@dataclass(frozen=True)
class HyperparameterSearch:
    """Compares pilot runs on the validation split of `labels`."""

    experts: Experts
    labels: Labels

    def prepare_dataset(self, image_count: int) -> None:
        """Generate and label the first `image_count` images, and update the teacher's offset."""
        self.labels.builder.set_image_count(image_count)
        self.labels.builder.build_dataset()
        self.experts.set_offset(self.labels.label_dataset())

    def select_dataset_size(self) -> int:
        """Return the first size at which doubling had no significant effect, or else the whole budget."""
        builder = self.labels.builder
        max_size = len(builder.dataset)
        sizes = _list_smaller_sizes(max_size, builder.dataset.record.shard, self.labels.validation_count)
        first_tap = dict(list(self.experts.manifest.taps.items())[:1])
        for previous_size, size in pairwise(sizes):
            self.prepare_dataset(size)
            result = self._run_pilot(first_tap)
            builder.set_image_count(previous_size)  # keeps the offset, so that the losses are comparable
            gain, standard_error = result.compute_gain_over(self._run_pilot(first_tap))
            if builder.hardware.broadcast_object(abs(gain) + standard_error < MIN_GAIN_PER_DOUBLING):
                return size
        return max_size

    def select_layers(self) -> dict[str, int]:
        """Return the channel counts of the first stored layer and of each later one that lowers the loss."""
        first_tap, *later_taps = self.experts.manifest.taps.items()
        selected = dict([first_tap])
        best_result = self._run_pilot(selected)
        for tap, channels in later_taps:
            candidate = selected | {tap: channels}
            result = self._run_pilot(candidate)
            gain, standard_error = result.compute_gain_over(best_result)
            if self.labels.builder.hardware.broadcast_object(gain - standard_error > MIN_GAIN_PER_LAYER):
                selected, best_result = candidate, result
        return selected

    def _run_pilot(self, taps: Mapping[str, int]) -> PilotResult:
        experts, training = self.experts, self.experts.recipe.training
        settings = training.model_copy(update={"steps": min(training.steps, MAX_PILOT_STEPS), "trackers": ()})
        expert = experts.build_expert(experts.create_spec(taps))
        batches = RangeBatches(self.labels, expert, experts.ranges, len(experts.ranges) // 3)
        with TemporaryDirectory() as checkpoint_directory:
            trainer = Trainer(expert, experts.teacher, settings, Path(checkpoint_directory))
            trainer.fit(batches, tqdm(disable=True), is_first_range=True)
        outputs, labels, _ = predict_validation_split(batches)
        return PilotResult(*compute_transfer_losses(experts.task, outputs, labels))
