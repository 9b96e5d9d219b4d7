"""Readout experts: a small head on the prior's own features (after Luo et al., 2024)."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ppap_framework.config import Recipe, Section
from ppap_framework.contracts.expert import Examples, Expert, ExpertSpec, NoisySample
from ppap_framework.contracts.transforms import pool_features
from ppap_framework.files.images import Size, limit_longest_side, resize_batch

MAX_UPSAMPLED_CHANNELS = 8


class MapHead(nn.Module):
    """A shallow, mostly linear head. A deeper one has lower loss, but its gradient adds texture."""

    def __init__(self, in_channels: int, out_channels: int, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(in_channels, width, 1)
        self.context = nn.Conv2d(width, width, 3, padding=1)
        self.local = nn.Conv2d(width, 4 * out_channels, 3, padding=1, padding_mode="replicate")
        self.whole = nn.Conv2d(in_channels, out_channels, 1)
        self.layout = nn.Parameter(torch.zeros(1, out_channels, 8, 8))
        for layer in (self.context, self.local, self.whole):
            nn.init.zeros_(layer.weight)

    def forward(self, maps: Sequence[Tensor], size: Size, noise: float) -> Tensor:
        """Predict a map from the features of the hooked layers.

        Args:
            maps: Standardized features, each (batch, C, h, w). Their sizes may differ.
            size: Height and width of the output.
            noise: Standard deviation of the regularizing noise, in units of the features.

        Returns:
            (batch, out_channels, *size)
        """
        largest_size = max((features.shape[2], features.shape[3]) for features in maps)
        weights = self.mix.weight.split([features.shape[1] for features in maps], 1)
        hidden = cast(Tensor, self.mix.bias).view(-1, 1, 1)
        for features, weight in zip(maps, weights, strict=True):
            hidden = hidden + resize_batch(F.conv2d(features, weight), largest_size)
        means = torch.cat([features.mean((2, 3), keepdim=True) for features in maps], 1)
        if noise:
            # Noise is cheaper to sample after the projection, which has fewer channels.
            hidden = _add_noise(hidden, noise * self.mix.weight.flatten(1).norm(dim=1).view(-1, 1, 1))
            means = _add_noise(means, noise * means.detach().std(0, correction=0))
        local = F.pixel_shuffle(self.local(hidden + self.context(F.gelu(hidden))), 2)
        return resize_batch(local, size) + resize_batch(self.layout, size) + self.whole(means)


def _add_noise(values: Tensor, std: Tensor | float) -> Tensor:
    return values + std * torch.randn(values.shape).to(values)


class Readout(Expert):
    """Maps standardized features to the teacher's output. A vector uses a linear head on their mean."""

    name = "readout"
    reads_features = True

    mean: Tensor
    spread: Tensor
    output_mean: Tensor
    output_spread: Tensor

    class Settings(Section):
        width: int = Field(default=32, ge=1, le=4096)
        """Hidden channels in the head of a map task."""
        noise: float = Field(default=1.0, ge=0)
        """Standard deviation of the noise added to standardized features in training: a ridge penalty."""

    @classmethod
    def settings(cls, recipe: Recipe) -> Any:
        return recipe.readout.model_dump()

    def __init__(self, spec: ExpertSpec) -> None:
        super().__init__(spec)
        taps, output_shape, recipe = spec.taps, spec.teacher.shape, spec.recipe
        self.noise, self.map_size = recipe.readout.noise, recipe.data.map_size
        self.feature_size = recipe.data.feature_size if len(output_shape) == 3 else 1
        self.tap_channels = list(taps.values())
        channels = sum(self.tap_channels)
        self.head: nn.Module
        if len(output_shape) == 3:
            self.head = MapHead(channels, output_shape[0], recipe.readout.width)
        else:
            self.head = nn.Linear(channels, output_shape[0])
            nn.init.zeros_(self.head.weight)
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))
        self.register_buffer("output_mean", torch.zeros(output_shape[0], *[1] * (len(output_shape) - 1)))
        self.register_buffer("output_spread", torch.ones(()))

    def condense(self, features: Tensor) -> Tensor:
        return pool_features(features, self.feature_size)

    def begin(self, examples: Examples, first: bool) -> None:
        maps = (self.condense(examples.sample.features[tap]) for tap in self.taps)
        statistics = [torch.std_mean(features, (0, 2, 3), correction=0) for features in maps]
        std, mean = (torch.cat(values).view(-1, 1, 1) for values in zip(*statistics, strict=True))
        self.mean.copy_(mean)
        self.spread.copy_(std + 1e-3 * std.mean() + 1e-8)
        if first:
            labels = examples.labels.nan_to_num(0, 0, 0)
            self.output_mean.copy_(labels.mean((0, *range(2, labels.ndim)), keepdim=True)[0])
            self.output_spread.copy_((labels - self.output_mean).std() + 1e-8)

    def forward(self, sample: NoisySample) -> Tensor:
        means, stds = self.mean.split(self.tap_channels), self.spread.split(self.tap_channels)
        statistics = zip(self.taps, means, stds, strict=True)
        maps = [(self.condense(sample.features[tap]) - mean) / std for tap, mean, std in statistics]
        noise = self.noise if self.training else 0.0
        if isinstance(self.head, MapHead):
            output = self.head(maps, self._get_output_size(sample.size, maps), noise)
        else:
            features = torch.cat(maps, 1).flatten(1)
            output = self.head(_add_noise(features, noise) if noise else features)
        return self.output_mean + self.output_spread * output

    def _get_output_size(self, image_size: Size, maps: Sequence[Tensor]) -> Size:
        """Train a map of many classes at the head's own resolution: upsampling it would dominate a step."""
        side = self.map_size
        if self.training and len(self.output_mean) > MAX_UPSAMPLED_CHANNELS:
            side = min(side, 2 * max(max(features.shape[2:]) for features in maps))
        return limit_longest_side(image_size, side)
