"""Recover the palette of a mask that has anti-aliased edges, dithering or compression artifacts.

A blend of two classes is often the color or value of a third, so pixels cannot be decoded independently.
The palette consists of the colors that fill a uniform window, and each pixel is assigned to the nearest
palette color that occurs in its neighborhood.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ppap_framework.files import images

from ..maps import apply_max_filter

MAX_COLORS = 256
ARTIFACT_RADIUS = 8
"""The distance in pixels over which an edge causes artifacts: one JPEG block."""


class SearchPass(NamedTuple):
    """Thresholds for one pass of the palette search."""

    window_radius: int
    max_variation: int
    """The largest range of values within a uniform window."""
    min_separation: int
    """A new palette color differs from all earlier ones by more than this."""


# Each sequence runs from the strictest pass to the most tolerant.
COLOR_PASSES = (SearchPass(4, 2, 5), SearchPass(2, 3, 8), SearchPass(2, 8, 24), SearchPass(1, 16, 40))
INDEX_PASSES = (SearchPass(2, 0, 0), SearchPass(1, 0, 3))
LOSSY_INDEX_PASSES = (SearchPass(4, 0, 0), SearchPass(2, 3, 3))


@dataclass(frozen=True)
class QuantizedMask:
    """A mask as a list of colors and one index into that list for each pixel."""

    colors: np.ndarray
    """Shape (colors, 3). A gray level is repeated in all channels."""
    color_indices: np.ndarray
    """Shape (H, W); -1 where the source is transparent."""
    is_exact: bool
    """Whether every source pixel equals its assigned color."""
    palette_indices: np.ndarray | None = None
    """Shape (colors,): each color's index in the source's palette, if it has one and `is_exact`."""

    @property
    def area_fractions(self) -> np.ndarray:
        counts = np.bincount(self.color_indices[self.color_indices >= 0], minlength=len(self.colors))
        return counts / counts.sum()


def quantize_mask(raster: images.Raster, valid: np.ndarray, has_indices: bool) -> QuantizedMask | None:
    """Reduce a mask to the colors of its regions.

    Args:
        raster: The decoded mask.
        valid: Boolean, shaped (H, W); false at transparent and missing pixels.
        has_indices: Whether gray levels are class indices, which may differ by only 1.

    Returns:
        The quantized mask, or None if the image does not consist of uniform regions.
    """
    values = raster.values.nan_to_num(0, 0, 0).clamp(-(2**19), 2**19).round().int().numpy()
    if _is_dithered(raster, values):
        for _ in range(2):
            values = F.avg_pool2d(torch.tensor(values).float(), 5, 1, 2, count_include_pad=False).numpy()
        return _recover_palette(values.round().astype(np.int32), valid, COLOR_PASSES[2:])
    if not raster.loss and not _has_soft_edges(values, valid):
        codes = _pack_channels(values) if raster.indices is None else raster.indices[0].int().numpy()
        unique_codes, first_pixels, inverse = np.unique(codes[valid], return_index=True, return_inverse=True)
        if len(values) == 1 or len(unique_codes) <= 4 * MAX_COLORS:
            color_indices = np.full(valid.shape, -1)
            color_indices[valid] = inverse
            colors = np.broadcast_to(values[:, valid][:, first_pixels].T, (len(unique_codes), 3))
            palette_indices = None if raster.indices is None else unique_codes
            return QuantizedMask(colors, color_indices, True, palette_indices)
    if not raster.is_grayscale:
        return _recover_palette(values, valid, COLOR_PASSES)
    median_channel = np.sort(values, 0)[len(values) // 2][None]
    index_passes = LOSSY_INDEX_PASSES if raster.loss else INDEX_PASSES
    return _recover_palette(median_channel, valid, index_passes if has_indices else COLOR_PASSES)


def _pack_channels(values: np.ndarray) -> np.ndarray:
    """Encode each color of (C, ...) `values` as one integer."""
    codes = np.zeros(values.shape[1:], np.int64)
    for channel in values:
        codes = (codes << 21) + channel
    return codes


def _find_uniform_pixels(values: np.ndarray, radius: int, max_variation: int) -> np.ndarray:
    variation = apply_max_filter(values, radius) + apply_max_filter(-values, radius)
    return variation.max(0) <= max_variation


def _is_dithered(raster: images.Raster, values: np.ndarray) -> bool:
    """Detect dithering with the web palette, whose channel values are multiples of 51."""
    if raster.indices is None or (values % 51).any() or min(values.shape[1:]) < 16:
        return False
    left, middle, right = values[..., :-2], values[..., 1:-1], values[..., 2:]
    is_isolated = (left == right).all(0) & (np.abs(middle - left).max(0) == 51)
    return bool(is_isolated.mean() > 0.002)


def _has_soft_edges(values: np.ndarray, valid: np.ndarray) -> bool:
    """Return whether most edges pass through intermediate colors that fill no uniform window."""
    codes = _pack_channels(values)
    is_solid = np.isin(codes, np.unique(codes[_find_uniform_pixels(values, 1, 0)]))
    if is_solid[valid].all() or is_solid[valid].mean() < 0.3:
        return False
    is_ramp = np.zeros_like(is_solid)
    hard_edge_count = 0
    for rows, ramp_rows, solid_rows in (
        (values, is_ramp, is_solid),
        (values.swapaxes(1, 2), is_ramp.T, is_solid.T),
    ):
        differences = np.diff(rows)
        trend = np.sign(differences[..., :-1]) * np.sign(differences[..., 1:])
        ramp_rows[:, 1:-1] |= (trend.max(0) > 0) & (trend.min(0) >= 0)
        is_edge = np.abs(differences).max(0) > 1
        hard_edge_count += int((is_edge & solid_rows[:, :-1] & solid_rows[:, 1:]).sum())
    blends = codes[is_ramp & ~is_solid & valid]
    min_blend_count = max(hard_edge_count / 2, (~is_solid & valid).sum() / 10)
    return len(np.unique(blends)) > 1 and len(blends) > min_blend_count


def _recover_palette(
    values: np.ndarray, valid: np.ndarray, passes: Sequence[SearchPass]
) -> QuantizedMask | None:
    palette: list[np.ndarray] = []
    seed_indices = np.full(valid.shape, -1, np.int16)
    for radius, max_variation, min_separation in passes:
        is_uniform = _find_uniform_pixels(values, radius, max_variation) & valid & (seed_indices < 0)
        samples = values[:, is_uniform]
        _, first_samples, inverse, counts = np.unique(_pack_channels(samples), True, True, True)
        candidates = samples[:, first_samples].T
        nearest_indices = np.full(len(candidates), -1)
        nearest_distances = np.full(len(candidates), np.inf)
        for index in range(MAX_COLORS + 1):
            if index == len(palette):
                is_new = nearest_distances > min_separation
                if not is_new.any():
                    break
                palette.append(candidates[np.argmax(counts * is_new)])
            distances = np.abs(candidates - palette[index]).max(1, initial=0)
            nearest_indices[distances < nearest_distances] = index
            nearest_distances = np.minimum(nearest_distances, distances)
        if len(palette) > MAX_COLORS:
            return None
        # A uniform window that is far from its palette color may be ringing next to an edge.
        seed_indices[is_uniform] = np.where(nearest_distances <= max_variation, nearest_indices, -1)[inverse]
    if not palette:
        return None

    color_indices = np.zeros(valid.shape, np.int64)
    min_distances = np.full(valid.shape, np.inf, np.float32)
    float_values = values.astype(np.float32)
    for index, color in enumerate(palette):
        distances = np.sqrt(np.square(float_values - color.astype(np.float32)[:, None, None]).sum(0))
        distances += ~apply_max_filter(seed_indices == index, ARTIFACT_RADIUS) * np.float32(1024)
        color_indices[distances < min_distances] = index
        np.minimum(min_distances, distances, out=min_distances)
    colors = np.broadcast_to(np.stack(palette), (len(palette), 3))
    return QuantizedMask(colors, np.where(valid, color_indices, -1), False)
