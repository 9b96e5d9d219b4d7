"""Modules that convert a noisy sample to the RGB input of a LoRA expert's backbone."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor, nn

from ppap_framework.contracts.latents import LatentSpec
from ppap_framework.files.images import resize_batch
from ppap_framework.noise import compute_alpha_sigma


@lru_cache(16)
def _get_dct_matrix(side: int, device: torch.device) -> Tensor:
    """Return the orthonormal DCT-II matrix."""
    index = torch.arange(side, device=device)
    return F.normalize(torch.cos(math.pi / side * index[:, None] * (index + 0.5)), dim=1)


class WienerDenoiser(nn.Module):
    """The optimal linear denoiser for a power spectrum S over principal color axes and DCT frequencies.

    x0 = mean + alpha S / (alpha^2 S + sigma^2) * (x - alpha mean). Its transpose smooths the gradient.
    """

    mean: Tensor
    axes: Tensor
    power: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape[0], 1, 1))
        self.register_buffer("axes", torch.eye(shape[0]))
        self.register_buffer("power", torch.ones(shape))

    def _compute_spectrum(self, x: Tensor) -> Tensor:
        row_basis, column_basis = (_get_dct_matrix(side, x.device) for side in x.shape[2:])
        return row_basis @ einsum(x, self.axes, "b c h w, c k -> b k h w") @ column_basis.T

    def fit_to_samples(self, clean: Tensor) -> None:
        """Estimate the mean, color axes and power spectrum of `clean`, shaped (batch, C, H, W)."""
        self.mean.copy_(clean.mean((0, 2, 3)).view(-1, 1, 1))
        pixels = rearrange(clean - self.mean, "b c h w -> c (b h w)").cpu()
        self.axes.copy_(torch.linalg.eigh(pixels @ pixels.T).eigenvectors)
        self.power.copy_(self._compute_spectrum(clean - self.mean).square().mean(0))

    def forward(self, x: Tensor, log_snr: Tensor) -> Tensor:
        """Return the predicted x0 for `x`, shaped (batch, C, H, W), at `log_snr`, shaped (batch,)."""
        alpha, sigma = compute_alpha_sigma(log_snr)
        power = resize_batch(self.power[None], (x.shape[2], x.shape[3]))
        gain = alpha * power / (alpha**2 * power + sigma**2)
        spectrum = self._compute_spectrum(x - alpha * self.mean) * gain
        row_basis, column_basis = (_get_dct_matrix(side, x.device) for side in x.shape[2:])
        return self.mean + einsum(row_basis.T @ spectrum @ column_basis, self.axes, "b k h w, c k -> b c h w")


class Stem(nn.Module):
    """One convolution from a sample to RGB. It replaces a latent prior's VAE decoder during guidance."""

    def __init__(self, space: LatentSpec) -> None:
        super().__init__()
        self.upscale = min(space.downscale, 2)
        self.conv = nn.Conv2d(space.shape[0], 3 * self.upscale**2, 3, padding=1, padding_mode="replicate")

    def fit_to_samples(self, clean: Tensor, rgb: Tensor) -> None:
        """Initialize with the least-squares map from `clean` (batch, C, h, w) to `rgb` (batch, 3, H, W)."""
        size = (clean.shape[2] * self.upscale, clean.shape[3] * self.upscale)
        targets = F.pixel_unshuffle(resize_batch(rgb, size), self.upscale)
        targets = rearrange(targets, "b c h w -> (b h w) c").cpu().double()
        patches = rearrange(F.unfold(F.pad(clean, (1, 1, 1, 1), "replicate"), 3), "b c p -> (b p) c")
        patches = F.pad(patches, (0, 1), value=1).cpu().double()  # The constant column fits the bias.
        gram = patches.T @ patches
        ridge = 1e-8 * gram.trace() * torch.eye(len(gram))
        solution = torch.linalg.solve(gram + ridge, patches.T @ targets)
        assert self.conv.bias is not None
        self.conv.weight.copy_(solution[:-1].T.reshape(self.conv.weight.shape))
        self.conv.bias.copy_(solution[-1])

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.conv(x), self.upscale)
