"""Training-free peers, written from their papers. Each takes a prior, a likelihood and its targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark_data import pool_maps
from ppap_framework import Level, Prior
from ppap_framework.config import Solver
from ppap_framework.sampling.solver import compute_levels


@dataclass(frozen=True)
class Likelihood:
    """The log-probability of a class or a mask, summed over images in [-1, 1]."""

    teacher: Callable[[Tensor], Tensor]

    def __call__(self, x0: Tensor, expected: Tensor) -> Tensor:
        logits = self.teacher(x0 / 2 + 0.5)
        if expected.ndim == 1:
            return -F.cross_entropy(logits.float(), expected, reduction="sum")
        # The object counts as much as the background, as it does in ppap's own loss.
        entropy = F.cross_entropy(pool_maps(logits), expected, reduction="none")
        sides = ((entropy * side).sum((1, 2)) / side.sum((1, 2)) for side in (expected > 0, expected == 0))
        return -sum(sides).sum() / 2


@dataclass(frozen=True)
class DepthLikelihood:
    """The negative squared error of standardized depth maps, summed over latents."""

    prior: Prior
    teacher: Callable[[Tensor], Tensor]

    def __call__(self, x0: Tensor, expected: Tensor) -> Tensor:
        maps = pool_maps(self.teacher(self.prior.decode(x0)))
        return -(F.instance_norm(maps) - F.instance_norm(expected)).square().mean((1, 2, 3)).sum()


@dataclass(frozen=True)
class TFG:
    """Algorithm 1 of Ye et al. (NeurIPS 2024), with one recurrence and its increasing weights.

    DPS (Chung et al., 2023) is near to the case `mu = 0`.
    """

    levels: Sequence[Level]
    iterations: int = 4
    smoothing: float = 0.001

    @torch.no_grad()
    def __call__(
        self,
        prior: Prior,
        likelihood: Callable[[Tensor, Tensor], Tensor],
        expected: Tensor,
        rho: float,
        mu: float,
    ) -> Tensor:
        """`rho` steps through the denoiser, and `mu` at the denoised image."""
        next_levels = [*self.levels[1:], Level(40.0)]
        step_alphas = [
            (level.alpha / next_level.alpha) ** 2
            for level, next_level in zip(self.levels, next_levels, strict=True)
        ]
        rho, mu = (each * len(step_alphas) / sum(step_alphas) for each in (rho, mu))
        x = torch.randn(len(expected), *prior.shape, device=expected.device)
        for level, next_level, step_alpha in zip(self.levels, next_levels, step_alphas, strict=True):
            jitter = self.smoothing * level.sigma * torch.randn_like(x)
            with torch.enable_grad():
                x0 = prior.predict(x.requires_grad_(), level, None).x0
                x0 = x0 if prior.encoder else x0.clamp(-1, 1)
                x_gradient, x0_gradient = torch.autograd.grad(likelihood(x0 + jitter, expected), (x, x0))
                guided_x0 = x0.detach() + mu * step_alpha * x0_gradient
                for _ in range(self.iterations - 1):
                    (x0_gradient,) = torch.autograd.grad(
                        likelihood(guided_x0.requires_grad_() + jitter, expected), guided_x0
                    )
                    guided_x0 = guided_x0.detach() + mu * step_alpha * x0_gradient
            noise_scale = next_level.sigma / level.sigma * (1 - step_alpha) ** 0.5  # DDIM with eta = 1
            direction = (
                max(next_level.sigma**2 - noise_scale**2, 0) ** 0.5 * (x - level.alpha * x0) / level.sigma
            )
            x = (
                next_level.alpha * guided_x0
                + direction
                + noise_scale * torch.randn_like(x)
                + rho * step_alpha**0.5 * x_gradient
            )
        return prior.decode(x).float().nan_to_num(0).clamp(0, 1).cpu()


@dataclass(frozen=True)
class PlugAndPlay:
    """Graikos et al. (NeurIPS 2022): optimise the image under the denoising loss and the classifier."""

    steps: int = 60
    learning_rate: float = 0.3
    weight: float = 0.003

    def __call__(self, prior: Prior, likelihood: Likelihood, expected: Tensor) -> Tensor:
        image = torch.randn(len(expected), *prior.shape, device=expected.device).requires_grad_()
        optimizer = torch.optim.Adamax([image], self.learning_rate)
        for level in compute_levels(Solver(steps=self.steps), prior.schedule):
            noise = torch.randn_like(image)
            x = level.alpha * image + level.sigma * noise
            predicted = (x - level.alpha * prior.predict(x, level, None).x0) / level.sigma
            loss = (predicted - noise).square().mean((1, 2, 3)).sum()
            optimizer.zero_grad()
            (loss - self.weight * likelihood(image, expected)).backward()
            optimizer.step()
        return (image.detach() / 2 + 0.5).clamp(0, 1).cpu()
