"""Parse a box layout from a dict, a string or a file."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from ppap_framework import InputError, Map
from ppap_framework.config import validate_settings
from ppap_framework.files import fingerprint, parsing
from ppap_framework.files.images import Size, describe_source

from ..classes import find_class_index
from . import annotations
from .annotations import EDGE_TOLERANCE, Annotation, AnnotationOptions, JsonDocument

SYNONYMS = (
    ("airplane", "aeroplane", "plane"),
    ("motorcycle", "motorbike"),
    ("bicycle", "bike"),
    ("car", "automobile"),
    ("boat", "ship"),
    ("couch", "sofa"),
    ("tv", "tvmonitor", "tv monitor", "television"),
    ("dining table", "diningtable"),
    ("potted plant", "pottedplant"),
)
"""Equivalent class names in COCO, PASCAL VOC and CIFAR-10."""
EXAMPLE = 'such as {"horse": (0, 0.2, 0.5, 0.9)} or "horse:0,0.2,0.5,0.9"'
Layout = list[tuple[int | None, Sequence[float]]]
"""Pairs of a class index, or None for an ignored region, and a normalized (left, top, right, bottom) box."""


def read_layout(value: Any, class_names: tuple[str, ...], size: Size) -> Layout | None:
    """Read and validate a target of the boxes task.

    Args:
        value: A dict, a string or a file. A `Map` adds the keywords of `AnnotationOptions`.
        class_names: The detector's classes.
        size: The output's height and width, to whose aspect ratio an annotated image is cropped.

    Returns:
        The boxes, or None if `value` is a photo.
    """
    source, keywords = (value.source, value.how) if isinstance(value, Map) else (value, {})
    options = validate_settings(AnnotationOptions, keywords, "Map: ")
    content = _load_content(source, options, class_names, size)
    if isinstance(content, Annotation):
        return _convert_annotation(content, options, class_names, size, describe_source(source))
    if isinstance(value, Map) and (content is None or keywords):
        raise InputError(
            "For the boxes task, a Map is a COCO, labelme, PASCAL VOC or YOLO annotation file. "
            f"Pass a photo, or boxes {EXAMPLE}, without Map."
        )
    if content is None:
        return None
    layout: Layout = [
        (_resolve_label(label, class_names), _parse_box(label, box))
        for label, boxes in content.items()
        for box in _split_boxes(boxes)
    ]
    if not layout:
        raise InputError(f"A target needs at least one box, {EXAMPLE}.")
    return layout


def _load_content(
    source: Any, options: AnnotationOptions, class_names: Sequence[str], size: Size
) -> Annotation | Mapping[Any, Any] | None:
    """Return an annotation, the boxes of each class, or None for a photo."""
    if isinstance(source, Mapping):
        return annotations.read_json_annotation(JsonDocument(source), options, "The dict") or source
    if not isinstance(source, str | PathLike):
        return None
    path = Path(source)
    match path.suffix.lower():
        case ".json":
            document = annotations.load_json(path.expanduser())
            annotation = annotations.read_json_annotation(document, options, str(path))
            return annotation or _unwrap_json_layout(document.content, path)
        case ".txt":
            return annotations.read_yolo(path.expanduser(), options, class_names, size)
        case ".xml":
            return annotations.read_voc(path.expanduser(), options)
    if not isinstance(source, str) or fingerprint.is_file(source) or re.search(r"\.[a-zA-Z]\w*$", source):
        return None
    return parsing.parse_value(source) if source.lstrip().startswith("{") else _parse_text_layout(source)


def _convert_annotation(
    annotation: Annotation, options: AnnotationOptions, class_names: tuple[str, ...], size: Size, name: str
) -> Layout:
    boxes = annotation.crop_boxes(size)
    if annotation.boxes and not boxes:
        raise InputError(f"No box of {name} lies inside the center crop to the output's aspect ratio.")
    replacements = {str(label): new_label for label, new_label in (options.classes or {}).items()}
    layout: Layout = []
    for label, edges in boxes:
        if label is None:
            layout.append((None, edges))
        elif (new_label := replacements.get(str(label), label)) is not None:
            try:
                layout.append((_resolve_label(new_label, class_names), edges))
            except InputError as error:
                raise InputError(
                    f"{name}: {error} Rename or omit it: ppap.Map(FILE, classes={{{label!r}: NAME or None}})."
                ) from None
    return layout


def _unwrap_json_layout(content: Any, path: Path) -> Mapping[Any, Any]:
    if isinstance(content, list) and any(isinstance(item, dict) and "bbox" in item for item in content[:1]):
        raise InputError(
            f"{path} lists COCO results, which have no class names or image sizes. Pass a COCO annotation "
            "file, with images, annotations and categories."
        )
    if isinstance(content, list) and len(content) != 1:
        raise InputError(
            f"{path} lists {len(content)} entries, but a target is the boxes of one image, {EXAMPLE}. "
            "For one layout per image, use --targets or pass the loaded list as the target."
        )
    layout = content[0] if isinstance(content, list) else content
    if not isinstance(layout, dict):
        raise InputError(f"{path} must contain the boxes of each class, {EXAMPLE}.")
    return layout


def _parse_text_layout(text: str) -> Mapping[str, Any]:
    """Parse `horse:0,0.2,0.5,0.9; dog:0.5,0.5,1,1`, with any brackets and separators around the numbers."""
    name_pattern, edges_pattern = r"[^:=;,\n]+", r"[-+\d.,\s()\[\]]+"
    entry_pattern = rf"({name_pattern})[:=]({edges_pattern});?\s*"
    if not re.fullmatch(rf"(?:(?>{entry_pattern}))+", text):
        raise InputError(f"{text!r:.80} is neither a file nor a list of boxes, {EXAMPLE}.")
    layout: dict[str, list[Any]] = {}
    for label, edges in re.findall(entry_pattern, text):
        layout.setdefault(label.strip(), []).append(re.findall(r"[-+\d.]+", edges))
    return layout


@lru_cache(maxsize=4096, typed=True)
def _resolve_label(label: Any, class_names: tuple[str, ...]) -> int:
    return find_class_index(label, _add_synonyms(class_names))


def _add_synonyms(class_names: Sequence[str]) -> list[str]:
    """Append to each name its synonyms, except those that name another class."""
    keys = [name.casefold().replace("_", " ") for name in class_names]
    synonyms = {name: [other for other in group if other not in keys] for group in SYNONYMS for name in group}
    return [", ".join([name, *synonyms.get(key, ())]) for name, key in zip(class_names, keys, strict=True)]


def _split_boxes(value: Any) -> list[Any]:
    """Return a list of boxes, given one box or several."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nested = isinstance(value, list | tuple) and all(
        hasattr(item, "__len__") and not isinstance(item, str) for item in value
    )
    return list(value) if is_nested else [value]


def _parse_box(label: Any, value: Any) -> list[float]:
    try:
        edges = [] if isinstance(value, str | Mapping) else [float(edge) for edge in value]
    except (TypeError, ValueError):
        edges = []
    if len(edges) != 4 or not all(map(math.isfinite, edges)):
        raise InputError(
            f"A box of {label!r} must be four numbers (left, top, right, bottom), but got {value!r:.60}."
        )
    left, top, right, bottom = edges
    description = f"The box ({left:g}, {top:g}, {right:g}, {bottom:g}) of {label!r}"
    if min(edges) < -EDGE_TOLERANCE or max(edges) > 1 + EDGE_TOLERANCE:
        raise InputError(
            f"{description} lies outside the image. Edges are normalized to [0, 1]: divide pixels by the "
            "image's width and height."
        )
    if left >= right or top >= bottom:
        raise InputError(
            f"{description} is empty. The order is left, top, right, bottom, from the top left corner; the "
            "last two are edges, not a width and a height."
        )
    return [min(max(edge, 0.0), 1.0) for edge in edges]
