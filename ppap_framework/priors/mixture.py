"""A Gaussian mixture prior with a closed-form denoiser, for checks that need no download."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor, nn

from ..contracts.prior import Prediction, Prior
from ..noise import Level, Schedule, compute_alpha_sigma


class MixtureDenoiser(nn.Module):
    """E[x_0 | x_t] in closed form, where x_0 is one of the `means` plus Gaussian noise."""

    def __init__(self, means: Tensor, spread: float) -> None:
        super().__init__()
        self.means = nn.Parameter(means, requires_grad=False)
        self.spread = spread
        self.features = nn.Identity()

    def compute_logits(self, x: Tensor, log_snr: Tensor) -> Tensor:
        """Return log p(component | x_t) up to a constant, shaped (batch, components)."""
        alpha, sigma = compute_alpha_sigma(log_snr)
        variance = (alpha * self.spread) ** 2 + sigma**2
        return -((x[:, None] - alpha[:, None] * self.means) ** 2 / (2 * variance[:, None])).sum((2, 3, 4))

    def forward(self, x: Tensor, log_snr: Tensor) -> Tensor:
        alpha, sigma = compute_alpha_sigma(log_snr)
        weights = self.compute_logits(x, log_snr).softmax(1)
        mean = einsum(weights, self.means, "b k, k c h w -> b c h w")
        x0 = mean + alpha * self.spread**2 / ((alpha * self.spread) ** 2 + sigma**2) * (x - alpha * mean)
        self.features(torch.cat([weights[..., None, None].expand(-1, -1, *x.shape[2:]), x0], 1))
        return x0


class MixturePrior(Prior):
    """A mixture of `components` smooth square images, with pixel noise of standard deviation `spread`."""

    taps = ("features",)
    denoiser: MixtureDenoiser

    def __init__(self, side: int = 16, components: int = 6, spread: float = 0.1) -> None:
        coarse = torch.rand(components, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 1.4 - 0.7
        self.denoiser = MixtureDenoiser(F.interpolate(coarse, side, mode="bilinear"), spread)
        self.shape = (3, side, side)
        self.schedule = Schedule((1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0))

    def predict(self, x: Tensor, level: Level, condition: Any) -> Prediction:
        return Prediction(self.denoiser(x, x.new_full(x.shape[:1], level.log_snr)))

    def settings(self) -> Any:
        return self.denoiser.spread
