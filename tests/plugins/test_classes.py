import numpy as np
import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_plugins.tasks.classes import CIFAR10, compute_balancing_offset


def resolve_index(value, **options):
    teacher = toys.create_teacher(
        "classifier", toys.create_classifier(16), labels=toys.CLASS_NAMES, **options
    )
    return int(teacher.task.make_target(value, teacher).argmax())


@pytest.mark.parametrize("value", [1, "1", "bee", " BEE ", "HoneyBee", np.int64(1), torch.tensor(1)])
def test_a_class_by_index_or_any_name_in_any_case(value):
    assert resolve_index(value) == 1


@pytest.mark.parametrize(
    "value, message",
    [
        ("crane", r"ambiguous.*2 \(crane\); 3"),
        ("dgo", "no class.*dog"),
        (6, "0 to 5"),
        (-1, "0 to 5"),
        (1.5, "0 to 5"),
    ],
)
def test_a_wrong_class_lists_the_near_ones(value, message):
    with pytest.raises(ppap.InputError, match=message):
        resolve_index(value)


def test_groups_take_names_indices_and_spans_and_leave_the_rest():
    groups = {"insect": ["ant", 1], "bird": ["2-3"]}
    assert resolve_index("Bird", groups=groups) == 1
    plain, grouped = (
        toys.create_teacher("classifier", toys.create_classifier(16), labels=toys.CLASS_NAMES, groups=g)
        for g in (None, groups)
    )
    rgb = torch.rand(3, 3, 16, 16)
    torch.testing.assert_close(
        grouped.label(rgb).softmax(1), plain.label(rgb).softmax(1).view(3, 3, 2).sum(2)
    )


def test_the_vocabulary_applies_to_imagenet_backbones_only():
    labels = ["tench, Tinca tinca", *(f"class {k}" for k in range(1, 1000))]
    teacher = toys.create_teacher(
        "classifier", toys.create_convnet(1000, pooled=True), labels=labels, vocabulary="cifar10"
    )
    assert teacher.task.classes.names == list(CIFAR10) and len(teacher.task.classes.members[5]) == 118
    assert teacher.offset.any()
    assert toys.create_teacher("classifier", toys.create_classifier(16), vocabulary="auto").shape == (6,)
    with pytest.raises(ppap.InputError, match="needs ImageNet-1k labels"):
        toys.create_teacher("classifier", toys.create_classifier(16), vocabulary="cifar10")


def test_balancing_makes_classes_equally_frequent():
    logits = torch.randn(500, 4) + torch.tensor([5.0, 0, -3, 1])
    torch.testing.assert_close(
        (logits + compute_balancing_offset(logits)).softmax(1).mean(0), torch.full((4,), 0.25)
    )


@pytest.mark.parametrize("prefix, suffix", [(["background"], []), ([], ["background"])])
def test_vocabulary_reads_the_imagenet_offset_from_labels(prefix, suffix):
    labels = [*prefix, "tench", *(f"class {index}" for index in range(1, 1000)), *suffix]
    model = toys.create_convnet(1001, pooled=True)
    classes = toys.create_teacher("classifier", model, labels=labels, vocabulary="cifar10").task.classes
    horse_indices = classes.members[classes.names.index("horse")]
    assert [labels[index] for index in horse_indices] == ["class 339", "class 603"]


def test_ten_class_model_is_balanced_only_on_request():
    model, logits = toys.create_convnet(10, pooled=True), torch.eye(10) + torch.arange(10)
    assert toys.create_teacher("classifier", model, vocabulary="auto").task.calibrate(logits) is None
    offset = toys.create_teacher("classifier", model, balance=True).task.calibrate(logits)
    torch.testing.assert_close(offset, 4.5 - torch.arange(10), atol=1e-3, rtol=0)


@pytest.mark.parametrize("multi_label", [False, True])
def test_nan_prediction_has_no_class_and_never_satisfies(multi_label):
    teacher = toys.create_teacher("classifier", toys.create_classifier(16), multi_label=multi_label)
    task, output = teacher.task, torch.tensor([[9.0, torch.nan, -9, -9, -9, -9]])
    target = task.make_target(0, teacher)[None]
    assert not task.satisfied(output, target) and task.agreement(output, target) == 0
    assert set(task.verdict(output[0]).values()) == {None}
