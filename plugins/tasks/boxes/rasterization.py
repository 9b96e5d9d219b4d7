"""Convert between boxes and class maps. A box is (left, top, right, bottom), normalized to [0, 1]."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from ppap_framework.files.images import Size

MIN_PROBABILITY = 1e-3
"""The probability of an object outside all boxes, and of the background inside a box with score 1."""


def _compute_interval_coverage(start: Tensor, stop: Tensor, pixel_count: int) -> Tensor:
    pixels = torch.arange(pixel_count, device=start.device)
    before_stop = (stop[..., None] * pixel_count - pixels).clamp(0, 1)
    before_start = (start[..., None] * pixel_count - pixels).clamp(0, 1)
    return (before_stop - before_start).clamp_min(0)


def compute_coverage(boxes: Tensor, size: Size) -> Tensor:
    """Return the fraction of each pixel inside (..., 4) `boxes`, shaped (..., *size) and differentiable."""
    left, top, right, bottom = boxes.unbind(-1)
    rows = _compute_interval_coverage(top, bottom, size[0])
    columns = _compute_interval_coverage(left, right, size[1])
    return rows[..., :, None] * columns[..., None, :]


def compute_area(boxes: Tensor) -> Tensor:
    """Return the areas of (..., 4) `boxes`, shaped (...)."""
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def rasterize_detections(boxes: Tensor, probabilities: Tensor, size: Size) -> Tensor:
    """Alpha-composite detections, with small boxes in front of large ones.

    A box's opacity is its total probability times the square of its score relative to the image's highest.
    This keeps the best detection of an uncertain detector, and stops its many others from accumulating.

    Args:
        boxes: Shape (batch, n, 4).
        probabilities: Shape (batch, n, classes).
        size: Height and width of the map.

    Returns:
        Log probabilities shaped (batch, 1 + classes, *size). Channel 0 is the background.
    """
    order = compute_area(boxes).argsort(dim=1, stable=True)[..., None]
    boxes = boxes.take_along_dim(order, 1)
    probabilities = probabilities.take_along_dim(order, 1) + 1e-12
    scores, totals = probabilities.amax(2), probabilities.sum(2)
    opacity = totals.clamp_max(1 - MIN_PROBABILITY) * (scores / scores.amax(1, keepdim=True)).square()
    box_classes = probabilities / totals[..., None]

    alpha = opacity[..., None, None] * compute_coverage(boxes, size)
    log_transmittance = (-alpha).log1p()
    visibility = alpha * (log_transmittance.cumsum(1) - log_transmittance).exp()
    image_classes = einsum(F.normalize(opacity, p=1, eps=1e-20), box_classes, "b n, b n c -> b c")
    floor = MIN_PROBABILITY * (image_classes + MIN_PROBABILITY)[..., None, None]
    objects = einsum(visibility, box_classes, "b n h w, b n c -> b c h w") + floor
    background = log_transmittance.sum(1, keepdim=True).exp() + MIN_PROBABILITY
    return torch.cat([background, objects], 1).log().log_softmax(1)


def find_connected_components(indices: Tensor) -> Iterator[Tensor]:
    """Yield a boolean mask for each 8-connected region of one nonzero class in (h, w) `indices`."""
    remaining = indices > 0
    while remaining.any():
        row, column = remaining.nonzero()[0]
        is_same_class = indices == indices[row, column]
        component = torch.zeros_like(remaining)
        component[row, column] = True
        while True:
            dilated = F.max_pool2d(component[None].float(), 3, 1, 1)[0].bool() & is_same_class
            if dilated.equal(component):
                break
            component = dilated
        remaining &= ~component
        yield component


def compute_bounding_box(mask: Tensor) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of a boolean (h, w) `mask`, in pixels."""
    coordinates = mask.nonzero()
    top, left = coordinates.amin(0).tolist()
    bottom, right = (coordinates.amax(0) + 1).tolist()
    return left, top, right, bottom
