"""Saved experts load and guide without their teacher."""

import json
import re
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework.contracts.task_state import SavableState
from ppap_framework.experts.local_paths import has_absolute_path
from ppap_framework.models import loading
from ppap_framework.testing import MixturePrior
from ppap_plugins.tasks.classes import CIFAR10
from ppap_plugins.tasks.classifier import Classifier

ROOT = Path(__file__).parents[2]


class Detector(nn.Module):
    def forward(self, rgb):
        colors = rgb.mean((2, 3))[:, None]
        return {"logits": 9 * colors, "pred_boxes": torch.cat([colors, colors[..., :1]], 2)}


TASKS = {
    "classifier": (toys.create_classifier, {"labels": toys.CLASS_NAMES, "balance": True}),
    "segmentation": (lambda: toys.create_convnet(3), {"labels": ["background", "cat", "dog"]}),
    "depth": (lambda: toys.create_convnet(1), {"near": "dark"}),
    "boxes": (Detector, {"labels": ["cat", "dog"]}),
    "reward": (lambda: toys.create_convnet(1, pooled=True), {}),
}


def load_experts(directory, **arguments):
    return ppap.load(directory, prior=MixturePrior(8), precision="fp32", **arguments)


def sample_images(experts, target, **arguments):
    return ppap.sample(experts, target, n=2, **arguments).images


@pytest.mark.parametrize("task", TASKS)
def test_experts_without_a_teacher_give_the_same_images(task, tmp_path):
    create_backbone, options = TASKS[task]
    experts = toys.train_minimal(task, backbone=create_backbone(), options=options, out=tmp_path / "first")
    loaded = load_experts(load_experts(tmp_path / "first").save(tmp_path / "second"))
    assert not loaded.teacher.is_available
    target = eval(loaded.task.format_example_target(), {"np": np, "ppap": ppap})
    expected = sample_images(experts, target)
    assert torch.equal(sample_images(loaded, target), expected)
    assert not torch.equal(sample_images(loaded, target, strength=0), expected)
    with pytest.raises(ppap.ModelError, match="backbone="):
        sample_images(loaded, ppap.Photo(expected[0]))
    with pytest.raises(ppap.ModelError, match="backbone="):
        sample_images(loaded, target, best_of=2)


def test_a_reference_is_loaded_once_on_first_use(tmp_path, monkeypatch):
    experts = toys.train_minimal("boxes", backbone=Detector(), options=TASKS["boxes"][1], out=tmp_path)
    manifest = json.loads((tmp_path / "experts.json").read_text())
    manifest["backbone"]["reference"] = "hf:owner/detector"
    (tmp_path / "experts.json").write_text(json.dumps(manifest))
    references, load_backbone = [], loading.load_backbone

    def load_detector(reference, *arguments):
        references.append(reference)
        return load_backbone(Detector(), *arguments)

    monkeypatch.setattr(loading, "load_backbone", load_detector)
    loaded = load_experts(tmp_path)
    images = sample_images(loaded, {"cat": (0, 0, 0.5, 0.5)})
    assert loaded.teacher.is_available and not loaded.teacher.is_loaded and not references
    with torch.inference_mode():
        assert torch.equal(
            loaded.teacher.with_image_size((8, 8)).label(images), experts.teacher.label(images)
        )
    assert torch.equal(loaded.teacher.label(images), experts.teacher.label(images))
    assert references == ["hf:owner/detector"] and loaded.teacher.is_loaded


def test_lora_experts_need_their_base_model(saved_models, tmp_path):
    toys.train_minimal(kind="lora", out=tmp_path / "module")
    with pytest.raises(ppap.ModelError, match="backbone="):
        load_experts(tmp_path / "module")
    experts = toys.train_minimal(kind="lora", backbone=saved_models.backbone, out=tmp_path / "named")
    assert torch.equal(sample_images(load_experts(tmp_path / "named"), "cat"), sample_images(experts, "cat"))


class Weights(SavableState):
    def __init__(self, values):
        self.values = values


class WeightedTask(Classifier):
    extra_value: ClassVar = None

    def __init__(self, **options):
        super().__init__(**options)
        self.shapes = []

    def prepare(self, backbone, example):
        super().prepare(backbone, example)
        self.shapes.append(example.shape)
        self.weights = Weights({(1, "a"): example[0].clone(), "b": np.arange(3), "c": {float("inf")}})
        self.extra = self.extra_value


def test_a_third_party_task_is_restored(tmp_path):
    task = toys.train_minimal(WeightedTask, out=tmp_path).task
    restored = load_experts(tmp_path, task=WeightedTask).task
    assert restored.shapes == [torch.Size([2, 6])] and type(restored.shapes[0]) is torch.Size
    values = restored.weights.values
    assert torch.equal(values[1, "a"], task.weights.values[1, "a"])
    assert values["b"].tolist() == [0, 1, 2] and values["c"] == {float("inf")}


@pytest.mark.parametrize("value", [nn.Identity(), "/tmp/confidential/labels.txt"], ids=["module", "path"])
def test_an_attribute_that_cannot_be_saved_needs_the_teacher(value, tmp_path, monkeypatch):
    monkeypatch.setattr(WeightedTask, "extra_value", value)
    toys.train_minimal(WeightedTask, out=tmp_path)
    assert not any(b"confidential" in path.read_bytes() for path in tmp_path.iterdir())
    with pytest.raises(ppap.ModelError, match="backbone="):
        load_experts(tmp_path, task=WeightedTask)
    assert load_experts(tmp_path, task=WeightedTask, backbone=toys.create_classifier()).task.extra is value


@pytest.mark.parametrize("task", [WeightedTask, Classifier(labels=list("abcdef"))], ids=["class", "options"])
def test_another_preparation_does_not_use_the_saved_state(readout, task, tmp_path):
    with pytest.raises(ppap.ModelError, match="backbone="):
        load_experts(readout.save(tmp_path), task=task)


def test_a_damaged_task_state_raises_format_error(readout, tmp_path):
    path = readout.save(tmp_path) / "experts.json"
    manifest = json.loads(path.read_text())
    manifest["task_state"]["attributes"]["classes"] = {"tensor": "missing"}
    path.write_text(json.dumps(manifest))
    with pytest.raises(ppap.FormatError, match="task_state"):
        load_experts(tmp_path)


@pytest.mark.parametrize("saved_format", [1, 2])
def test_experts_of_an_earlier_format_are_self_contained_when_saved_again(saved_format, tmp_path):
    data = ROOT / "tests" / "data" / f"format-{saved_format}"
    with pytest.raises(ppap.ModelError, match="backbone="):
        load_experts(data / "readout")
    backbone = toys.create_classifier()
    backbone.load_state_dict(load_file(data / "readout-backbone.safetensors"))
    experts = load_experts(data / "readout", backbone=backbone)
    assert torch.equal(sample_images(load_experts(experts.save(tmp_path)), 3), sample_images(experts, 3))
    assert load_experts(tmp_path, backbone=backbone).teacher.is_loaded


def test_the_model_card_lists_the_classes_and_its_code_runs(saved_models, tmp_path, monkeypatch):
    ppap.train(preset=saved_models.recipe, out=tmp_path / "trained")
    monkeypatch.chdir(shutil.copytree(tmp_path / "trained", tmp_path / "copy"))
    model_card = Path("README.md").read_text()
    assert "0: cat\n1: horse\n2: &lt;b&gt;ship" in model_card and "(experts, 'cat', " in model_card
    exec(re.search(r"```python\n(.*?)```", model_card, re.S)[1], {})
    assert len(list(Path("samples/images").glob("*.png"))) == 8


@pytest.mark.parametrize("task, channel_count", [("depth", 1), ("classifier", 3)])
def test_loading_a_teacher_for_training_runs_four_images(task, channel_count):
    batch_sizes = []
    backbone = toys.create_convnet(channel_count, pooled=task == "classifier")
    backbone.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    toys.train_minimal(task, backbone=backbone, kind="naive")
    assert sum(batch_sizes) == 4


def test_editing_only_the_guidance_loss_reuses_labels_and_experts(cache):
    class DoubledGuidance(Classifier):
        def guidance_loss(self, output, target):
            return 2 * super().guidance_loss(output, target)

    for task in (Classifier, DoubledGuidance):
        toys.train_minimal(task)
    assert len(list(cache.glob("experts/*/experts.json"))) == 1


def test_the_example_experts_open_without_a_teacher_and_list_their_classes():
    directory = ROOT / "examples" / "experts" / "cifar10"
    experts = ppap.load(directory)
    assert not experts.teacher.is_available and len(experts.states) == 6
    assert experts.manifest.classes == tuple(CIFAR10) and len(CIFAR10) == 10
    assert experts.task.make_target("horse", experts.teacher).argmax() == 7
    assert all(f": {name}\n" in (directory / "README.md").read_text() for name in CIFAR10)
    assert not any(
        has_absolute_path((directory / name).read_text()) for name in ("README.md", "experts.json")
    )
