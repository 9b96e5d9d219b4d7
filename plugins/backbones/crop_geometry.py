"""Measure an image processor's crop and padding by running it on coordinate ramps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ppap_framework.files.images import Size, resize_batch, to_pil

EDGE_TOLERANCE = 0.02
"""The measurement error of an edge, as a fraction of the side length."""


@dataclass(frozen=True)
class CropGeometry:
    """The position of the input image within a processor's output."""

    size: Size
    """The (height, width) of the processor's output."""
    rows: tuple[int, int]
    """The image's start and stop indices: outside the output after a crop, and inside it after padding."""
    columns: tuple[int, int]

    @classmethod
    def from_processor(cls, process: Callable[[list[Image.Image]], Tensor], size: Size) -> "CropGeometry":
        """Measure a processor. A ramp's value identifies the source coordinate of each output pixel.

        Args:
            process: Maps PIL images to a (batch, 3, h, w) tensor.
            size: The (height, width) of the input images.

        Returns:
            The geometry for inputs of that size.
        """
        ramps = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in size), indexing="ij")
        probes = [to_pil(probe[None]) for probe in (torch.zeros(size), torch.ones(size), *ramps)]
        black, white, *processed_ramps = process(probes)[:, 0].double()
        y, x = ((ramp - black) / (white - black) for ramp in processed_ramps)  # NaN on constant padding
        return cls((black.shape[0], black.shape[1]), _fit_extent(y.nanmean(1)), _fit_extent(x.nanmean(0)))

    @property
    def is_cropped(self) -> bool:
        extents = zip((self.rows, self.columns), self.size, strict=True)
        return any(start < 0 or stop > side for (start, stop), side in extents)

    def remove_padding(self, output: Tensor) -> Tensor:
        """Return the region of a (batch, C, h, w) or (batch, h, w) map that covers the image."""
        if (self.rows, self.columns) == ((0, self.size[0]), (0, self.size[1])):
            return output
        if output.ndim == 3:
            return self.remove_padding(output[:, None])[:, 0]
        return resize_batch(output, self.size)[..., slice(*self.rows), slice(*self.columns)]


def _fit_extent(ramp: Tensor) -> tuple[int, int]:
    """Extrapolate the indices at which a ramp reaches 0 and 1."""
    positions, values = np.arange(len(ramp)) + 0.5, ramp.numpy()
    # Reflection padding lies beyond the ramp's minimum and maximum.
    is_rising = (positions >= np.nanargmin(values)) & (positions <= np.nanargmax(values) + 1)
    is_linear = is_rising & (values > 0.15) & (values < 0.85)
    slope, intercept = np.polyfit(positions[is_linear], values[is_linear], 1)
    edges = (-intercept / slope, (1 - intercept) / slope)
    valid_indices = np.flatnonzero(np.isfinite(values))
    start, stop = (
        int(limit) if abs(edge - limit) <= EDGE_TOLERANCE / slope + 0.5 else round(edge)
        for edge, limit in zip(edges, (valid_indices[0], valid_indices[-1] + 1), strict=True)
    )
    return start, stop
