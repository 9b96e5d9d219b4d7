"""Transforms that the trainer and the experts must apply identically."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..files.images import limit_longest_side


def pool_features(features: Tensor, max_side: int) -> Tensor:
    """Apply adaptive average pooling that preserves the aspect ratio.

    Args:
        features: (batch, C, H, W)
        max_side: Upper bound of the longest output side.

    Returns:
        (batch, C, h, w)
    """
    height, width = features.shape[2:]
    rows, columns = limit_longest_side((height, width), max_side)
    if height % rows == 0 and width % columns == 0:
        kernel_size = (height // rows, width // columns)
        return features if kernel_size == (1, 1) else F.avg_pool2d(features, kernel_size)
    # MPS has no adaptive pooling for sizes that do not divide, so use matrix products.
    row_weights = F.adaptive_avg_pool1d(torch.eye(height), rows).to(features)
    column_weights = F.adaptive_avg_pool1d(torch.eye(width), columns).to(features)
    return row_weights.T @ features @ column_weights


def flip_and_shift(images: Tensor, flip: float, shift_y: float, shift_x: float) -> Tensor:
    """Flip images horizontally and translate them by up to one eighth of the shorter side.

    Args:
        images: (..., H, W)
        flip: The images are flipped if it is below 0.5.
        shift_y: Vertical offset in [0, 1), where 0.5 is no translation.
        shift_x: Horizontal offset, likewise.

    Returns:
        (..., H, W), with reflection padding.
    """
    height, width = images.shape[-2:]
    max_shift = min(height, width) // 8
    top, left = (int(fraction * (2 * max_shift + 1)) for fraction in (shift_y, shift_x))
    padded = F.pad(images.flip(-1) if flip < 0.5 else images, (max_shift,) * 4, "reflect")
    return padded[..., top : top + height, left : left + width]
