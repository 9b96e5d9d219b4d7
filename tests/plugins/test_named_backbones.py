import sys

import pytest
import torch
import torchvision

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.models import loading


def test_function_is_imported_from_its_file_despite_a_module_name_collision(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for number, name in enumerate(["a/rating.py", "b/rating.py", "c/random.py", "d/rating.v2.py"]):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"def rate(image):\n    return {number}\n")
        backbone = loading.load_backbone(f"{tmp_path / name}:rate", None, testing.CPU, imports=True)
        assert backbone(torch.zeros(1, 3, 4, 4)).item() == number


def test_torchvision_detector_input_size_follows_the_image_size(monkeypatch):
    features, detection = torch.nn.Conv2d(3, 32, 32, 32), torchvision.models.detection
    features.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    detector = toys.with_fixed_seed(detection.RetinaNet)(
        features, 91, anchor_generator=anchors, score_thresh=0
    )
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: detector)
    seen = []
    features.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
    backbone = loading.load_backbone("torchvision:retinanet_resnet50_fpn", None, testing.CPU)
    teacher = ppap.Teacher(loading.load_task("boxes", {}), backbone, (32, 32), 64, testing.CPU)
    assert set(seen) == {(160, 160)}
    found = backbone(torch.rand(1, 3, 32, 32))[0]
    assert len(found["boxes"]) and torch.allclose(found["normalized_boxes"] * 160, found["boxes"])
    assert teacher.task.make_target("horse:0,0,1,1", teacher).argmax(0).unique().tolist() == [1 + 19]
    with pytest.raises(ppap.ModelError, match="pass the module"):
        loading.load_backbone("torchvision:retinanet_resnet50_fpn:tuned.pt", None, testing.CPU)
