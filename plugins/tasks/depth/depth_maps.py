"""Convert depth maps of any unit and bit depth to targets, with missing and infinite values resolved."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ppap_framework import InputError, Map
from ppap_framework.config import Section, validate_settings
from ppap_framework.files import images
from ppap_framework.progress import emit_warning

from ..maps import apply_max_filter

FAR_PLANE_MARGIN = 0.1
"""On a linear scale, infinity is clamped to this fraction of the depth range behind the farthest point."""
SENTINEL_GAP_RATIO = 1000
"""A value that lies this many depth ranges beyond the scene is a sentinel and not a measurement."""
FAR_GAP_RATIO = 20
"""A distance that lies this many depth ranges beyond the scene is a background at infinity."""


class DepthMapOptions(Section):
    """The keywords of `ppap.Map` for a depth map."""

    near: Literal["bright", "dark"] | None = None
    """Whether near pixels have large values (`bright`) or small values (`dark`).

    The default is `bright` for 8-bit images and for float arrays in [0, 1]. Other sources have no default.
    """
    metric: bool = False
    """Whether the values are distances in any unit, as from a sensor. 0 is then a missing value."""
    invalid: float | None = Field(default=None, allow_inf_nan=True)
    """The value of missing pixels, in addition to NaN and transparency."""


def read_depth_map(depth_map: Map, size: images.Size, *, relative: bool, metric_teacher: bool) -> Tensor:
    """Read a depth map as a target.

    Args:
        depth_map: The source, with the keywords of `DepthMapOptions`.
        size: Height and width of the target.
        relative: Whether the task removes scale and shift before it compares maps.
        metric_teacher: Whether the teacher predicts distances.

    Returns:
        Shape (1, *size), NaN where missing. Near pixels have large values, unless both the map and the
        teacher are metric and `relative` is false.
    """
    options = validate_settings(DepthMapOptions, depth_map.how, "Map: ")
    source_name = images.describe_source(depth_map.source)
    if options.metric and options.near == "bright":
        raise InputError('Map: metric=True excludes near="bright", because near distances are small.')
    raster = images.read_raster(depth_map.source, size)
    if not raster.is_grayscale:
        raise InputError(f"{source_name} has color. Save the depth map as grayscale, or pass a ppap.Photo.")
    depth = raster.apply_alpha_mask(raster.values.median(0, keepdim=True).values)
    if options.near is None and not options.metric and not _is_display_image(depth_map.source, raster, depth):
        raise InputError(
            f"{source_name} has 16-bit, integer or float values, which may be distances or inverse depth. "
            'Pass ppap.Map(FILE, metric=True) for distances from a sensor, near="dark" if near values are '
            'small, or near="bright" if they are large, as in the maps that ppap writes. On the command '
            "line: --map FILE --how near=bright."
        )
    is_lossy = raster.loss > 0
    if options.invalid is not None:
        depth = _mask_value(depth, options.invalid, is_lossy)
    depth = depth.where(~_find_sentinel_values(-depth, SENTINEL_GAP_RATIO), torch.nan)

    if options.metric:
        depth = _mask_value(depth, 0, is_lossy)
        depth = depth.where(depth > 0, torch.nan)
        if metric_teacher and not relative:
            depth = _clamp_far_depth(depth, source_name)
        else:
            is_infinite = _find_sentinel_values(depth, SENTINEL_GAP_RATIO) & (depth >= 65535)
            depth = 1 / depth.where(~is_infinite, torch.inf)
    elif options.near == "dark":
        if "invalid" not in depth_map.how and _has_isolated_zeros(depth, is_lossy):
            emit_warning(
                f"Reading 0 in {source_name} as missing, because it is far below all other values. "
                "Pass invalid=0 to confirm, or invalid=None to keep it."
            )
            depth = _mask_value(depth, 0, is_lossy)
        depth = _clamp_far_depth(depth, source_name)
        depth = depth.nan_to_num(-torch.inf).max() - depth
    else:
        is_sentinel = _find_sentinel_values(depth, SENTINEL_GAP_RATIO)
        if (is_sentinel & depth.isfinite()).any():
            emit_warning(
                f"Reading {depth[is_sentinel].min():g} in {source_name} as missing, because it is far above "
                'all other values. If large values are far, pass near="dark" or metric=True.'
            )
        depth = depth.where(~is_sentinel, torch.nan)

    target = images.center_crop_and_resize(depth, size)
    valid = target[target.isfinite()]
    if not len(valid) or (relative and valid.max() - valid.min() <= 1e-5 * valid.abs().max()):
        raise InputError(f"{source_name} has no usable depth: all of its pixels are missing or equal.")
    return target


def _is_display_image(source: object, raster: images.Raster, depth: Tensor) -> bool:
    """Return whether the source has 8 bits, or is a float array in [0, 1]. Near is bright in such images."""
    if raster.white is not None or not isinstance(source, np.ndarray | Tensor):
        return raster.white == 255
    finite = depth[depth.isfinite()]
    return bool(((finite >= 0) & (finite <= 1)).all())


def _mask_value(depth: Tensor, value: float, is_lossy: bool) -> Tensor:
    """Replace `value` with NaN, together with the ringing and blur that lossy compression adds to it."""
    if not is_lossy:
        return depth.where(depth != value, torch.nan)
    difference = (depth - value).abs().numpy()
    is_missing = apply_max_filter(difference <= 2, 8) & (difference <= 16)
    return depth.where(~torch.from_numpy(apply_max_filter(is_missing, 1)), torch.nan)


def _has_isolated_zeros(distance: Tensor, is_lossy: bool) -> bool:
    """Return whether a gap separates the zeros from a continuous range of distances, as in sensor data."""
    if not (distance == 0).any():
        return False
    nonzero = _mask_value(distance, 0, is_lossy)
    levels = nonzero[nonzero.isfinite() & ~_find_sentinel_values(nonzero, FAR_GAP_RATIO)].unique()
    floor = 20 if is_lossy else 0  # `_mask_value` removes the levels below this.
    return len(levels) >= 32 and bool(levels[0] - floor > 0.1 * (levels[-1] - levels[0]))


def _find_sentinel_values(values: Tensor, gap_ratio: float) -> Tensor:
    """Return a mask of the values that are infinite, or `gap_ratio` depth ranges above the others."""
    levels = values[values.isfinite()].unique().double()
    if len(levels) < 4:
        return values == torch.inf
    lower, upper = levels[2:-1], levels[3:]
    # A sentinel is huge or one of the two largest levels. An object in front of a flat wall is neither.
    is_candidate = (upper >= levels[-2]) | (upper >= 1e6)
    # 16 bits cannot hold a wide gap. An 8-bit image scaled to 16 bits has multiples of 257 and no sentinel.
    is_saturated = (upper == 65535) & (levels % 257 != 0).any()
    min_gap = torch.where(is_saturated, min(gap_ratio, 3), gap_ratio) * (lower - levels[0])
    sentinels = upper[is_candidate & (upper - lower > min_gap)]
    return values >= (float(sentinels[0]) if len(sentinels) else torch.inf)


def _clamp_far_depth(distance: Tensor, source_name: str) -> Tensor:
    """Move a background at infinity to just behind the scene, so that it does not dominate the range."""
    is_far = _find_sentinel_values(distance, FAR_GAP_RATIO)
    scene = distance[~is_far & distance.isfinite()]
    if not is_far.any() or not len(scene):
        return distance
    far_value = distance[is_far].min()
    emit_warning(
        f"Reading {far_value:g} in {source_name} as a far background. "
        f"If it is a missing value, pass invalid={far_value:g}."
    )
    depth_range = float(scene.max() - scene.min()) or float(scene.max().abs()) or 1.0
    return distance.where(~is_far, scene.max() + FAR_PLANE_MARGIN * depth_range)
