import json

import pytest
import torch
import torchvision
import transformers
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.models import loading

NAMES = ("horse", "airplane", "potted plant")
HORSE, PLANE = (0.0, 0.25, 0.5, 0.75), (0.625, 0.0, 1.0, 0.5)


class ConstantDetector(nn.Module):
    """Returns a horse, an airplane and a low-score false positive in the given output format."""

    def __init__(self, output_format):
        super().__init__()
        self.output_format = output_format

    def forward(self, rgb):
        boxes, scores = torch.tensor([HORSE, PLANE, (0, 0, 1, 1)]), torch.tensor([0.95, 0.9, 0.3])
        if self.output_format == "lists":
            scale = torch.tensor([rgb.shape[3], rgb.shape[2]] * 2)
            return [{"boxes": boxes * scale, "labels": torch.arange(3), "scores": scores} for _ in rgb]
        logits = scores.diag().logit(1e-9)
        if self.output_format == "softmax":
            logits = torch.cat([scores.diag(), 1 - scores[:, None]], 1).clamp_min(1e-9).log()
        centerd = torchvision.ops.box_convert(boxes, "xyxy", "cxcywh")
        return {"logits": logits.expand(len(rgb), -1, -1), "pred_boxes": centerd.expand(len(rgb), -1, -1)}


def create_teacher(detector, size=(16, 16), **options):
    model = loading.load_backbone(detector, None, testing.CPU)
    return ppap.Teacher(loading.load_task("boxes", options), model, size, 64, testing.CPU)


@pytest.mark.parametrize("output_format", ["lists", "softmax", "sigmoid"])
def test_output_formats_give_equal_detections_and_iou(output_format):
    teacher = create_teacher(ConstantDetector(output_format), (16, 32), labels=NAMES)
    task, output = teacher.task, teacher.label(torch.rand(1, 3, 16, 32))
    detections = [(item["label"], tuple(item["box"])) for item in task.verdict(output[0])["detections"]]
    assert detections == [("horse", HORSE), ("airplane", PLANE)]
    for box, iou, is_satisfied in ((HORSE, 1, True), ((0, 0.25, 0.125, 0.75), 4 / 7, False)):
        target = task.make_target({"horse": box, "airplane": PLANE}, teacher)[None]
        assert task.agreement(output, target).item() == pytest.approx(iou)
        assert task.satisfied(output, target).item() is is_satisfied


def test_layout_formats_give_equal_targets(tmp_path):
    teacher = create_teacher(ConstantDetector("lists"), labels=NAMES)
    expected = teacher.task.make_target({"horse": HORSE, "airplane": PLANE}, teacher)
    assert expected.argmax(0)[8, 4] == 1 and set(expected.unique().tolist()) == {0, -torch.inf}
    (tmp_path / "a.json").write_text(json.dumps({"Horse": [HORSE], "aeroplane": PLANE}), "utf-16")
    for value in (
        tmp_path / "a.json",
        "horse:0,0.25,0.5,0.75;plane:0.625,0,1,0.5",
        "horse: (0, .25, .25, .75), airplane=0.625 0 1 0.5; horse:0.25,0.25,0.5,0.75",
        "{horse: [0, 0.25, 0.5, 0.75], 1: [0.625, 0, 1, 0.5]}",
        {"horse": torch.tensor([HORSE]), "airplane": torch.tensor(PLANE).numpy()},
        ppap.Photo(torch.rand(3, 9, 9)),
    ):
        assert teacher.task.make_target(value, teacher).equal(expected), value


@pytest.mark.parametrize(
    "value, message",
    [
        ({"horse": (0, 6, 16, 28)}, "divide pixels"),
        ({"horse": (0.5, 0.2, 0.1, 0.9)}, "left, top, right, bottom"),
        ("horse:0,0.2,0.5", "four numbers"),
        ("hrose:0,0,1,1", "no class 'hrose'"),
        ("horse", "neither a file nor"),
        ("missing.png", "no file"),
        ({"horse": []}, "at least one box"),
    ],
)
def test_invalid_layout_raises_input_error(value, message):
    teacher = create_teacher(ConstantDetector("lists"), labels=NAMES)
    with pytest.raises(ppap.InputError, match=message):
        teacher.task.make_target(value, teacher)


class QuadrantDetector(nn.Module):
    """Detects one object in each quadrant, whose class is the largest color channel."""

    def forward(self, rgb):
        colors = nn.functional.adaptive_avg_pool2d(rgb, 2).flatten(2).mT
        centers = torch.tensor([[x, y, 0.5, 0.5] for y in (0.25, 0.75) for x in (0.25, 0.75)])
        return {"logits": 30 * (colors - 0.52), "pred_boxes": centers.expand(len(rgb), -1, -1)}


def test_multi_label_does_not_apply_to_list_outputs():
    with pytest.raises(ppap.InputError, match="multi_label does not apply"):
        create_teacher(ConstantDetector("lists"), labels=NAMES, multi_label=True)


def test_task_satisfies_contract():
    testing.check_task("boxes", QuadrantDetector(), labels=NAMES)


def test_torchvision_detector_has_coco_classes_and_allows_empty_output():
    features = nn.Conv2d(3, 32, 8, 8)
    features.out_channels = 32
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    detector = torchvision.models.detection.RetinaNet(features, 91, 32, 32, anchor_generator=anchors)
    teacher = create_teacher(detector)
    assert teacher.task.verdict(teacher.look(torch.rand(3, 16, 16))) == {"detections": []}
    assert teacher.task.make_target("sofa:0,0,1,1", teacher).argmax(0).unique().tolist() == [1 + 63]


def test_transformers_detector_is_resized_and_padding_is_removed(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=4, num_labels=3)
    model = toys.with_fixed_seed(transformers.YolosForObjectDetection)(config)
    padding = {"pad_size": {"height": 640, "width": 1280}, "do_pad": True}
    size = {"max_height": 640, "max_width": 1280}
    backbone = create_teacher(toys.save_model(model, tmp_path, size=size, **padding), (32, 32)).backbone
    rgb = torch.rand(1, 3, 32, 32)
    assert backbone.preprocess(rgb).shape[2:] == (160, 320)
    padded = backbone.model(backbone.preprocess(rgb)).pred_boxes
    assert torch.allclose(backbone(rgb).pred_boxes, padded * torch.tensor([2, 1, 2, 1]))
