"""Functions shared by the depth and segmentation tasks: target type inference and masked reductions."""

from typing import Any

import numpy as np
from torch import Tensor

from ppap_framework import Map, Photo
from ppap_framework.files import images
from ppap_framework.progress import log_message


def wrap_target(value: Any, map_description: str) -> Map | Photo:
    """Wrap a target in `Map` if it is a grayscale or palette image, and in `Photo` otherwise.

    Args:
        value: An image source. A `Map` or `Photo` is returned unchanged.
        map_description: The description of a map in the log message, such as "a mask".

    Returns:
        The wrapped target.
    """
    if isinstance(value, Map | Photo):
        return value
    raster = images.read_raster(value, (1, 1))
    source_name = images.describe_source(value)
    if raster.is_grayscale or raster.indices is not None:
        log_message(f"Reading {source_name} as {map_description}. Use ppap.Photo (--photo) to override.")
        return Map(value)
    log_message(f"Reading {source_name} as a photo, because it has color. Use ppap.Map (--map) to override.")
    return Photo(value)


def apply_max_filter(values: np.ndarray, radius: int) -> np.ndarray:
    """Replace each of the (..., H, W) `values` with the maximum of the square window of `radius` pixels."""
    for _ in range(2):
        source = values
        values = values.copy(order="K")
        for shift in range(1, radius + 1):
            np.maximum(values[..., shift:], source[..., :-shift], out=values[..., shift:])
            np.maximum(values[..., :-shift], source[..., shift:], out=values[..., :-shift])
        values = values.swapaxes(-1, -2)
    return values


def compute_masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Average each image over its valid pixels.

    Args:
        values: Shape (batch, C, H, W).
        valid: Boolean mask that broadcasts to `values`.

    Returns:
        Shape (batch, 1, 1, 1); 0 for an image with no valid pixel.
    """
    total = values.where(valid, 0).sum((1, 2, 3), keepdim=True)
    valid_count = valid.expand_as(values).sum((1, 2, 3), keepdim=True)
    return total / valid_count.clamp_min(1)
