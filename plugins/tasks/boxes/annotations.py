"""Read the boxes of one image from a COCO, labelme, PASCAL VOC or YOLO annotation file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml
from PIL import ExifTags, Image

from ppap_framework import InputError
from ppap_framework.config import Section
from ppap_framework.errors import format_exception, format_suggestions
from ppap_framework.files import parsing, raster
from ppap_framework.progress import emit_warning

YOLO_NAME_FILES = ("classes.txt", "data.yaml", "data.yml", "dataset.yaml", "obj.names")
YOLO_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic")
EDGE_TOLERANCE = 0.02
"""The distance by which a rounded normalized coordinate may lie outside [0, 1]."""


class AnnotationOptions(Section):
    """The keywords of `ppap.Map` for an annotation file."""

    image: int | str | Path | None = None
    """COCO: the id or file name of the image. YOLO: the path of the image, for its aspect ratio."""
    names: str | Path | list[str] | None = None
    """YOLO: the class names, or the path of a `classes.txt` or `data.yaml`."""
    classes: dict[int | str, int | str | None] | None = None
    """The detector's class for a label of the file. None omits the label's boxes."""


class AnnotatedBox(NamedTuple):
    label: int | str | None
    """None for a region that is ignored, such as a COCO crowd."""
    edges: Sequence[float]
    """Left, top, right and bottom, in pixels of the annotated image."""


@dataclass(frozen=True)
class Annotation:
    """The boxes of one image."""

    boxes: list[AnnotatedBox]
    image_size: raster.Size

    def crop_boxes(self, size: raster.Size) -> list[AnnotatedBox]:
        """Return the boxes inside the center crop to the aspect ratio of `size`, normalized to that crop."""
        left, top, right, bottom = raster.compute_center_crop(self.image_size, size)
        origins, extents = (left, top) * 2, (right - left, bottom - top) * 2
        cropped = []
        for label, edges in self.boxes:
            normalized = [
                min(max((edge - origin) / extent, 0.0), 1.0)
                for edge, origin, extent in zip(edges, origins, extents, strict=True)
            ]
            if normalized[0] < normalized[2] and normalized[1] < normalized[3]:
                cropped.append(AnnotatedBox(label, normalized))
        return cropped


class JsonDocument:
    """Parsed JSON, with the indexes that make a look-up in a large COCO file constant-time."""

    def __init__(self, content: Any) -> None:
        self.content = content

    @cached_property
    def coco_annotations(self) -> dict[Any, list[Any]]:
        by_image_id = defaultdict(list)
        for annotation in self.content["annotations"]:
            by_image_id[str(annotation["image_id"])].append(annotation)
        return by_image_id

    @cached_property
    def coco_images(self) -> dict[str, dict[Any, Any]]:
        """The images that each id, file name and base name matches."""
        by_key: dict[str, dict[Any, Any]] = defaultdict(dict)
        for image in self.content["images"]:
            file_name = str(image.get("file_name", image["id"]))
            for key in (str(image["id"]), file_name, PureWindowsPath(file_name).name):
                by_key[key][image["id"]] = image
        return by_key


def load_json(path: Path) -> JsonDocument:
    """Parse a JSON file, or return the cached result if the file is unchanged."""
    return _parse_json(path, _get_file_version(path))


def _get_file_version(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


@lru_cache(maxsize=2)
def _parse_json(path: Path, version: tuple[int, ...]) -> JsonDocument:
    return JsonDocument(parsing.read_json(path))


@contextmanager
def _explain_format_errors(source_name: Any, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, SyntaxError, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else format_exception(error)
        raise InputError(f"{source_name} is not a valid {format_name} file: {cause}.") from error


def _check_options(options: AnnotationOptions, format_name: str, *unsupported: str) -> None:
    for option in unsupported:
        if getattr(options, option) is not None:
            raise InputError(f"Map: {option}= does not apply to a {format_name} file.")


def _parse_numbers(values: Sequence[Any]) -> list[float]:
    numbers = [float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"the coordinates {numbers} are not finite")
    return numbers


def _parse_image_size(height: Any, width: Any) -> raster.Size:
    rows, columns = map(round, _parse_numbers([height, width]))
    if min(rows, columns) < 1:
        raise ValueError(f"the image size is {columns} x {rows}")
    return rows, columns


def _compute_bounds(coordinates: Sequence[Any]) -> list[float]:
    """Return the bounding box of the points x0, y0, x1, y1, ..."""
    numbers = _parse_numbers(coordinates)
    xs, ys = numbers[::2], numbers[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def read_json_annotation(
    document: JsonDocument, options: AnnotationOptions, source_name: str
) -> Annotation | None:
    """Return the boxes of a COCO or labelme document, or None if it has neither format."""
    content = document.content
    if not isinstance(content, Mapping):
        return None
    if "annotations" in content or {"images", "categories"} <= content.keys():
        _check_options(options, "COCO", "names")
        with _explain_format_errors(source_name, "COCO"):
            return _read_coco(document, options.image, source_name)
    if "shapes" in content:
        _check_options(options, "labelme", "image", "names")
        with _explain_format_errors(source_name, "labelme"):
            return _read_labelme(content, source_name)
    return None


def _read_coco(document: JsonDocument, image_key: int | str | Path | None, source_name: str) -> Annotation:
    if image_key is None:
        matches = document.content["images"]
    else:
        # A run record stores the absolute path of an existing image, which ends with its file name.
        image_path = Path(str(image_key))
        suffix_count = len(image_path.parts) if image_path.is_absolute() else 0
        keys = [str(image_key), *("/".join(image_path.parts[start:]) for start in range(1, suffix_count))]
        matches = next(
            (list(document.coco_images[key].values()) for key in keys if key in document.coco_images), []
        )
        if not matches:
            suggestions = format_suggestions(str(image_key), list(document.coco_images))
            raise InputError(f"{source_name} has no image with the id or name {image_key!r}. {suggestions}")
    if not matches:
        raise ValueError("it lists no image")
    if len(matches) > 1:
        example = matches[0]["id"]
        raise InputError(
            f"{source_name} has {len(matches)} images to choose from. Select one by id or file name: "
            f"ppap.Map(FILE, image={example!r}), or --map FILE --how image={example}."
        )
    (image,) = matches
    names = {str(category["id"]): category["name"] for category in document.content["categories"]}
    boxes = []
    for annotation in document.coco_annotations.get(str(image["id"]), ()):
        category_id = str(annotation["category_id"])
        if category_id not in names:
            raise ValueError(f"category_id {category_id} is not in its categories")
        left, top, width, height = _parse_numbers(annotation["bbox"])
        label = None if int(annotation.get("iscrowd") or 0) else str(names[category_id])
        boxes.append(AnnotatedBox(label, (left, top, left + width, top + height)))
    return Annotation(boxes, _parse_image_size(image["height"], image["width"]))


def _read_labelme(content: Mapping[str, Any], source_name: str) -> Annotation:
    boxes = []
    for shape in content["shapes"]:
        label, shape_type = str(shape["label"]), shape.get("shape_type") or "polygon"
        if shape_type in ("point", "points", "line", "linestrip"):
            emit_warning(f"Skipping the {shape_type} {label!r} in {source_name}, because it has no area.")
            continue
        coordinates = _parse_numbers([value for x, y in shape["points"] for value in (x, y)])
        if shape_type == "circle":
            x, y = coordinates[:2]
            radius = math.dist((x, y), coordinates[2:])
            coordinates = [x - radius, y - radius, x + radius, y + radius]
        if label != "_background_":
            boxes.append(AnnotatedBox(None if label == "__ignore__" else label, _compute_bounds(coordinates)))
    return Annotation(boxes, _parse_image_size(content["imageHeight"], content["imageWidth"]))


def read_voc(path: Path, options: AnnotationOptions) -> Annotation:
    """Return the boxes of a PASCAL VOC XML file."""
    _check_options(options, "PASCAL VOC", "image", "names")

    def get_text(element: ElementTree.Element, tag: str) -> str:
        if (text := element.findtext(tag)) is None:
            raise KeyError(tag)
        return text.strip()

    with _explain_format_errors(path, "PASCAL VOC"):
        root = ElementTree.fromstring(parsing.read_text(path))
        boxes = []
        for element in root.findall("object"):
            corners = [get_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
            boxes.append(AnnotatedBox(get_text(element, "name"), _compute_bounds(corners)))
        return Annotation(
            boxes, _parse_image_size(get_text(root, "size/height"), get_text(root, "size/width"))
        )


def read_yolo(
    path: Path, options: AnnotationOptions, class_names: Sequence[str], size: raster.Size
) -> Annotation:
    """Return the boxes of a YOLO label file.

    Args:
        path: The label file, with one object on each line.
        options: The class names and image, if they are not in the standard locations.
        class_names: The detector's classes, which the ids index if the dataset has no names.
        size: The height and width to assume if the image is not found.

    Returns:
        The boxes, labeled with names, or with class indices if the dataset has no names.
    """
    lines = parsing.read_text(path).splitlines()
    names, has_keypoints = _load_yolo_metadata(path, options.names)
    boxes = []
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            with _explain_format_errors(f"{path} (line {line_number})", "YOLO"):
                boxes.append(_parse_yolo_row(line, names, has_keypoints))
    if names is None and any(str(box.label) not in map(str, options.classes or ()) for box in boxes):
        problem = f"There is no classes.txt or data.yaml for the YOLO labels in {path.parent}"
        remedy = "Pass ppap.Map(FILE, names=...), or --map FILE --how names=PATH."
        if "N/A" in class_names:
            raise InputError(f"{problem}, and this detector's indices have gaps, unlike YOLO's. {remedy}")
        emit_warning(f"{problem}, so class ids are read as the detector's indices. {remedy}")
    height, width = _read_yolo_image_size(path, options.image) or size
    pixel_boxes = [
        AnnotatedBox(label, (left * width, top * height, right * width, bottom * height))
        for label, (left, top, right, bottom) in boxes
    ]
    return Annotation(pixel_boxes, (height, width))


def _parse_yolo_row(line: str, names: Mapping[int, str] | None, has_keypoints: bool) -> AnnotatedBox:
    """Parse a detection, pose, polygon or oriented box row. The edges are normalized."""
    class_id, *values = _parse_numbers(line.split())
    if len(values) < 4 or not class_id.is_integer() or class_id < 0:
        raise ValueError(f"expected a class id, x center, y center, width and height, but got {line!r:.60}")
    if names is not None and class_id not in names:
        raise ValueError(f"class id {class_id:g} is not among the dataset's {len(names)} class names")
    is_box = len(values) <= 5 or has_keypoints
    # A trailing odd value is the confidence of a saved prediction.
    coordinates = values[:4] if is_box else values[: len(values) // 2 * 2]
    # The corners of an oriented box may lie well outside the image.
    tolerance = EDGE_TOLERANCE if len(coordinates) != 8 else 0.5
    if min(coordinates) < -tolerance or max(coordinates) > 1 + tolerance:
        raise ValueError("coordinates must be normalized to [0, 1]; pose labels need kpt_shape in data.yaml")
    if is_box:
        x, y, width, height = coordinates
        coordinates = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return AnnotatedBox(
        int(class_id) if names is None else names[int(class_id)], _compute_bounds(coordinates)
    )


def _load_yolo_metadata(
    path: Path, names: str | Path | list[str] | None
) -> tuple[dict[int, str] | None, bool]:
    """Return the dataset's class names, if it has any, and whether its rows have keypoints."""
    if isinstance(names, list):
        return dict(enumerate(names)), False
    if names is None:
        # The dataset's root is at most two levels up: labels/train/0.txt, or train/labels/0.txt.
        candidates = (parent / name for parent in path.absolute().parents[:3] for name in YOLO_NAME_FILES)
        names = next(filter(Path.is_file, candidates), None)
    if names is None:
        return None, False
    names_path = Path(names).expanduser()
    return _parse_yolo_metadata(names_path, _get_file_version(names_path))


@lru_cache(maxsize=8)
def _parse_yolo_metadata(path: Path, version: tuple[int, ...]) -> tuple[dict[int, str], bool]:
    text = parsing.read_text(path)
    if path.suffix.lower() not in (".yaml", ".yml"):
        return dict(enumerate(line.strip() for line in text.strip().splitlines())), False
    with _explain_format_errors(path, "YOLO dataset"):
        config = yaml.load(text, yaml.BaseLoader)  # Every scalar stays a string, even a class named "no".
        names = config["names"]
        entries = enumerate(names) if isinstance(names, list) else names.items()
        return {int(class_id): name for class_id, name in entries}, "kpt_shape" in config


def _read_yolo_image_size(path: Path, image: int | str | Path | None) -> raster.Size | None:
    image_path = _find_yolo_image(path.absolute()) if image is None else Path(str(image)).expanduser()
    if image_path is None:
        emit_warning(
            f"There is no image for a YOLO label file in {path.parent}, so its boxes are relative to the "
            "generated image. Pass ppap.Map(FILE, image=PATH) to keep their aspect ratio."
        )
        return None
    raster.check_image_file(image_path)
    with Image.open(image_path) as opened:
        is_transposed = opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (opened.width, opened.height) if is_transposed else (opened.height, opened.width)


def _find_yolo_image(path: Path) -> Path | None:
    """Look beside the label file, then under `images` in place of its last `labels` directory."""
    candidates = [path]
    if labels_directory := next((parent for parent in path.parents if parent.name == "labels"), None):
        candidates.append(labels_directory.with_name("images") / path.relative_to(labels_directory))
    suffixes = (*YOLO_IMAGE_SUFFIXES, *map(str.upper, YOLO_IMAGE_SUFFIXES))
    image_paths = (candidate.with_suffix(suffix) for suffix in suffixes for candidate in candidates)
    return next(filter(Path.is_file, image_paths), None)
