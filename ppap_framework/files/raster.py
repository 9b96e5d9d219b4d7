"""Decoding of image files, PIL images, arrays and tensors into float tensors."""

import io
import math
import re
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps
from torch import Tensor

from ..errors import InputError, format_exception
from ..progress import emit_warning

MAX_PIXELS = 80_000_000
WORKING_PIXELS = 4_000_000
"""A source with more pixels is downsampled before conversion to floats, if the requested size allows."""
Size = tuple[int, int]
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Raster:
    """The decoded pixels of an image, with the metadata needed to interpret them."""

    values: Tensor
    """(1 or 3, H, W) in float32, in the source's units."""
    alpha: Tensor | None
    """(1, H, W) opacity in [0, 1]."""
    white: float | None
    """255 or 65535 for an unsigned 8- or 16-bit source, otherwise None."""
    indices: Tensor | None = None
    """(1, H, W) palette indices, if the source has a palette. `values` then holds their colors."""
    palette: Tensor | None = None
    """(entries, 3) palette colors, including unused entries."""
    loss: float = 0.0
    """The quantization step of lossy compression in uniform regions, in 8-bit levels; 0 if lossless."""

    @property
    def is_grayscale(self) -> bool:
        """Whether the opaque pixels have equal channels, within 4 levels of compression error for 8 bits."""
        channel_difference = (self.values - self.values[:1]).abs().nan_to_num(0)
        if self.alpha is not None:
            channel_difference = channel_difference * (self.alpha > 0.5)
        return float(channel_difference.max()) <= (4 if self.white == 255 else 0)

    def apply_alpha_mask(self, values: Tensor) -> Tensor:
        """Return `values`, shaped (channels, H, W), with NaN where the source is transparent."""
        return values if self.alpha is None else values.where(self.alpha > 0.5, torch.nan)


def describe_source(source: Any) -> str:
    """Return the path of an image source, or its type name, for error messages."""
    return str(source) if isinstance(source, str | PathLike) else f"the {type(source).__name__}"


@cache
def list_formats() -> tuple[str, ...]:
    """Register the HEIF decoder, and return the formats that Pillow decodes without external programs."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    unsupported_formats = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
    return tuple(name for name in Image.ID if name not in unsupported_formats)


def read_raster(source: Any, size: Size | None = None, *, photo: bool = False) -> Raster:
    """Decode an image and apply its EXIF orientation.

    Args:
        source: An image or `.npy` file, a PIL image, or an array or tensor shaped (H, W), (C, H, W) or
            (H, W, C).
        size: The (height, width) that the caller will crop and resize to. If given, a source with more than
            `WORKING_PIXELS` is cropped and subsampled first, which bounds memory and preserves values.
        photo: Whether to apply the ICC profile, and to downsample by averaging.

    Returns:
        The pixels in the source's units.

    Raises:
        InputError: `source` is missing or invalid, or has more than `MAX_PIXELS`.
    """
    if not isinstance(source, str | PathLike | Image.Image | np.ndarray | Tensor):
        raise InputError(
            f"Expected an image file, a PIL image, an array or a tensor, but got {source!r:.60}."
        )
    try:
        if isinstance(source, Tensor):
            tensor = source.detach().cpu()
            array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            return _decode_array(array, size, channels_first=True)
        if isinstance(source, np.ndarray):
            return _decode_array(source, size)
        if isinstance(source, Image.Image):
            return _decode_pil_image(source, size, photo)
        path = Path(source).expanduser()
        if path.suffix.lower() == ".npy":
            return _decode_array(np.load(path, mmap_mode="r", allow_pickle=False), size)
        with Image.open(path, formats=list_formats()) as image:
            return _decode_pil_image(image, size, photo)
    except FileNotFoundError:
        raise InputError(f"There is no file {source}.") from None
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read {describe_source(source)} as an image ({format_exception(error)})."
        ) from error


def check_image_file(path: Path) -> None:
    """Raise `InputError` unless `path` has a valid image header with at most `MAX_PIXELS`."""
    try:
        with Image.open(path, formats=list_formats()) as image:
            _plan_downsampling((image.height, image.width), None)
    except (OSError, ValueError, Image.DecompressionBombError):
        read_raster(path, (1, 1))


def compute_center_crop(shape: Size, size: Size) -> Box:
    """Return (left, top, right, bottom) of the largest centered box in `shape` with the aspect of `size`."""
    scale = min(shape[0] / size[0], shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    return left, top, left + width, top + height


def _plan_downsampling(shape: Size, size: Size | None) -> tuple[Box, Size] | None:
    """Check `MAX_PIXELS`, and return the crop box and new size of a source above `WORKING_PIXELS`."""
    if not 0 < math.prod(shape) <= MAX_PIXELS:
        raise ValueError(f"it has {shape[1]} x {shape[0]} pixels, and the limit is {MAX_PIXELS:,}")
    if size is None or math.prod(shape) <= WORKING_PIXELS:
        return None
    left, top, right, bottom = box = compute_center_crop(shape, size)
    # An odd multiple of `size` retains the pixels that a direct nearest-neighbor resize would select.
    multiple = max(1, math.isqrt(WORKING_PIXELS // math.prod(size)) - 1) | 1
    return box, (min(size[0] * multiple, bottom - top), min(size[1] * multiple, right - left))


def _decode_array(array: np.ndarray, size: Size | None = None, channels_first: bool = False) -> Raster:
    shape = array.shape
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim == 2:
        array = array[None]
    elif array.ndim == 3 and array.shape[2] <= 4 and not (channels_first and len(array) <= 4):
        array = array.transpose(2, 0, 1)
    if array.ndim != 3 or len(array) > 4 or array.dtype.kind not in "buif":
        raise ValueError(f"expected numbers shaped (H, W), (C, H, W) or (H, W, C), but got {shape}")
    if plan := _plan_downsampling(array.shape[1:], size):
        (left, top, right, bottom), (height, width) = plan
        rows = top + (np.arange(height) + 0.5) * (bottom - top) / height
        columns = left + (np.arange(width) + 0.5) * (right - left) / width
        array = array[:, rows.astype(int)[:, None], columns.astype(int)]
    white = float(np.iinfo(array.dtype).max) if array.dtype.kind == "u" and array.itemsize <= 2 else None
    with np.errstate(over="ignore"):  # Values beyond the range of float32 become infinite.
        values = torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
    if len(values) in (2, 4):
        return Raster(values[:-1], values[-1:] / (white or 1), white)
    return Raster(values, None, white)


def _decode_pil_image(image: Image.Image, size: Size | None, photo: bool) -> Raster:
    if not photo and (pixels := _decode_16_bit_channels(image, size)) is not None:
        return _decode_array(pixels)
    quantization_step, is_netpbm = _estimate_quantization_step(image), image.format == "PPM"
    image = _downsample_and_orient(image, size, photo)
    if image.mode[0] in "IF":
        array = np.asarray(image)
        raster = _decode_array(array.astype(np.uint16) if is_netpbm and image.mode == "I" else array)
        if "transparency" in image.info:
            return replace(raster, alpha=(raster.values != image.info["transparency"]).float())
        return raster
    base_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    converted = image.convert(base_mode + "A" * image.has_transparency_data)
    # A map's pixel values are data, so its ICC profile is ignored. CMYK has no RGB values without one.
    if image.info.get("icc_profile") and (photo or image.mode == "CMYK"):
        converted = _convert_to_srgb(image, converted)
    raster = replace(_decode_array(np.asarray(converted)), loss=quantization_step)
    if image.mode != "P":
        return raster
    palette = torch.tensor(image.getpalette() or []).view(-1, 3)
    return replace(raster, indices=torch.tensor(np.asarray(image))[None].float(), palette=palette)


def _downsample_and_orient(image: Image.Image, size: Size | None, use_averaging: bool) -> Image.Image:
    """Downsample before applying the EXIF orientation, which copies the image."""
    _plan_downsampling((image.height, image.width), None)
    image.load()  # Some decoders apply the EXIF orientation while loading, and remove the tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if size and orientation in (5, 6, 7, 8):
        size = size[1], size[0]
    if plan := _plan_downsampling((image.height, image.width), size):
        box, (height, width) = plan
        use_averaging = use_averaging and not image.mode.startswith("I;") and "transparency" not in image.info
        image = image.resize((width, height), Image.Resampling["BOX" if use_averaging else "NEAREST"], box)
    return ImageOps.exif_transpose(image)


def _decode_16_bit_channels(image: Image.Image, size: Size | None) -> np.ndarray | None:
    """Return the (H, W, C) pixels of a multichannel 16-bit file, or None for any other image."""
    tiles, filename = getattr(image, "tile", None), getattr(image, "filename", None)
    if not tiles or not filename:
        return None
    arguments = tiles[0].args
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", str(raw_mode)):
        return None

    def decode_as(raw_mode: str) -> np.ndarray:
        with Image.open(filename) as reopened:
            reopened.seek(image.tell())
            reopened.tile = [_replace_raw_mode(tile, raw_mode) for tile in tiles]
            return np.asarray(_downsample_and_orient(reopened, size, False)).astype(np.uint16)

    if raw_mode == "LA;16B":  # Four bytes per pixel, so decoding as RGBA returns all of them.
        pixel_bytes = decode_as("RGBA")
        return pixel_bytes[..., ::2] << 8 | pixel_bytes[..., 1::2]
    # Pillow keeps only the high bytes. Decoding with the opposite byte order returns the low bytes.
    swapped_mode = raw_mode[:-1] + ("L" if raw_mode[-1] == "B" else "B")
    return decode_as(raw_mode) << 8 | decode_as(swapped_mode)


def _replace_raw_mode(tile: Any, raw_mode: str) -> Any:
    arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
    return tile._replace(args=arguments)


def _estimate_quantization_step(image: Image.Image) -> float:
    if tables := getattr(image, "quantization", None):
        return min(tables.items())[1][0] / 8  # The DC coefficient of a JPEG block is 8 times its mean.
    is_lossy = image.format in ("AVIF", "HEIF") or image.info.get("compression") == "jpeg"
    if image.format == "WEBP" and (filename := getattr(image, "filename", None)):
        with Path(filename).open("rb") as file:
            file.seek(12)
            while (chunk := file.read(8)) and not chunk.startswith(b"VP8 "):
                length = int.from_bytes(chunk[4:], "little")
                file.seek(length + length % 2, io.SEEK_CUR)
        is_lossy = bool(chunk)
    return 2.0 if is_lossy else 0.0


def _convert_to_srgb(image: Image.Image, converted: Image.Image) -> Image.Image:
    """Apply the ICC profile of `image`. `converted` is `image` in L or RGB mode without the profile."""
    source_image = image if image.mode == "CMYK" else converted.convert(converted.mode.removesuffix("A"))
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if profile.profile.xcolor_space.strip() == "RGB":  # Grayscale files may have an RGB profile.
            source_image = converted.convert("RGB")
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), source_image.mode, "RGB")
        srgb = transform.apply(source_image)
    except (OSError, ImageCms.PyCMSError):
        emit_warning("An image has an invalid or mismatched ICC profile, so it is read as sRGB.")
        return converted
    if converted.mode.endswith("A"):
        srgb.putalpha(converted.getchannel("A"))
    return srgb
