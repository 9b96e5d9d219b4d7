"""Convert a grayscale, palette or RGB mask to class indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from ppap_framework import InputError, Map
from ppap_framework.config import Section, validate_settings
from ppap_framework.files import images
from ppap_framework.progress import emit_warning

from ..classes import find_class_index
from . import conventions
from .color_quantization import QuantizedMask, quantize_mask
from .conventions import CITYSCAPES_IDS, CLASS_COUNTS, IGNORED, UNLISTED, VOC_VOID_COLOR, Color, Convention

Key = int | str | tuple[int, int, int]
VOID_VALUES = (255, 65535, -1, -100)
"""The ignore index of 8-bit masks, 16-bit masks, signed masks and PyTorch's losses."""
MAX_ARTIFACT_AREA = 0.002
"""A color that belongs to no class is an artifact if it covers at most this fraction of the mask."""
MAX_INDEX_SPACING = 32
"""Gray levels that are closer than this are class indices, so an adjacent level may be another class."""
CONVENTION_DESCRIPTIONS = {
    "indices": "the backbone's class indices, from 0",
    "one_based": "class indices from 1, with 0 unlabeled",
    "ade20k": "ADE20K's label values, from 1, with 0 unlabeled",
    "cityscapes": "Cityscapes' labelIds",
}


class MaskOptions(Section):
    """The keywords of `ppap.Map` for a mask. A key is a pixel value, or a color such as "#ff0000"."""

    classes: dict[Key, int | str] | None = None
    """The class of each value or color. Other pixels have none of these classes."""
    ignore: Key | None = 255
    """The value or color of the pixels that neither the loss nor the metric counts."""
    convention: Convention | None = None
    """The dataset whose values and colors the mask uses, if it is not the backbone's training dataset."""
    unlisted: Literal["exclude", "ignore"] = "exclude"
    """With `classes`, whether the other pixels exclude the listed classes or are unconstrained."""
    assume_indices: bool = False
    """Read values as class indices even in a 0/1 mask or under a `label_offset`. Migrated runs set it."""


def read_mask(
    mask: Map, class_names: Sequence[str], size: images.Size, label_offset: int = 0
) -> tuple[Tensor, list[int]]:
    """Read a mask as class indices.

    Args:
        mask: The source, with the keywords of `MaskOptions`.
        class_names: The teacher's classes.
        size: Height and width of the result.
        label_offset: The pixel value of class 0 in the teacher's training masks, 0 or 1.

    Returns:
        Class indices shaped (1, *size), which may be `IGNORED` or `UNLISTED`, and the classes that
        `UNLISTED` excludes.
    """
    options = validate_settings(MaskOptions, mask.how, "Map: ")
    source_name = images.describe_source(mask.source)
    if options.classes and options.convention:
        raise InputError("Map: classes= and convention= are mutually exclusive.")
    class_count = CLASS_COUNTS.get(options.convention or "", len(class_names))
    if class_count != len(class_names):
        raise InputError(
            f"Map: {options.convention} has {class_count} classes, but the backbone has "
            f"{len(class_names)}. Name the mask's classes with classes=."
        )
    raster = _convert_colors_to_8_bits(images.read_raster(mask.source, size))
    valid = raster.apply_alpha_mask(raster.values[:1]).isfinite()[0]
    if ((raster.values != raster.values.round()) & valid).any():
        raise InputError(f"{source_name} has non-integer values. Pass class indices, or a ppap.Photo.")
    if not valid.any():
        raise InputError(f"Every pixel of {source_name} is transparent or missing.")
    quantized = quantize_mask(raster, valid.numpy(), _compute_level_spacing(options) < MAX_INDEX_SPACING)
    if quantized is None:
        raise InputError(f"{source_name} is not a mask: it has no uniform regions. Pass a ppap.Photo.")

    mapper = _ColorToClassMapper(mask.source, raster, quantized, options, class_names, label_offset)
    listed_classes = sorted(
        {find_class_index(name, class_names) for name in (options.classes or {}).values()}
    )
    color_classes = mapper.map_listed_classes() if options.classes else mapper.map_by_convention()
    if options.unlisted == "ignore" or len(listed_classes) == len(class_names):
        color_classes[color_classes == UNLISTED] = IGNORED
    # Transparent pixels have the color index -1, which selects the appended element.
    pixel_classes = torch.from_numpy(np.append(color_classes, IGNORED)[quantized.color_indices])
    indices = images.center_crop_and_resize(pixel_classes[None].float(), size, "nearest").long()
    if (indices == IGNORED).all():
        raise InputError(
            f"Every pixel of {source_name} is ignored after the center crop to the output's aspect ratio. "
            "If white is an object, pass classes={255: NAME}."
        )
    return indices, listed_classes


def _convert_colors_to_8_bits(raster: images.Raster) -> images.Raster:
    """Scale 16-bit colors, and float colors in [0, 1], to the 8 bits in which keys are given."""
    if raster.white == 255 or raster.is_grayscale:
        return raster
    white = raster.white or 1
    if not white / 256 < raster.values.nan_to_num(0).max() <= white:
        return raster
    return replace(raster, values=(raster.values * (255 / white)).round(), white=255)


def _parse_key(key: Key) -> int | Color:
    if not isinstance(key, str):
        return key
    if key.strip().removeprefix("-").isdecimal():
        return int(key)
    try:
        return ImageColor.getrgb(f"rgb{key}" if key.startswith("(") else key.strip())[:3]
    except ValueError:
        raise InputError(f"Map: {key!r} is neither a pixel value nor a color.") from None


def _compute_level_spacing(options: MaskOptions) -> int:
    """Return the smallest difference between the gray levels that `classes` implies."""
    levels = {0, *(int(np.max(_parse_key(key))) for key in options.classes or ())}
    return int(np.diff(sorted(levels)).min()) if len(levels) > 1 else 1


def _format_color(color: np.ndarray) -> str:
    return "#" + "".join(f"{channel:02x}" for channel in color.tolist())


@dataclass(frozen=True)
class _ColorToClassMapper:
    """Assigns a class to each color of a quantized mask. All arrays have one row for each color."""

    source: Any
    raster: images.Raster
    mask: QuantizedMask
    options: MaskOptions
    class_names: Sequence[str]
    label_offset: int

    @property
    def source_name(self) -> str:
        return images.describe_source(self.source)

    @property
    def is_grayscale(self) -> bool:
        return not np.ptp(self.mask.colors, axis=1).any()

    @property
    def has_explicit_ignore(self) -> bool:
        return "ignore" in self.options.model_fields_set

    @property
    def tolerance(self) -> int:
        """The largest channel error of a matching color. Palette quantizers shift lossless colors too."""
        return 8 if self.mask.is_exact else 24

    def map_listed_classes(self) -> np.ndarray:
        """Return each color's class according to `classes=`."""
        key_classes = {
            _parse_key(key): find_class_index(name, self.class_names)
            for key, name in (self.options.classes or {}).items()
        }
        values = self._select_values([key for key in key_classes if isinstance(key, int)])
        classes = np.full(len(values), UNLISTED)
        absent_keys = []
        for key, class_index in key_classes.items():
            matches = self._match_key(key, values)
            classes[matches] = class_index
            if not matches.any():
                absent_keys.append(key)
        # One `classes=` may serve many masks, so an absent key is an error only beside an unlisted region.
        areas = self.mask.area_fractions
        is_region = self.mask.colors.any(1) & (areas > MAX_ARTIFACT_AREA) & ~self._find_ignored(values)
        if absent_keys and (len(absent_keys) == len(key_classes) or is_region[classes == UNLISTED].any()):
            largest = self.mask.colors[np.argsort(-areas)[:8]]
            listing = ", ".join(str(rgb[0]) if self.is_grayscale else _format_color(rgb) for rgb in largest)
            raise InputError(
                f"{self.source_name} has no pixel of the value or color {absent_keys[0]!r}. It has {listing}."
            )
        if not self.has_explicit_ignore:
            classes[self._find_void(values) & (classes == UNLISTED)] = IGNORED
        elif self.options.ignore is not None:
            if _parse_key(self.options.ignore) in key_classes:
                raise InputError(f"Map: {self.options.ignore!r} is both ignore= and a key of classes=.")
            classes[self._find_ignored(values)] = IGNORED
        return classes

    def _find_void(self, values: np.ndarray) -> np.ndarray:
        """Select the default void values. White is a region in a color mask or a black and white mask."""
        levels = self._get_gray_levels()
        if not np.isnan(levels).any():
            return self._find_ignored(values) & (not self._is_black_and_white(values))
        is_void = np.abs(self.mask.colors - VOC_VOID_COLOR).max(1) <= self.tolerance
        if self._has_ordered_palette():
            is_void |= self.mask.palette_indices == 255
        return is_void

    def _select_values(self, keys: list[int]) -> np.ndarray:
        """Return the gray levels, VOC color indices or palette indices, whichever match the most `keys`."""
        candidates = [self._get_gray_levels()]
        voc_indices, errors = self._find_nearest_classes(conventions.build_color_table("voc", 255))
        if not self.is_grayscale and self._is_within_tolerance(errors):
            candidates.append(np.where(voc_indices == IGNORED, 255, voc_indices))
        if self.mask.palette_indices is not None:
            position = 0 if self._has_ordered_palette() else len(candidates)
            candidates.insert(position, self.mask.palette_indices)
        return max(candidates, key=lambda values: sum(self._match_key(key, values).any() for key in keys))

    def _get_gray_levels(self) -> np.ndarray:
        """Return each color's gray level, or NaN if it is not gray."""
        colors = self.mask.colors
        max_chroma = 0 if self.mask.is_exact else self.tolerance
        return np.where(np.ptp(colors, axis=1) <= max_chroma, np.median(colors, axis=1), np.nan)

    def _match_key(self, key: int | Color, values: np.ndarray) -> np.ndarray:
        """Select the color nearest to `key`, and the near duplicates that compression creates."""
        spacing = _compute_level_spacing(self.options)
        if isinstance(key, int):
            errors = np.nan_to_num(np.abs(values - key), nan=np.inf)
            tolerance = 0 if self.mask.is_exact else min(self.tolerance, (spacing - 1) // 2)
        else:
            errors = np.abs(self.mask.colors - key).max(1)
            tolerance = self.tolerance
        has_indices = self.is_grayscale and spacing < MAX_INDEX_SPACING
        duplicate_margin = 0 if self.mask.is_exact or has_indices else 8
        return errors <= min(tolerance, errors.min() + duplicate_margin)

    def _find_ignored(self, values: np.ndarray) -> np.ndarray:
        if not self.has_explicit_ignore:
            # Ringing is clipped at 255, so compressed white is slightly darker.
            is_compressed_white = (not self.mask.is_exact) & (values >= 250) & (values < 255)
            return np.isin(values, VOID_VALUES) | is_compressed_white
        if self.options.ignore is None:
            return np.zeros(len(values), bool)
        return self._match_key(_parse_key(self.options.ignore), values)

    def _find_nearest_classes(self, table: dict[Color, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the class of the nearest color in `table`, and the largest channel error."""
        offsets = (self.mask.colors[:, None] - np.array(list(table))).astype(float)
        nearest = np.square(offsets).sum(2).argmin(1)
        errors = np.abs(offsets[np.arange(len(nearest)), nearest]).max(1)
        return np.array(list(table.values()))[nearest], errors

    def _is_within_tolerance(self, errors: np.ndarray) -> bool:
        return bool(self.mask.area_fractions[errors > self.tolerance].sum() <= MAX_ARTIFACT_AREA)

    def _has_ordered_palette(self) -> bool:
        """Return whether the palette has unused colors, which a quantizer does not produce."""
        used_indices, palette = self.mask.palette_indices, self.raster.palette
        if used_indices is None or palette is None:
            return False
        if len(palette) >= 216 and len(palette.unique(dim=0)) == 216 and not (palette % 51).any():
            return False  # The web palette.
        trailing_colors = palette[int(used_indices.max()) + 1 :]
        transparent_count = int(self.raster.alpha is not None)
        has_gaps = used_indices.max() >= len(used_indices) + transparent_count
        return bool(has_gaps or trailing_colors.any(1).sum() > transparent_count)

    def map_by_convention(self) -> np.ndarray:
        """Return each color's class. Colors take precedence over palette indices, which encoders reorder."""
        palette_indices = self.mask.palette_indices
        ordered_indices = palette_indices if self._has_ordered_palette() else None
        levels = self._get_gray_levels()
        if self.options.convention == "indices" and palette_indices is not None and not self.is_grayscale:
            return self._map_values(palette_indices)
        classes, errors = self._map_colors()
        if self.is_grayscale:
            # VOC's car and ADE20K's wall are gray, so an RGB mask may have no other color.
            is_rgb = len(self.raster.values) == 3 and self.options.convention != "indices"
            if is_rgb and errors.max() <= 3 and (levels[classes != IGNORED] >= 64).any():
                return classes
            in_range = ((levels <= max(len(self.class_names), 33)) | (levels == 255)).all()
            levels_are_labels = in_range and len(set(levels)) == len(levels) and set(levels) != {0, 255}
            if ordered_indices is not None and not levels_are_labels:
                return self._map_values(ordered_indices)
            return self._map_values(levels)
        # Class indices stored in one channel are nearly black, and must not match the background color.
        brightness = self.mask.colors.max(1)
        is_nearly_black = self.mask.is_exact & (brightness > 0) & (brightness <= self.tolerance)
        errors = np.where(is_nearly_black, np.inf, errors)
        has_duplicate_colors = len(np.unique(self.mask.colors, axis=0)) < len(classes)
        if self._is_within_tolerance(errors) and not (has_duplicate_colors and ordered_indices is not None):
            return np.where(errors > self.tolerance, IGNORED, classes)
        if ordered_indices is not None:
            return self._map_values(ordered_indices)
        unknown_areas = self.mask.area_fractions * (errors > self.tolerance)
        color = _format_color(self.mask.colors[np.argmax(unknown_areas)])
        hint = "" if palette_indices is None else ' For a palette in class order, pass convention="indices".'
        raise InputError(
            f'{self.source_name} has the color {color}. Name its class: classes={{"{color}": NAME}}.{hint}'
        )

    def _map_colors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return classes and errors under the dataset's palette or VOC's, whichever is closer."""
        datasets = [self.options.convention or conventions.identify_dataset(self.class_names), "voc"]
        tables = [conventions.build_color_table(dataset, len(self.class_names)) for dataset in datasets]
        is_ignored = self._find_ignored(self._get_gray_levels()) & self.has_explicit_ignore
        weights = self.mask.area_fractions * ~is_ignored
        classes, errors = min(map(self._find_nearest_classes, tables), key=lambda match: match[1] @ weights)
        if self.has_explicit_ignore and self.options.ignore is not None:
            ignored_key = _parse_key(self.options.ignore)
            if isinstance(ignored_key, int):
                is_ignored |= (classes == ignored_key) & (errors <= self.tolerance)
        return np.where(is_ignored, IGNORED, classes), errors * ~is_ignored

    def _map_values(self, values: np.ndarray) -> np.ndarray:
        is_ignored = self._find_ignored(values)
        if not self.has_explicit_ignore and self._is_black_and_white(values):
            raise InputError(
                f"{self.source_name} is black and white. Pass classes={{255: NAME}}, or ignore=255."
            )
        if self.raster.loss > 1:
            raise InputError(
                f"{self.source_name} is too compressed to distinguish adjacent class indices. "
                "Save it as PNG, or name its gray levels with classes=."
            )
        if not self.mask.is_exact:
            emit_warning(f"{self.source_name} has soft edges; class indices are read from uniform regions.")
        labels = {int(value) for value in values[~is_ignored]}
        is_binary = 1 in labels and labels <= {0, 1} and len(self.class_names) > 2
        if is_binary and not self.options.convention and not self.options.assume_indices:
            raise InputError(
                f"{self.source_name} is a binary mask, so the class of the value 1 is ambiguous. Pass "
                f'classes={{1: NAME}}, or convention="indices" if it is {self.class_names[1]!r}.'
            )
        convention = self.options.convention or self._infer_convention(labels, 255 in values)
        table = conventions.build_value_table(convention, len(self.class_names))
        if unknown_labels := labels - table.keys():
            label = max(unknown_labels)
            raise InputError(
                f"{self.source_name} has the value {label}, but the classes range from 0 to {max(table)}. "
                f"Pass classes={{{label}: NAME}} or ignore={label}."
            )
        return np.where(is_ignored, IGNORED, [table.get(int(value), IGNORED) for value in values])

    def _is_black_and_white(self, values: np.ndarray) -> bool:
        tolerance = 0 if self.mask.is_exact else 2
        is_black = values <= tolerance
        is_white = (np.abs(values - (self.raster.white or 255)) <= tolerance) | (values == 255)
        return bool(is_black.any() and is_white.any() and (is_black | is_white).all())

    def _infer_convention(self, labels: set[int], has_void: bool) -> str:
        """Choose between the label values of a dataset's files and the class indices of its models."""
        dataset = conventions.identify_dataset(self.class_names)
        if dataset == "voc":
            if not self.label_offset or self.options.assume_indices:
                return "indices"
            dataset = "one_based"
        stem = Path(self.source).stem.casefold() if isinstance(self.source, str | PathLike) else ""
        convention: str | None
        exceeds_indices = max(labels, default=0) >= len(self.class_names)
        if exceeds_indices or (dataset == "cityscapes" and "labelids" in stem):
            convention = dataset
        elif dataset in ("ade20k", "one_based"):
            # Such files contain no 255, but training code maps 0 to 255. An array may be a prediction.
            convention = None if has_void or isinstance(self.source, np.ndarray | Tensor) else dataset
        else:
            label_ids = set(CITYSCAPES_IDS)
            has_road = CITYSCAPES_IDS[0] in labels
            fits_label_ids = labels <= label_ids or (has_road and labels <= label_ids | set(range(7)))
            convention = None if fits_label_ids and not has_void and "trainid" not in stem else "indices"
        if convention is None:
            raise InputError(
                f'{self.source_name} is ambiguous. Pass convention="{dataset}" for '
                f'{CONVENTION_DESCRIPTIONS[dataset]}, or convention="indices" for '
                f"{CONVENTION_DESCRIPTIONS['indices']}."
            )
        alternative = "indices" if convention == dataset else dataset
        emit_warning(
            f"Reading {self.source_name} as {CONVENTION_DESCRIPTIONS[convention]}. "
            f'Pass convention="{convention}" to confirm, or convention="{alternative}" to override.'
        )
        return convention
