"""Experts and run records of formats 1 and 2 keep the behavior of their release."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework.files.migrations import migrate_recipe, migrate_run_record
from ppap_framework.outputs.target_encoding import decode_target

IMAGENET = ["tench", *map(str, range(1, 1000))]


@pytest.mark.parametrize(
    "labels, class_count, is_balanced",
    [
        (IMAGENET, 10, True),
        (["background", *IMAGENET], 1001, False),
        (["n01440764", *IMAGENET[1:]], 1000, False),
        (list("abcdefghij"), 10, True),
        (list("abc"), 3, False),
    ],
)
def test_cifar10_pools_and_balances_as_in_format_2(labels, class_count, is_balanced):
    options = migrate_recipe({"options": {"vocabulary": "cifar10"}}, 2, "classifier")["options"]
    model = toys.create_convnet(len(labels), pooled=True)
    teacher = toys.train_minimal(kind="naive", backbone=model, options={"labels": labels, **options}).teacher
    assert teacher.shape == (class_count,)
    assert bool(teacher.offset.any()) == is_balanced


def test_a_manifest_with_an_inapplicable_vocabulary_keeps_its_offset(tmp_path):
    model = toys.create_convnet(10, pooled=True)
    experts = toys.train_minimal(kind="naive", backbone=model, options={"balance": True}, out=tmp_path)
    manifest = json.loads((tmp_path / "experts.json").read_text())
    manifest["format"] = 2
    manifest["options"] |= {"vocabulary": "cifar10", "balance": None}
    (tmp_path / "experts.json").write_text(json.dumps(manifest))
    assert experts.teacher.offset.any()
    assert torch.equal(ppap.load(tmp_path, backbone=model).teacher.offset, experts.teacher.offset)


def migrate_target(task, target):
    record = {"format": 2, "recipe": {}, "guides": [{"task": task, "recipe": {}, "target": target}]}
    migrated = migrate_run_record(record)
    assert migrate_run_record(migrated) == migrated
    return decode_target(migrated["guides"][0]["target"])


def test_a_16_bit_depth_map_of_format_2_has_near_bright(tmp_path):
    path, photo = str(tmp_path / "depth.png"), str(tmp_path / "photo.png")
    Image.fromarray(np.arange(256, dtype="uint16").reshape(16, 16) * 100).save(path)
    Image.new("RGB", (16, 16), "red").save(photo)
    sensor = {"map": path, "how": {"metric": True}}
    *maps, sensor_map, photo_target = migrate_target("depth", [path, {"map": path, "how": {}}, sensor, photo])
    assert [(item.source, item.how) for item in maps] == [(path, {"near": "bright"})] * 2
    assert (sensor_map.how, photo_target) == ({"metric": True}, photo)


def test_masks_of_format_2_hold_indices_and_ignore_unlisted_pixels(tmp_path):
    path = str(tmp_path / "mask.png")
    values = torch.eye(2).repeat_interleave(8, 0).repeat_interleave(8, 1).byte()
    Image.fromarray(values.numpy()).save(path)
    teacher = toys.create_teacher("segmentation", toys.create_convnet(3))
    listed = {"map": path, "how": {"classes": {"1": 2}, "ignore": 1}}
    binary_target, listed_target = (
        teacher.task.make_target(target, teacher) for target in migrate_target("segmentation", [path, listed])
    )
    assert torch.equal(binary_target.argmax(0), values.long())
    assert torch.equal(listed_target.isnan().all(0), values == 0)
    assert (listed_target.argmax(0)[values == 1] == 2).all()
