"""Calibration's measure of realism: how far guidance moves the mean of the denoiser's features.

It is the unbiased squared MMD with a linear kernel, between guided and unguided samples. The features are
those of the prior itself, so it needs no other model and applies to every kind of expert.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..config import Solver
from ..guidance.step import DenoiserOutput, StopSampling
from ..noise import Level, create_generator
from ..priors.activations import ForwardRequirements
from ..sampling.runner import Batch, Runner, create_runner
from .dataset_builder import DatasetBuilder

FEATURE_LOG_SNR = 0.0
"""Features at this noise level describe shapes and colors, and ignore differences in fine texture."""
PIPELINE_STEPS = 4


@dataclass
class _FeatureProbe:
    """A `StepCallback` that turns the input of `last_step` into noisy `samples`, and reads its features."""

    samples: Tensor
    taps: tuple[str, ...]
    last_step: int
    statistics: Tensor | None = None

    def get_requirements(self, step: int, level: Level) -> ForwardRequirements:
        return ForwardRequirements(self.taps if step == self.last_step else ())

    def compute_update(self, output: DenoiserOutput) -> Tensor:
        if output.step < self.last_step:
            return self.samples.to(output.x0) - output.x0
        features = output.features[self.taps[0]] if self.taps else output.x0
        std, mean = torch.std_mean(features, (2, 3), correction=0)
        self.statistics = torch.cat([mean, (std + 1e-2 * features.std((1, 2, 3))[:, None]).log()], 1).cpu()
        raise StopSampling

    def finish_batch(self) -> None:
        return


@dataclass(frozen=True)
class FeatureExtractor:
    """Describes clean samples by the mean and log standard deviation of each channel of a denoiser layer."""

    builder: DatasetBuilder

    @cached_property
    def _runner(self) -> Runner:
        builder = self.builder
        settings = Solver(steps=PIPELINE_STEPS, size=builder.data.size, cfg=builder.data.cfg)
        if not builder.runner.has_own_scheduler:
            two_steps = {"solver": "ddim", "steps": 2, "spacing": "focused", "stop_log_snr": FEATURE_LOG_SNR}
            settings = settings.model_copy(update=two_steps)
        return create_runner(builder.prior, settings, builder.hardware)

    @cached_property
    def _taps(self) -> tuple[str, ...]:
        return (self.builder.taps or self.builder.runner.find_taps())[:1]

    def __call__(self, samples: Tensor, prompts: list[str]) -> Tensor:
        """Map (images, C, H, W) samples to (images, features), on the CPU."""
        distances = [abs(level.log_snr - FEATURE_LOG_SNR) for level in self._runner.levels]
        last_step = min(range(1, len(distances)), key=distances.__getitem__, default=0)
        rows = []
        for batch in torch.arange(len(samples)).split(self.builder.data.batch_size):
            probe = _FeatureProbe(samples[batch], self._taps, last_step)
            generators = [create_generator("probe", index) for index in batch.tolist()]
            with suppress(StopSampling):
                self._runner.generate_samples(Batch(generators, [prompts[index] for index in batch], probe))
            assert probe.statistics is not None
            rows.append(probe.statistics)
        return torch.cat(rows)


def compute_drift(guided: Tensor, unguided: Tensor, expected_shifts: Tensor) -> tuple[float, float]:
    """Estimate the squared shift of the mean features, in units of their variance.

    Args:
        guided: Features of the guided samples, shaped (images, features).
        unguided: Features of the unguided samples from the same seeds.
        expected_shifts: For each image, an independent estimate of the shift that its target justifies.

    Returns:
        The mean over the features, and the standard error that it would have for equal distributions.
    """
    variance = unguided.var(0)
    shifts = (guided - unguided - expected_shifts) / (variance + 1e-2 * variance.mean() + 1e-12).sqrt()
    # The product of a shift with itself would add its variance, so only distinct pairs count.
    is_distinct = ~torch.eye(len(shifts), dtype=torch.bool)
    centered = shifts - shifts.mean(0)
    products, noise = ((rows @ rows.T)[is_distinct] / rows.shape[1] for rows in (shifts, centered))
    return float(products.mean()), float((2 * noise.var() / len(noise)).sqrt())
