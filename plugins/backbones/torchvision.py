"""`torchvision:NAME` or `torchvision:NAME.WEIGHTS`, and `torchvision:NAME:FILE` for a state dict on disk."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision import models

from ppap_framework import ModelError, Placement
from ppap_framework.errors import format_suggestions

from ..references import explain_download_errors
from . import checkpoints
from .placement import get_standard_placement
from .processing import Images, ProcessedBackbone, apply_transform, compute_detector_size

INCEPTION_MODELS = ("googlenet", "inception_v3")
"""These need `transform_input`, which torchvision enables only when it downloads their weights."""
SEGMENTERS = models.list_models(models.segmentation)
DETECTORS = models.list_models(models.detection)


class TorchvisionBackbone(ProcessedBackbone):
    """A torchvision classifier, segmenter or detector."""

    half_precision = True

    def __init__(self, reference: str) -> None:
        super().__init__()
        name, _, file = reference.partition(":")
        name, _, tag = name.lower().partition(".")
        if name not in (known_names := [*models.list_models(models), *SEGMENTERS, *DETECTORS]):
            raise ModelError(
                f"torchvision has no classifier, segmenter or detector {name!r}. "
                f"{format_suggestions(name, known_names)} "
                "A checkpoint path follows the name, as in torchvision:resnet18:FILE."
            )
        weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
        self.labels = weights.meta["categories"]
        self.is_detector = name in DETECTORS
        if file and self.is_detector:
            raise ModelError(f"Load this checkpoint into {name} yourself, and pass the module as backbone=.")
        if file:
            path = Path(file).expanduser().resolve()
            self.model, class_count = _load_checkpoint(name, path, len(self.labels))
            self.labels = self.labels if class_count == len(self.labels) else None
        else:
            with explain_download_errors(f"torchvision:{reference}"):
                self.model = models.get_model(name, weights=weights)
        self.reference = f"torchvision:{name}.{weights.name}" + (f":{path}" if file else "")
        if getattr(self.model, "aux_classifier", None):
            self.model.aux_classifier = None  # used only in training
        self.needs_transform_input = bool(file) and name in INCEPTION_MODELS
        self.transforms = weights.transforms
        if self.is_detector:  # it normalizes internally, and half precision would round its boxes
            self.own_size, self.half_precision = self.model.transform.min_size[-1], False
            return
        transform = self.transforms()
        self.mean, self.std = transform.mean, transform.std
        self.lengths = {
            key: getattr(transform, key)[0] for key in ("crop_size", "resize_size") if hasattr(transform, key)
        }
        self.size = self.own_size = self.lengths.get("crop_size") or self.lengths["resize_size"]
        self.square = name.startswith(("vit", "maxvit"))
        self.resizable = not self.square

    def identity(self) -> Any:
        return repr(self.transforms())

    def run_processor(self, images: Images) -> Tensor:
        lengths = {key: self.scale_length(length) for key, length in self.lengths.items()}
        return apply_transform(self.transforms(**lengths), images)

    def forward(self, rgb: Tensor) -> Any:
        if self.is_detector:
            return self._detect_objects(rgb)
        if self.needs_transform_input:
            self.model.transform_input = self.own_processing
        output = self.model(self.preprocess(rgb))
        return output["out"] if isinstance(output, dict) else output

    def _detect_objects(self, rgb: Tensor) -> list[dict[str, Tensor]]:
        """Run a detector with its internal resize disabled (SSD's is fixed). Boxes are in resized pixels."""
        assert self.own_size
        self.size = self.size or compute_detector_size(self.own_size, self.probe_size)
        rgb, transform = self.resize_input(rgb), self.model.transform
        transform.min_size, transform.max_size = (min(rgb.shape[2:]),), max(rgb.shape[2:])
        return self.model(list(rgb))

    def placement(self) -> Placement:
        return get_standard_placement(self)


def _load_checkpoint(name: str, path: Path, published_count: int) -> tuple[Any, int]:
    """Return the model with the checkpoint's class count, and that count."""
    saved = checkpoints.read_state_dict(path)
    model = _build_model(name, published_count, auxiliary=False)
    state = checkpoints.match_key_names(model, saved)
    head = [key for key, value in model.state_dict().items() if value.shape[:1] == (published_count,)][-1]
    class_count = len(state[head]) if head in state else published_count
    # Auxiliary heads are used only in training, and fine-tuning often leaves them with the old classes.
    auxiliary = [key for key in state if key.lower().startswith("aux")]
    keeps_auxiliary = bool(auxiliary) and name in INCEPTION_MODELS and class_count == published_count
    if keeps_auxiliary or class_count != published_count:
        model = _build_model(name, class_count, keeps_auxiliary)
    state = {key: value for key, value in state.items() if keeps_auxiliary or key not in auxiliary}
    checkpoints.load_weights(model, state, path, name)
    return model, class_count


def _build_model(name: str, class_count: int, auxiliary: bool) -> nn.Module:
    options: dict[str, Any] = {}
    if name in SEGMENTERS:
        options = {"weights_backbone": None}
    elif name in INCEPTION_MODELS:
        options = {"aux_logits": auxiliary, "init_weights": False}
    return models.get_model(name, num_classes=class_count, **options)
