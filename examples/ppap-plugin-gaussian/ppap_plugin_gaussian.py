"""A prior plugin: `gaussian:DIRECTORY` is a Gaussian fitted to a directory of images.

Its denoiser is the Wiener filter, which needs no training. Its samples are blurred mixtures of the images.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppap_framework import Level, ModelError, Prediction, Prior, Schedule
from ppap_framework.files import images

IMAGE_SIDE = 32


class WienerFilter(nn.Module):
    def __init__(self, samples: Tensor) -> None:
        super().__init__()
        mean = samples.mean(0)
        _, singular_values, axes = torch.linalg.svd((samples - mean).flatten(1), full_matrices=False)
        self.mean = nn.Parameter(mean)
        self.axes = nn.Parameter(axes)
        self.variances = nn.Parameter(singular_values.square() / len(samples))
        self.estimate = nn.Identity()  # Readout experts hook a named module.

    def forward(self, x: Tensor, alpha: float, sigma: float) -> Tensor:
        gains = alpha * self.variances / (alpha**2 * self.variances + sigma**2)
        coefficients = (x - alpha * self.mean).flatten(1) @ self.axes.T * gains
        return self.estimate(self.mean + (coefficients @ self.axes).view(x.shape))


class Gaussian(Prior):
    shape = (3, IMAGE_SIDE, IMAGE_SIDE)
    taps = ("estimate",)

    def __init__(self, directory: str) -> None:
        path = Path(directory).expanduser()
        files = images.files_under(path)
        if len(files) < 2:
            raise ModelError(f"{directory} contains {len(files)} images, and a Gaussian needs at least 2.")
        rgb = torch.stack([images.photo(file, (IMAGE_SIDE, IMAGE_SIDE)) for file in files])
        self.denoiser = WienerFilter(self.encode(rgb))
        betas = torch.linspace(1e-4, 0.02, 1000)
        self.schedule = Schedule((1 - betas).cumprod(0))
        self.reference = f"gaussian:{path.resolve()}"

    def predict(self, x: Tensor, level: Level, condition: Any) -> Prediction:
        return Prediction(self.denoiser(x, level.alpha, level.sigma))
