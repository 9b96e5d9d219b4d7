"""The boxes task: guide toward a layout of bounding boxes."""

from typing import Any

import torch
from torch import Tensor

from ppap_framework import Backbone, Photo, Teacher
from ppap_framework.files import images
from ppap_framework.progress import emit_warning

from ..classes import Classes, ClassOptions
from ..scores import TINY, ScoreOptions, Scores
from ..segmentation import BACKGROUND_NAMES, IOU_THRESHOLD, Segmentation, regions
from ..segmentation.conventions import IGNORED, create_palette
from . import detections, layouts, rasterization

MAX_RASTER_SIDE = 64
"""The longest side, in pixels, at which detections are rasterized."""


class Boxes(Segmentation):
    """Rasterizes detections to a segmentation map whose class 0 is the background."""

    name = "boxes"
    metric = "box IoU"
    unsaved_attributes = ("decoder",)

    class Options(Segmentation.Options):
        vocabulary: None = None
        scores: None = None
        background: None = None

    def default_backbone(self) -> str:
        return "hf:facebook/detr-resnet-50"

    def prepare(self, backbone: Backbone, example: Any) -> None:
        options = self.options
        self.decoder = detections.create_decoder(backbone, example, options.labels, options.multi_label)
        self.object_classes = _create_classes(self.decoder.class_names, backbone, options.groups)
        self.classes = _create_classes(["background", *self.object_classes.names], backbone)
        self.background_index = 0
        self.is_background_declared = True
        self.is_factorized = options.compare == "regions"
        self.raster_size = images.limit_longest_side(backbone.probe_size, MAX_RASTER_SIDE)
        backbone.aligned = True

    def read(self, output: Any) -> Tensor:
        boxes, probabilities = self.decoder(output)
        pooled = self.object_classes.pool_logits(probabilities.clamp_min(TINY).log().mT).mT.exp()
        logits = rasterization.rasterize_detections(boxes, pooled, self.raster_size)
        return regions.factorize_logits(logits) if self.is_factorized else logits

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        size = teacher.map_shape
        layout = layouts.read_layout(value, tuple(self.object_classes.names), size)
        if layout is None:
            return self._detect_target(value.source if isinstance(value, Photo) else value, teacher)
        boxes = torch.tensor([edges for _, edges in layout]).view(-1, 4)
        coverage = rasterization.compute_coverage(boxes, size)
        # The threshold is relative, so that a box smaller than a pixel is kept.
        box_masks = (coverage >= coverage.amax((1, 2), keepdim=True) / 2) & (coverage > 0)
        # Ignored regions are drawn first, and small boxes last.
        areas = rasterization.compute_area(boxes).tolist()
        order = sorted(range(len(layout)), key=lambda index: (layout[index][0] is not None, -areas[index]))
        indices = torch.zeros(size, dtype=torch.long)
        for box_index in order:
            label = layout[box_index][0]
            indices.masked_fill_(box_masks[box_index], IGNORED if label is None else 1 + label)
        return self.encode_classes(indices)

    def _detect_target(self, source: Any, teacher: Teacher) -> Tensor:
        indices = teacher.look(source).argmax(0)
        if not indices.any():
            source_name = images.describe_source(source)
            emit_warning(f"The detector finds no object in {source_name}, so the target is all background.")
        return self.encode_classes(indices)

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor:
        """Return whether each target class reaches `IOU_THRESHOLD`. An empty target allows no detection."""
        object_indices = torch.arange(1, output.shape[1], device=output.device).view(-1, 1, 1)
        valid = ~target[:, :1].isnan()
        predicted = (self.predict_classes(output) == object_indices) & valid
        expected = (target.nan_to_num(0).argmax(1, keepdim=True) == object_indices) & valid
        overlaps = (predicted & expected).sum((2, 3)) >= IOU_THRESHOLD * (predicted | expected).sum((2, 3))
        is_exempt = ~expected.any((2, 3)) & expected.any((1, 2, 3))[:, None]
        return (overlaps | is_exempt).all(1)

    def verdict(self, output: Tensor) -> dict[str, Any]:
        """Return the detections in descending order of score. Adjacent boxes of one class are merged."""
        probabilities, indices = output.softmax(0).max(0)
        height, width = indices.shape
        results: list[dict[str, Any]] = []
        for component in rasterization.find_connected_components(indices):
            left, top, right, bottom = rasterization.compute_bounding_box(component)
            box = (left / width, top / height, right / width, bottom / height)
            label = self.classes.get_short_name(int(indices[component][0]))
            score = round(probabilities[component].mean().item(), 3)
            results.append({"label": label, "score": score, "box": [round(edge, 4) for edge in box]})
        return {"detections": sorted(results, key=lambda detection: -detection["score"])}

    def get_class_names(self) -> list[str]:
        return list(self.object_classes.names)

    def format_example_target(self) -> str:
        """Return a centered box. In COCO's and torchvision's labels, class 0 is a placeholder."""
        names = self.object_classes.names
        has_placeholder = len(names) > 1 and names[0].strip("_ ").lower() in ("n/a", *BACKGROUND_NAMES)
        return repr({self.object_classes.get_unique_key(int(has_placeholder)): (0.25, 0.25, 0.75, 0.75)})

    def draw(self, output: Tensor) -> Tensor:
        """Render each box in its class's color, with a lighter outline."""
        indices = output.nan_to_num(0).argmax(0)
        palette = create_palette(len(output)) / 255
        image = palette[indices]
        for component in rasterization.find_connected_components(indices):
            left, top, right, bottom = rasterization.compute_bounding_box(component)
            outline_color = (1 + palette[indices[component][0]]) / 2
            image[top:bottom, [left, right - 1]] = outline_color
            image[[top, bottom - 1], left:right] = outline_color
        return image.permute(2, 0, 1).where(~output[:1].isnan(), torch.nan)


def _create_classes(names: list[str], backbone: Backbone, groups: Any = None) -> Classes:
    """Return mutually exclusive classes with the given names."""
    scores = Scores(ScoreOptions(scores="logits", multi_label=False), backbone, torch.zeros(1, 2))
    scores.count = len(names)
    return Classes(ClassOptions(labels=tuple(names), groups=groups), backbone, scores)
