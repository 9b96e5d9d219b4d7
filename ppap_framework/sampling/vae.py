"""The precision and batch size of a prior's `encode` and `decode`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..contracts.prior import BasePrior
from ..hardware import Hardware

MAX_CHUNK_PIXELS = 512 * 512


def run_vae(
    method: Callable[[Tensor], Tensor], inputs: Tensor, prior: BasePrior, hardware: Hardware
) -> Tensor:
    """Return `method(inputs)` in float32, where `method` is `prior.encode` or `prior.decode`.

    A VAE gets at most `MAX_CHUNK_PIXELS` at a time, and no fp16 autocast, which can overflow.
    """
    side_factor = prior.downscale if method == prior.decode else 1
    pixel_count = inputs.shape[2] * inputs.shape[3] * side_factor**2
    max_pixels = 0 if hardware.device.type == "cpu" else MAX_CHUNK_PIXELS  # a CPU gains nothing from a batch
    chunk_size = max(max_pixels // pixel_count, 1) if prior.encoder else len(inputs)
    no_autocast = torch.autocast(hardware.device.type, enabled=False)
    with hardware.autocast() if hardware.precision == "bf16" else no_autocast:
        chunks = inputs.to(hardware.device).split(chunk_size)
        return torch.cat([method(chunk) for chunk in chunks]).float()
