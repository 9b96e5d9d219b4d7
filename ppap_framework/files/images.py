"""Image loading at a given size, cropping, resizing and conversion to PIL. A size is (height, width)."""

import io
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import InputError
from .image_discovery import files_under as files_under
from .raster import Raster, Size, compute_center_crop, describe_source, read_raster
from .raster import check_image_file as check_image_file


def photo(source: Any, size: Size) -> Tensor:
    """Load an RGB image, composite it over white, center-crop it and resize it.

    Args:
        source: A `Raster`, or any source that `read_raster` accepts.
        size: The output (height, width).

    Returns:
        (3, height, width) values in [0, 1].
    """
    raster = source if isinstance(source, Raster) else read_raster(source, size, photo=True)
    rgb = raster.values / (raster.white or 1)
    if not (rgb.min() >= -1e-3 and rgb.max() <= 1 + 1e-3):
        raise InputError(
            f"A photo must have 8- or 16-bit values, or floats in [0, 1], but {describe_source(source)} "
            f"spans {rgb.min():.3g} to {rgb.max():.3g}."
        )
    if raster.alpha is not None:
        rgb = rgb * raster.alpha + 1 - raster.alpha
    return center_crop_and_resize(rgb, size).clamp(0, 1).expand(3, -1, -1)


def read_weight_mask(source: Any, size: Size) -> Tensor:
    """Load a mask as per-pixel weights.

    Args:
        source: Any source that `read_raster` accepts. White or opaque pixels have weight 1.
        size: The output (height, width).

    Returns:
        (1, height, width) weights in [0, 1].
    """
    raster = read_raster(source, size)
    values = raster.values.amax(0, keepdim=True).nan_to_num(0, 0, 0).clamp_min(0)
    if raster.alpha is not None and raster.alpha.min() < raster.alpha.max():
        premultiplied = values * raster.alpha
        values = premultiplied if premultiplied.max() > 0 else raster.alpha
    if raster.loss:
        # Lossy compression leaves ringing in black regions, and any positive weight selects a pixel.
        values = values.where(values > values.max() / 8, 0)
    weights = center_crop_and_resize(values / values.max().clamp_min(1e-12), size)
    if not weights.max() > 0:
        raise InputError(
            f"The mask ({describe_source(source)}) is entirely black. Set the pixels to guide to white."
        )
    return weights


def center_crop_and_resize(
    values: Tensor, size: Size, mode: Literal["smooth", "nearest"] = "smooth"
) -> Tensor:
    """Center-crop to the aspect ratio of `size`, then resize.

    Args:
        values: (channels, H, W), with NaN at missing pixels.
        size: The output (height, width).
        mode: "smooth" interpolates bilinearly between the finite pixels; "nearest" does not interpolate.

    Returns:
        (channels, height, width). With "smooth", a pixel is NaN if at most 25% of its support is finite.
    """
    left, top, right, bottom = compute_center_crop((values.shape[1], values.shape[2]), size)
    cropped = values[None, :, top:bottom, left:right]
    if mode == "nearest":
        return F.interpolate(cropped, size, mode="nearest-exact")[0]
    is_finite = cropped.isfinite()
    if is_finite.all():
        return resize_batch(cropped, size)[0]
    finite_fraction = resize_batch(is_finite.float(), size)
    resized = resize_batch(cropped.where(is_finite, 0), size) / finite_fraction
    return resized.where(finite_fraction > 0.25, torch.nan)[0]


def resize_batch(batch: Tensor, size: Size) -> Tensor:
    """Resize differentiably with bilinear interpolation, and with antialiasing when downsampling.

    Args:
        batch: (batch, channels, H, W).
        size: The output (height, width).

    Returns:
        (batch, channels, height, width) in float32, or `batch` itself if it has that size.
    """
    height, width = batch.shape[-2:]
    if (height, width) == tuple(size):
        return batch
    return F.interpolate(batch.float(), size, mode="bilinear", antialias=size[0] < height or size[1] < width)


def limit_longest_side(size: Size | torch.Size, longest: int) -> Size:
    """Return `size`, scaled down at the same aspect ratio if a side exceeds `longest`."""
    scale = min(1.0, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def quantize_to_uint8(rgb: Tensor) -> Tensor:
    """Clamp a tensor of any shape to [0, 1] and round it to integers in [0, 255]."""
    return (rgb.float().clamp(0, 1) * 255).round().to(torch.uint8)


def to_pil(rgb: Tensor) -> Image.Image:
    """Convert a (1 or 3, H, W) tensor in [0, 1] to an 8-bit RGB image."""
    pixels = quantize_to_uint8(rgb.detach().cpu()).expand(3, -1, -1)
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def encode_png(image: Image.Image) -> bytes:
    """Return the content of a PNG file of `image`."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
