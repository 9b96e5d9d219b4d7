"""The base class of `hf:` and `onnx:` backbones."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from ppap_framework.files.images import Size, to_pil

from .crop_geometry import CropGeometry
from .processing import Images, ProcessedBackbone

DEPTH_CONVENTIONS = {
    "chmv2": "inverse",  # canopy height seen from above, so near is large
    "depth_anything": "inverse",
    "depth_pro": "inverse",
    "dpt": "inverse",
    "glpn": "metric",
    "prompt_depth_anything": "affine",  # distance, normalized to the range of a depth prompt
    "tipsv2_dpt": "metric",
    "zoedepth": "metric",
}
"""What `predicted_depth` holds for each transformers depth architecture."""
RESIZABLE_MODEL_TYPES = (
    *("depth_anything", "dinov2", "segformer", "upernet", "resnet", "convnext", "convnextv2", "glpn"),
    *("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer", "yolos"),
    *("maskformer", "mask2former"),
)
"""Model types that accept any input size and aspect ratio. Others keep their processor's size."""
SIZE_SETTINGS = ("size", "crop_size", "pad_size")


class ImageProcessorBackbone(ProcessedBackbone):
    """A model described by a transformers config and image processor."""

    def read_config(self, config: Mapping[str, Any], class_counts: Container[int] = ()) -> None:
        """Set the input constraints, class names and output conventions.

        Args:
            config: The contents of config.json.
            class_counts: The axis lengths of the model's outputs, where they are known. An `id2label` with
                keys 1 to N names channels 0 to N - 1 if N is among them.
        """
        self.depth_convention = _get_depth_convention(config)
        self.resizable = "model_type" not in config or config["model_type"] in RESIZABLE_MODEL_TYPES
        self.square = not self.resizable
        self.multiple = patch_size if isinstance(patch_size := config.get("patch_size"), int) else 1
        self.multi_label = config.get("problem_type") == "multi_label_classification"
        names = {int(index): name for index, name in (config.get("id2label") or {}).items()}
        if names:
            is_one_based = len(names) in class_counts and set(names) == set(range(1, len(names) + 1))
            indices = range(int(is_one_based), max(names) + 1)
            self.labels = [names.get(index, str(index)) for index in indices]

    def set_processor(self, processor: Any, settings: Mapping[str, Any]) -> None:
        """Use `processor`. `settings` are the contents of its config file, without the class's defaults."""
        self.processor, self.settings = processor, dict(settings)
        self.label_offset = int(bool(settings.get("do_reduce_labels", settings.get("reduce_labels"))))
        self.geometries: dict[Any, CropGeometry] = {}
        self.mean, self.std = settings.get("image_mean") or self.mean, settings.get("image_std") or self.std
        if not settings.get("do_normalize", True):
            self.mean, self.std = (0, 0, 0), (1, 1, 1)
        size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings.get("size")
        sides = size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
        self.size = self.own_size = min(filter(None, sides), default=None)
        self.multiple = settings.get("size_divisor") or settings.get("ensure_multiple_of") or self.multiple
        crop = dict(getattr(processor, "crop_size", None) or {})
        largest_crop = max(filter(None, crop.values()), default=0)
        if self.size and "crop_size" not in settings and largest_crop > self.size:
            # The class's default crop matches its default size, and would pad a smaller image.
            processor.crop_size = {"height": self.size, "width": self.size}

    def run_processor(self, images: Images) -> Tensor:
        return self._call_processor(images, self._can_processor_resize(_get_image_size(images)))

    def remove_padding(self, output: Tensor, rgb: Tensor) -> Tensor:
        """Return the region of a (batch, [C,] h, w) map that covers the images `rgb`."""
        if not self.own_processing:
            return output
        size = _get_image_size(rgb)
        return self._get_geometry(size, self._can_processor_resize(size)).remove_padding(output)

    def convert_boxes(self, boxes: Tensor, rgb: Tensor) -> Tensor:
        """Convert normalized (..., 4) cxcywh boxes from the processor's output to the images `rgb`."""
        if not self.own_processing:
            return boxes
        geometry = self._get_geometry(_get_image_size(rgb), self._can_processor_resize(_get_image_size(rgb)))
        (top, bottom), (left, right) = geometry.rows, geometry.columns
        pixels = boxes.float() * torch.tensor(geometry.size[::-1] * 2, device=boxes.device)
        origin = pixels.new_tensor([left, top, 0, 0])
        extent = pixels.new_tensor([right - left, bottom - top] * 2)
        return (pixels - origin) / extent

    def _can_processor_resize(self, size: Size) -> bool:
        """Whether the processor resizes and crops. Otherwise `resize_input` replaces those two steps."""
        has_size = self.own_size and getattr(self.processor, "do_resize", True)
        if not has_size and (self.size != self.own_size or min(size) < self.multiple):
            return False
        return not (self.aligned and self._get_geometry(size, True).is_cropped)

    def _get_geometry(self, size: Size, do_resize: bool) -> CropGeometry:
        if (key := (size, self.size, do_resize)) not in self.geometries:
            self.geometries[key] = CropGeometry.from_processor(
                lambda images: self._call_processor(images, do_resize), size
            )
        return self.geometries[key]

    def _call_processor(self, images: Images, do_resize: bool) -> Tensor:
        options: dict[str, Any] = {}
        if not do_resize:
            options = {"do_resize": False, "do_center_crop": False}
            if isinstance(images, Tensor):
                images = self.resize_input(images)
            else:
                batch = torch.stack([to_tensor(image) for image in images])
                images = [to_pil(image) for image in self.resize_input(batch)]
        elif self.size != self.own_size:
            for name in SIZE_SETTINGS:
                if lengths := getattr(self.processor, name, None):
                    options[name] = {
                        key: self.scale_length(value) for key, value in dict(lengths).items() if value
                    }
        if isinstance(images, Tensor):
            images, options["input_data_format"] = 255 * images, "channels_first"
        return self.processor(images, return_tensors="pt", **options)["pixel_values"]


def _get_depth_convention(config: Mapping[str, Any]) -> str | None:
    """Return "inverse", "metric" or "affine", or None for a depth architecture that is not known."""
    model_type = config.get("model_type", "")
    if model_type != "prompt_depth_anything" and "depth_estimation_type" in config:
        return "metric" if config["depth_estimation_type"] == "metric" else "inverse"
    if model_type == "dpt" and (config.get("backbone_config") or {}).get("model_type") == "dinov2":
        return "metric"  # DINOv2's DPT heads regress NYU or KITTI distances, unlike those of MiDaS
    is_depth_model = "DepthEstimation" in "".join(config.get("architectures") or ())
    return DEPTH_CONVENTIONS.get(model_type, None if is_depth_model else "inverse")


def _get_image_size(images: Images) -> Size:
    return (images.shape[2], images.shape[3]) if isinstance(images, Tensor) else images[0].size[::-1]
