"""The segmentation task: guide toward a map of classes."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ppap_framework import Backbone, GuidanceTask, InputError, ModelError, Photo, Teacher

from ..classes import Classes, ClassOptions, compute_balancing_offset, find_class_index
from ..maps import compute_masked_mean, wrap_target
from ..scores import Scores
from . import masks, regions
from .conventions import IGNORED, UNLISTED, create_palette, identify_dataset

IOU_THRESHOLD = 0.5
"""The IoU from which a target is satisfied, as in detection benchmarks."""
UNLISTED_LOGIT = -1.0
"""The target logit of each class that an unlisted pixel allows."""
CPU_CHUNK_ELEMENTS = 2**18
"""On a CPU, the transfer loss of a large batch runs in chunks of this size, to avoid large allocations."""
UNLISTED_GRAY = 0.25
BACKGROUND_NAMES = ("background", "bg")


class Segmentation(GuidanceTask):
    """Outputs and targets are logits, shaped (classes, h, w) for each image.

    A mask's logits are 0 for the pixel's class and -inf for the others. An unlisted pixel has -inf for
    the listed classes and `UNLISTED_LOGIT` for the others. An ignored pixel is NaN.
    """

    name = "segmentation"
    metric = "IoU"

    class Options(ClassOptions):
        compare: Literal["regions", "logits"] = "regions"
        """`regions` weights a small object as much as a large one. `logits` is the paper's L1 loss."""
        background: Literal[False] | int | str | None = None
        """The class that IoU treats as the background, or false if there is none."""

    def default_backbone(self) -> str:
        return "torchvision:deeplabv3_resnet50"

    def prepare(self, backbone: Backbone, example: Any) -> None:
        ndim = example.ndim if isinstance(example, Tensor) else 0
        if ndim == 2 and callable(make_dense := getattr(backbone, "make_dense", None)):
            make_dense()
        elif ndim not in (3, 4):
            raise ModelError(
                "The segmentation task needs a backbone that gives logits shaped (batch, classes, h, w), "
                "or a convolutional timm classifier."
            )
        self.scores = Scores(self.options, backbone, example)
        self.classes = Classes(self.options, backbone, self.scores)
        self.label_offset = 0 if self.classes.members else backbone.label_offset
        # Saved experts depend on this condition, so it is independent of `options.background`.
        starts_with_background = self.classes.get_short_name(0).strip("_ ").lower() == "background"
        self.is_factorized = starts_with_background and self.options.compare == "regions"
        self.background_index, self.is_background_declared = self._find_background(backbone)

    def _find_background(self, backbone: Backbone) -> tuple[int | None, bool]:
        """Return the background class, and whether it is declared rather than class 0 by convention."""
        if self.options.background is False:
            return None, True
        if self.options.background is not None:
            try:
                return find_class_index(self.options.background, self.classes.names), True
            except InputError as error:
                raise InputError(f"options.background: {error}") from None
        if (index := _find_background_name(self.classes.names)) is not None:
            return index, True
        backbone_names = self.options.labels or backbone.labels or ()
        if self.classes.vocabulary or identify_dataset(backbone_names) != "voc":
            # These have no background class, but `groups` may leave a remainder that acts as one.
            group_count = len(self.options.groups or ())
            return (group_count if 0 < group_count < len(self.classes.names) else None), True
        index = _find_background_name(backbone_names)
        logits = torch.full((1, self.scores.count), -30.0)
        logits[0, index or 0] = 30
        return int(self.classes.pool_logits(logits).argmax()), self.scores.single or index is not None

    def read(self, output: Tensor) -> Tensor:
        logits = self.classes.pool_logits(self.scores.to_logits(output))
        return regions.factorize_logits(logits) if self.is_factorized else logits

    def _convert_to_logits(self, output: Tensor) -> Tensor:
        return regions.convert_to_logits(output) if self.is_factorized else output

    def predict_classes(self, output: Tensor) -> Tensor:
        """Return the most probable class, shaped (batch, 1, h, w), of a teacher's or an expert's output."""
        return self._convert_to_logits(output).argmax(1, keepdim=True)

    def calibrate(self, outputs: Tensor) -> Tensor | None:
        if not self.classes.vocabulary:
            return None
        return compute_balancing_offset(outputs.mean((2, 3))).view(-1, 1, 1)

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        chunk_size = max(1, CPU_CHUNK_ELEMENTS // expert[0].numel())
        if not expert.is_cpu or expert.numel() <= 8 * CPU_CHUNK_ELEMENTS:
            return self._compute_transfer_loss(expert, teacher)
        chunks = zip(expert.split(chunk_size), teacher.split(chunk_size), strict=True)
        return torch.cat([self._compute_transfer_loss(*chunk) for chunk in chunks])

    def _compute_transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        if self.is_factorized:
            return regions.compute_transfer_loss(expert, teacher)
        if self.options.compare == "regions":
            return regions.compute_balanced_cross_entropy(expert.log_softmax(1), teacher.softmax(1))
        return (expert - teacher).abs().mean((1, 2, 3))

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        is_excluded = target == -torch.inf
        log_probability = regions.compute_set_log_probability(self._convert_to_logits(output), ~is_excluded)
        if self.options.compare == "logits":
            # A mask has no finite logits to match, so its pixels use the cross-entropy.
            l1_losses = (output - target.nan_to_num(0, 0, 0)).abs().mean(1, keepdim=True)
            losses = torch.where(is_excluded.any(1, keepdim=True), -log_probability, l1_losses)
            return compute_masked_mean(losses, ~target[:, :1].isnan()).flatten()
        unlisted = regions.UnlistedRegion(_find_unlisted_pixels(target), log_probability)
        probabilities = target.softmax(1).nan_to_num(0) * ~unlisted.mask
        if self.is_factorized:
            return regions.compute_guidance_loss(output, probabilities, unlisted)
        return regions.compute_balanced_cross_entropy(output.log_softmax(1), probabilities, unlisted)

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        value = wrap_target(value, "a mask")
        if isinstance(value, Photo):
            return teacher.look(value.source)
        indices, listed_classes = masks.read_mask(
            value, self.classes.names, teacher.map_shape, self.label_offset
        )
        return self.encode_classes(indices[0], listed_classes)

    def encode_classes(self, indices: Tensor, listed_classes: Sequence[int] = ()) -> Tensor:
        """Convert a map of classes to a target.

        Args:
            indices: Class indices shaped (h, w), which may be `IGNORED` or `UNLISTED`.
            listed_classes: The classes that an `UNLISTED` pixel excludes.

        Returns:
            Shape (classes, h, w).
        """
        fill_values = torch.where(indices == IGNORED, torch.nan, -torch.inf)
        target = fill_values.repeat(len(self.classes.names), 1, 1)
        target.scatter_(0, indices.clamp_min(0)[None], fill_values.clamp_min(0)[None])
        if listed_classes:
            unlisted_logits = torch.full((len(target), 1), UNLISTED_LOGIT)
            unlisted_logits[list(listed_classes)] = -torch.inf
            target[:, indices == UNLISTED] = unlisted_logits
        return target

    def restrict(self, target: Tensor, mask: Tensor) -> Tensor:
        return target.where(mask > 0, torch.nan)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """Return the IoU over all foreground pixels, or the classes' mean IoU if there is no background.

        A correct background or unlisted pixel is a true negative. Two maps without foreground score 1.
        """
        predicted = self.predict_classes(output)
        expected = reference.nan_to_num(0).argmax(1, keepdim=True)
        valid = ~reference[:, :1].isnan()
        is_unlisted = _find_unlisted_pixels(reference)
        has_unlisted = is_unlisted.any((2, 3), keepdim=True)
        is_correct = torch.where(
            is_unlisted, reference.gather(1, predicted).isfinite(), predicted == expected
        )

        is_negative = is_unlisted
        if self.background_index is not None:
            is_background = expected == self.background_index
            # A class in `classes=` is foreground, unless it is the declared background of other classes.
            has_foreground = (valid & ~is_unlisted & ~is_background).any((2, 3), keepdim=True)
            excludes_background = ~has_unlisted | (has_foreground & self.is_background_declared)
            is_negative = is_unlisted | (is_background & excludes_background)
        in_union = valid & ~(is_correct & is_negative)
        iou = 1 - compute_masked_mean((~is_correct).float(), in_union).flatten()
        if self.background_index is None:
            mean_iou = _compute_mean_iou(predicted, expected, valid, output.shape[1])
            iou = iou.where(has_unlisted.flatten(), mean_iou)
        return iou * valid.any((1, 2, 3))

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor:
        return self.agreement(output, target) >= IOU_THRESHOLD

    def verdict(self, output: Tensor) -> dict[str, Any]:
        """Return the predicted classes with their fractions of the image, in descending order of area."""
        areas = output.argmax(0).flatten().bincount() / output[0].numel()
        predicted_regions = [
            {"label": self.classes.get_short_name(index), "area": round(float(areas[index]), 4)}
            for index in areas.argsort(descending=True).tolist()
            if areas[index]
        ]
        return {"regions": predicted_regions}

    def get_class_names(self) -> list[str]:
        return list(self.classes.names)

    def format_example_target(self) -> str:
        """Return a mask with a centered square of the first object class."""
        index = 1 if self.background_index == 0 and len(self.classes.names) > 1 else 0
        class_key = self.classes.get_unique_key(index)
        return f'ppap.Map(np.pad(np.ones((32, 32), "uint8"), 16), classes={{1: {class_key!r}}})'

    def draw(self, output: Tensor) -> Tensor:
        colors = create_palette(len(output))[output.nan_to_num(0).argmax(0)].permute(2, 0, 1) / 255
        colors = colors.where(~_find_unlisted_pixels(output[None])[0], UNLISTED_GRAY)
        return colors.where(~output[:1].isnan(), torch.nan)


def _find_background_name(class_names: Sequence[str]) -> int | None:
    short_names = (name.split(",")[0].strip("_ ").lower() for name in class_names)
    return next((index for index, name in enumerate(short_names) if name in BACKGROUND_NAMES), None)


def _find_unlisted_pixels(target: Tensor) -> Tensor:
    """Return a (batch, 1, h, w) mask, given (batch, classes, h, w) targets."""
    return (target.amax(1, keepdim=True) == UNLISTED_LOGIT) & (target.amin(1, keepdim=True) == -torch.inf)


def _compute_mean_iou(predicted: Tensor, expected: Tensor, valid: Tensor, class_count: int) -> Tensor:
    """Average the IoU of the classes that occur in `expected`, for (batch, 1, h, w) class indices."""

    def count_pixels(indices: Tensor, mask: Tensor) -> Tensor:
        counts = torch.zeros(len(indices), class_count, device=indices.device)
        return counts.scatter_add(1, indices.flatten(1), mask.flatten(1).float())

    expected_areas = count_pixels(expected, valid)
    intersections = count_pixels(expected, valid & (predicted == expected))
    unions = expected_areas + count_pixels(predicted, valid) - intersections
    return (intersections / unions.clamp_min(1)).sum(1) / (expected_areas > 0).sum(1).clamp_min(1)
