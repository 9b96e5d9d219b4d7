"""Combining the updates of several guides, each of which was calibrated to act alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_OVERLAP_COSINE, FULL_OVERLAP_COSINE = 0.2, 0.4
"""Between these absolute cosines, two updates go from independent to sharing one budget. The smooth gradients
of unrelated guides often reach the first by chance."""


def combine_updates(updates: Tensor, losses: Tensor) -> Tensor:
    """Sum the updates, dividing one guide's step size among those that act along the same direction.

    Guide i gets the weight l_i / sum_j overlap_ij l_j. So independent guides keep their full updates, and
    among competing guides the weight moves to the one that is furthest from its target.

    Args:
        updates: (guides, batch, C, H, W).
        losses: (guides, batch): how far each guide is from its target, in comparable units.

    Returns:
        (batch, C, H, W).
    """
    directions = F.normalize(updates.flatten(2), dim=2)
    cosines = torch.einsum("ibn,jbn->ijb", directions, directions)
    overlaps = ((cosines.abs() - MIN_OVERLAP_COSINE) / (FULL_OVERLAP_COSINE - MIN_OVERLAP_COSINE)).clamp(0, 1)
    losses = losses.clamp_min(1e-6)
    weights = losses / (overlaps * losses).sum(1).maximum(losses)
    return (weights[..., None, None, None] * updates).sum(0)
