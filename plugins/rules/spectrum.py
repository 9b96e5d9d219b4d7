"""Attenuation of a gradient's noise-dominated frequencies, where guidance would only add texture."""

import torch
from torch import Tensor

from ppap_framework import Level


def apply_wiener_filter(grad: Tensor, x0: Tensor, level: Level, power: float) -> Tensor:
    """Multiply each frequency of a gradient by a power of its Wiener gain.

    For images with power spectrum S, the SNR of a frequency is u = alpha^2 S / sigma^2 and its gain is
    u / (1 + u). In the same units, the predicted x0 has the spectrum p = u^2 / (1 + u). Solving for u gives
    each image's gains from its own x0.

    Args:
        grad: (batch, C, H, W)
        x0: (batch, C, H, W), the predicted clean sample.
        level: The noise level of the step.
        power: The exponent of the gain.

    Returns:
        (batch, C, H, W)
    """
    batch_size, _, height, width = x0.shape
    grad_spectrum, x0_spectrum = _compute_mirrored_fft(grad), _compute_mirrored_fft(x0)
    frequency_y = torch.fft.fftfreq(2 * height, device=x0.device)
    frequency_x = torch.fft.rfftfreq(2 * width, device=x0.device)
    radius = torch.hypot(frequency_y[:, None], frequency_x) * min(height, width)
    radial_bins = radius.round().long().flatten()
    # The radius is at most 0.71 * min(height, width). A fixed bin count avoids a device synchronization.
    bin_count = min(height, width) + 1
    energy = x0_spectrum.abs().square().mean(1).flatten(1) * (level.alpha / level.sigma) ** 2
    bin_sizes = radial_bins.new_zeros(bin_count).index_add(0, radial_bins, torch.ones_like(radial_bins))
    bin_energy = energy.new_zeros(batch_size, bin_count).index_add(1, radial_bins, energy)
    x0_power = (bin_energy / bin_sizes.clamp_min(1))[:, radial_bins]
    snr = (x0_power + (x0_power**2 + 4 * x0_power).sqrt()) / 2
    gain = (snr / (1 + snr)).clamp_min(1e-6).view(batch_size, 1, *x0_spectrum.shape[2:]) ** power
    filtered = torch.fft.irfft2(grad_spectrum * gain, (2 * height, 2 * width), norm="ortho")
    return filtered[..., :height, :width]


def _compute_mirrored_fft(images: Tensor) -> Tensor:
    """Mirror along both axes before the FFT, so that opposite edges do not wrap around."""
    images = torch.cat([images, images.flip(2)], 2)
    return torch.fft.rfft2(torch.cat([images, images.flip(3)], 3), norm="ortho")
