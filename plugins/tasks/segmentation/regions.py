"""Segmentation losses that weight a small object as much as a large one.

The background dominates a per-pixel mean, so the losses have a foreground term (is there an object?) and a
class term (which object?). They take factorized logits: channel 0 is the log odds of the background, and
the other channels are logits over the object classes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

TRANSFER_CLASS_WEIGHT = 0.3
GUIDANCE_CLASS_WEIGHT = 0.12
"""The class term is a cross-entropy over many classes, so it is larger than the foreground term."""
MIN_REGION_AREA = 0.05
"""A region that covers a smaller fraction of the image is weighted in proportion to its area."""


class UnlistedRegion(NamedTuple):
    """The pixels that may have any class except the listed ones. Tensors are shaped (batch, 1, h, w)."""

    mask: Tensor
    log_probability: Tensor
    """The predicted log probability of an allowed class."""


def factorize_logits(logits: Tensor) -> Tensor:
    """Factorize (batch, classes, h, w) logits. Their softmax is unchanged."""
    return logits - logits[:, 1:].logsumexp(1, keepdim=True)


def convert_to_logits(factorized: Tensor) -> Tensor:
    """Convert (batch, classes, h, w) factorized logits to logits for one softmax over all classes."""
    return torch.cat([factorized[:, :1], factorized[:, 1:].log_softmax(1)], 1)


def compute_set_log_probability(logits: Tensor, allowed: Tensor) -> Tensor:
    """Compute the log probability that each pixel has one of its allowed classes.

    Args:
        logits: Shape (batch, classes, h, w).
        allowed: Boolean, of the same shape, with at least one class for each pixel.

    Returns:
        Shape (batch, 1, h, w).
    """
    return logits.log_softmax(1).where(allowed, -torch.inf).logsumexp(1, keepdim=True)


def compute_balanced_cross_entropy(
    log_probabilities: Tensor, target: Tensor, unlisted: UnlistedRegion | None = None
) -> Tensor:
    """Compute a cross-entropy in which each class that is present has the same weight.

    Args:
        log_probabilities: The prediction, shaped (batch, classes, h, w).
        target: Probabilities of the same shape, all 0 at an ignored or unlisted pixel.
        unlisted: A region that counts as one more class.

    Returns:
        Shape (batch,).
    """
    if unlisted is not None:
        log_probabilities = torch.cat([log_probabilities, unlisted.log_probability], 1)
        target = torch.cat([target, unlisted.mask.to(target.dtype)], 1)
    areas = target.mean((2, 3))
    weights = 1 / areas.clamp_min(MIN_REGION_AREA)
    class_losses = -(target * log_probabilities).mean((2, 3))
    return (class_losses * weights).sum(1) / (areas * weights).sum(1).clamp_min(1e-12)


def compute_transfer_loss(expert: Tensor, teacher: Tensor) -> Tensor:
    """Compute the knowledge transfer loss.

    The class term weights pixels by the teacher's normalized foreground probability, so an image with no
    detected object still trains it.

    Args:
        expert: Factorized logits, shaped (batch, classes, h, w).
        teacher: Factorized logits of the same shape.

    Returns:
        Shape (batch,).
    """
    # One split has a cheaper backward pass than two slices.
    background_logits, class_logits = expert.split([1, expert.shape[1] - 1], 1)
    foreground = (-teacher[:, 0]).sigmoid()
    foreground_losses = F.binary_cross_entropy_with_logits(
        -background_logits[:, 0], foreground, reduction="none"
    )
    # An image with no detected object is usually a false negative of the teacher.
    image_weights = (foreground.mean((1, 2)) / MIN_REGION_AREA).clamp(0.1, 1)
    class_losses = -(teacher[:, 1:].softmax(1) * class_logits.log_softmax(1)).sum(1).flatten(1)
    pixel_weights = F.logsigmoid(-teacher[:, 0]).flatten(1).softmax(1)
    class_loss = (class_losses * pixel_weights).sum(1)
    return image_weights * foreground_losses.mean((1, 2)) + TRANSFER_CLASS_WEIGHT * class_loss


def _compute_pooled_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy of the logits averaged over each class's target region."""
    areas = target.sum((2, 3))
    pooled = einsum(target, logits, "b r h w, b c h w -> b r c") / areas[..., None].clamp_min(1e-20)
    log_probabilities = pooled.log_softmax(2).diagonal(dim1=1, dim2=2)
    return -(log_probabilities * F.normalize(areas, p=1, eps=1e-20)).sum(1)


def compute_guidance_loss(output: Tensor, target: Tensor, unlisted: UnlistedRegion | None = None) -> Tensor:
    """Compute the guidance loss.

    Args:
        output: Factorized logits, shaped (batch, classes, h, w).
        target: Probabilities of the same shape, all 0 at an ignored or unlisted pixel.
        unlisted: A third region of the foreground term.

    Returns:
        Shape (batch,).
    """
    binary_output = F.logsigmoid(torch.cat([output[:, :1], -output[:, :1]], 1))
    binary_target = torch.cat([target[:, :1], target[:, 1:].sum(1, keepdim=True)], 1)
    foreground_loss = compute_balanced_cross_entropy(binary_output, binary_target, unlisted)
    class_loss = _compute_pooled_cross_entropy(output[:, 1:], target[:, 1:])
    return foreground_loss + GUIDANCE_CLASS_WEIGHT * class_loss
