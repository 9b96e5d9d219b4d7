"""Decode the output formats of transformers and torchvision detectors.

A decoder returns (batch, n, 4) normalized corner boxes and (batch, n, classes) probabilities.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ppap_framework import Backbone, InputError, ModelError
from ppap_framework.contracts.backbone import get_output_members


class QueryDecoder:
    """Decodes transformers' format: `logits`, and `pred_boxes` as normalized center and size."""

    def __init__(self, class_names: Sequence[str] | None, logits: Tensor, multi_label: bool | None) -> None:
        logit_count = logits.shape[2]
        if multi_label is None and class_names:
            multi_label = len(class_names) == logit_count
        elif multi_label is None:
            # Under a softmax, most queries predict the last class, "no object".
            object_fraction = (logits.argmax(2) != logit_count - 1).float().mean()
            multi_label = bool(object_fraction > 0.5) or logit_count == 1
        self.uses_sigmoid = multi_label
        class_count = logit_count if self.uses_sigmoid else logit_count - 1
        self.class_names = list(class_names or map(str, range(class_count)))
        if len(self.class_names) != class_count:
            raise InputError(
                f"There are {len(self.class_names)} labels for a detector with {class_count} classes."
            )

    def __call__(self, output: Any) -> tuple[Tensor, Tensor]:
        members = get_output_members(output)
        logits = members["logits"].float()
        centers, sizes = members["pred_boxes"].float().chunk(2, 2)
        probabilities = logits.sigmoid() if self.uses_sigmoid else logits.softmax(2)[..., :-1]
        return torch.cat([centers - sizes / 2, centers + sizes / 2], 2), probabilities


class ListDecoder:
    """Decodes torchvision's format: for each image, `boxes` as xyxy pixels, `labels` and `scores`."""

    def __init__(self, class_names: Sequence[str] | None, backbone: Backbone) -> None:
        self.class_names = list(class_names or _get_torchvision_class_names(backbone))
        backbone.register_forward_hook(_add_normalized_boxes)

    def __call__(self, output: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor]:
        class_count = len(self.class_names)
        probabilities = []
        for prediction in output:
            labels = prediction["labels"].long()
            if ((labels < 0) | (labels >= class_count)).any():
                raise ModelError(
                    f"The detector returned the labels {sorted(set(labels.tolist()))}, but options.labels "
                    f"names only 0 to {class_count - 1}. Name every class from 0, including any background."
                )
            probabilities.append(F.one_hot(labels, class_count) * prediction["scores"].float()[:, None])
        boxes = [prediction["normalized_boxes"] for prediction in output]
        return _pad_and_stack(boxes), _pad_and_stack(probabilities)


def _pad_and_stack(rows: list[Tensor]) -> Tensor:
    """Stack with at least one row of zeros for each image, because a detector may return no box."""
    return F.pad(pad_sequence(rows, batch_first=True), (0, 0, 0, 1))


def _add_normalized_boxes(backbone: Any, inputs: tuple[Tensor], output: Any) -> list[dict[str, Tensor]]:
    """Divide the boxes by the input size, which is known to a forward hook but not to `GuidanceTask.read`."""
    height, width = (backbone.resize_input(inputs[0][:1]) if backbone.size else inputs[0]).shape[-2:]
    scale = torch.tensor([width, height, width, height], device=inputs[0].device)
    return [
        {**prediction, "normalized_boxes": prediction["boxes"].float().reshape(-1, 4) / scale}
        for prediction in output
    ]


def _get_torchvision_class_names(model: nn.Module) -> Sequence[str]:
    """Return COCO's names if the detection head has 91 classes, and the class indices otherwise."""
    from torchvision.models import detection

    count_getters = {
        detection.faster_rcnn.FastRCNNPredictor: lambda head: head.cls_score.out_features,
        detection.retinanet.RetinaNetClassificationHead: lambda head: head.num_classes,
        detection.fcos.FCOSClassificationHead: lambda head: head.num_classes,
        detection.ssd.SSDClassificationHead: lambda head: head.num_columns,
        detection.ssdlite.SSDLiteClassificationHead: lambda head: head.num_columns,
    }
    head = next((module for module in model.modules() if type(module) in count_getters), None)
    if head is None:
        raise InputError('Name this detector\'s classes, in order from 0: options={"labels": [...]}.')
    class_count = count_getters[type(head)](head)
    coco_names = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return coco_names if class_count == len(coco_names) else [str(index) for index in range(class_count)]


def create_decoder(
    backbone: Backbone, example: Any, labels: Sequence[str] | None, multi_label: bool | None
) -> QueryDecoder | ListDecoder:
    """Create the decoder for a detector.

    Args:
        backbone: The detector.
        example: Its output on a batch.
        labels: Class names that override the backbone's.
        multi_label: Whether `logits` take a sigmoid, or a softmax whose last class is "no object".

    Returns:
        The decoder that matches the format of `example`.
    """
    members = get_output_members(example)
    class_names = labels or backbone.labels
    if {"logits", "pred_boxes"} <= members.keys():
        return QueryDecoder(class_names, members["logits"], multi_label)
    list_keys = {"boxes", "labels", "scores"}
    if members and all(list_keys <= get_output_members(member).keys() for member in members.values()):
        if multi_label is not None:
            raise InputError(
                "options.multi_label does not apply to a detector that returns labels and scores."
            )
        return ListDecoder(class_names, backbone)
    raise ModelError(
        "The boxes task needs a detector that gives `logits` and `pred_boxes`, as in transformers, or a dict "
        "of `boxes`, `labels` and `scores` for each image, as in torchvision."
    )
