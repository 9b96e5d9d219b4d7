"""COCO, labelme, PASCAL VOC and YOLO files as targets of the boxes task."""

import json

import pytest
import torch
from PIL import Image
from torch import nn

import ppap_framework as ppap
from ppap_framework import Map, testing
from ppap_framework.models import loading

# The center crop of a 400 x 200 image spans x = 100 to 300, so this box is (150, 50, 250, 200).
LAYOUT = {"horse": (0.25, 0.25, 0.75, 1.0)}
YOLO_BOX = "0.5 0.625 0.25 0.75"
COCO = {
    "images": [
        {"id": 7, "file_name": "val/a.jpg", "width": 400, "height": 200},
        {"id": 9, "file_name": "val/b.jpg", "width": 100, "height": 100},
        {"id": 11, "file_name": "val/empty.jpg", "width": 100, "height": 100},
    ],
    "annotations": [
        {"id": 1, "image_id": 7, "category_id": 1, "bbox": [150, 50, 100, 150], "iscrowd": 0},
        {"id": 2, "image_id": 7, "category_id": 2, "bbox": [0, 0, 90, 90], "iscrowd": 0},
        {"id": 3, "image_id": 9, "category_id": 1, "bbox": [0, 0, 50, 100], "iscrowd": 1},
        {"id": 4, "image_id": 9, "category_id": 2, "bbox": [0, 0, 100, 50], "iscrowd": 0},
    ],
    "categories": [{"id": 1, "name": "horse"}, {"id": 2, "name": "puppy"}],
}


class EmptyDetector(nn.Module):
    def forward(self, rgb):
        return [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0), "scores": torch.zeros(0)} for _ in rgb]


def create_teacher(labels):
    backbone = loading.load_backbone(EmptyDetector(), None, testing.CPU)
    return ppap.Teacher(loading.load_task("boxes", {"labels": labels}), backbone, (16, 16), 64, testing.CPU)


@pytest.fixture(scope="module")
def read_classes():
    """A function from a target to its class map: 0 is background, 1 dog, 2 horse and -1 ignored."""
    teacher = create_teacher(["dog", "horse"])

    def read_target(value):
        target = teacher.task.make_target(value, teacher)
        return target.nan_to_num(0).argmax(0).where(~target[0].isnan(), -1)

    return read_target


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_coco_image_is_selected_by_id_or_name(read_classes, tmp_path):
    path = write_file(tmp_path / "coco.json", COCO)
    for image in (7, "7", "val/a.jpg", "a.jpg", tmp_path / "val/a.jpg"):
        assert read_classes(Map(path, image=image)).equal(read_classes(LAYOUT))
    assert not read_classes(Map(path, image="empty.jpg")).any()
    with pytest.raises(ppap.InputError, match=r"3 images.*--how image=7"):
        read_classes(path)
    write_file(path, COCO | {"images": COCO["images"][:1]})
    assert read_classes(str(path)).equal(read_classes(LAYOUT))


def test_coco_crowd_is_ignored_and_labels_can_be_renamed(read_classes):
    with pytest.raises(ppap.InputError, match="no class 'puppy'"):
        read_classes(Map(COCO, image=9))
    assert read_classes(Map(COCO, image=9, classes={"puppy": "dog"}))[::8, ::8].tolist() == [[1, 1], [-1, 0]]
    assert read_classes(Map(COCO, image=9, classes={"puppy": None}))[::8, ::8].tolist() == [[-1, 0], [-1, 0]]


@pytest.mark.parametrize(
    "shape_type, points, box",
    [
        ("rectangle", [[250, 200], [150, 50]], LAYOUT["horse"]),
        ("polygon", [[200, 50], [250, 200], [150, 190]], LAYOUT["horse"]),
        ("circle", [[200, 100], [230, 140]], (0.25, 0.25, 0.75, 0.75)),
        ("rectangle", [[0, 0], [200, 100]], (0, 0, 0.5, 0.5)),
    ],
)
def test_labelme_shape_gives_its_bounding_box(read_classes, tmp_path, shape_type, points, box):
    shapes = [{"label": "horse", "points": points, "shape_type": shape_type}]
    path = write_file(tmp_path / "a.json", {"shapes": shapes, "imageHeight": 200, "imageWidth": 400})
    assert read_classes(path).equal(read_classes({"horse": box}))


def test_voc_file_gives_its_boxes(read_classes, tmp_path):
    content = """<?xml version="1.0" encoding="utf-8"?>
    <annotation><size><width>400</width><height>200</height></size><object><name>horse</name>
    <bndbox><xmin>150</xmin><ymin>50</ymin><xmax>250</xmax><ymax>200</ymax></bndbox></object></annotation>"""
    assert read_classes(write_file(tmp_path / "a.xml", content)).equal(read_classes(LAYOUT))


@pytest.mark.filterwarnings("error::ppap_framework.PPAPWarning")
@pytest.mark.parametrize(
    "label_file, image_file, names_file, names, row",
    [
        ("a.txt", "a.jpg", "classes.txt", "horse\ndog\n", YOLO_BOX),
        ("labels/train/a.txt", "images/train/a.png", "data.yaml", "names:\n  0: horse", f"{YOLO_BOX} 0.9"),
        ("train/labels/a.txt", "train/images/a.JPG", "data.yaml", "names: [horse]", ".375 .25 .625 .3 .5 1"),
        ("a.txt", "a.jpg", "data.yaml", "names: [horse]\nkpt_shape: [1, 3]", f"{YOLO_BOX} 0.1 0.1 2"),
    ],
)
def test_yolo_uses_dataset_names_and_image_size(
    read_classes, tmp_path, label_file, image_file, names_file, names, row
):
    path = write_file(tmp_path / label_file, f"0 {row}\n")
    write_file(tmp_path / names_file, names)
    Image.new("RGB", (400, 200)).save(write_file(tmp_path / image_file, ""))
    assert read_classes(path).equal(read_classes(LAYOUT))


def test_yolo_without_metadata_uses_keywords_or_warns(read_classes, tmp_path):
    path = write_file(tmp_path / "a.txt", f"0 {YOLO_BOX}")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 400)).save(tmp_path / "rotated.jpg", exif=exif)
    assert read_classes(Map(path, names=["horse"], image=tmp_path / "rotated.jpg")).equal(
        read_classes(LAYOUT)
    )
    with pytest.warns(ppap.PPAPWarning, match="no classes.txt|no image") as warnings:
        assert read_classes(path).equal(read_classes({"dog": (0.375, 0.25, 0.625, 1)}))
    assert len(warnings) == 2
    teacher = create_teacher(["N/A", "person"])
    with pytest.raises(ppap.InputError, match="names="):
        teacher.task.make_target(path, teacher)


@pytest.mark.parametrize(
    "file_name, content, options, message",
    [
        ("a.txt", "0 200 125 100 150", {}, r"line 1.*normalized"),
        ("a.txt", f"0 {YOLO_BOX}\n0 0.5 0.5", {}, r"line 2.*expected a class id"),
        ("a.txt", f"3 {YOLO_BOX}", {"names": ["horse"]}, "class id 3"),
        ("a.json", COCO, {"image": "c.jpg"}, "no image with"),
        ("a.json", COCO, {"image": 7, "names": ["horse"]}, "names= does not apply"),
        ("a.json", COCO | {"annotations": COCO["annotations"][1:2]}, {"image": 7}, "center crop"),
        ("a.json", COCO["annotations"], {}, "COCO results"),
        ("a.json", {"shapes": []}, {}, "lacks 'imageHeight'"),
        ("a.json", LAYOUT, {"image": 7}, "without Map"),
        ("a.xml", "<annotation>", {}, "not a valid PASCAL VOC"),
    ],
)
def test_invalid_annotation_raises_input_error(read_classes, tmp_path, file_name, content, options, message):
    with pytest.raises(ppap.InputError, match=message):
        read_classes(Map(write_file(tmp_path / file_name, content), **options))
