"""The reward task, and Python functions as teachers."""

import json
import re
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files.images import to_pil


def compute_channel_mean(image, channel=0):
    return np.asarray(image)[..., channel].mean()


def compute_rewards(result):
    return torch.tensor([compute_channel_mean(to_pil(image)) for image in result.images])


def generate_training_images():
    """Return the training dataset of `toys.train_minimal` as PIL images."""
    arguments = toys.create_arguments(**toys.MINIMAL_SETTINGS)
    del arguments["backbone"]
    return [to_pil(sample / 2 + 0.5) for sample in ppap.generate(**arguments)]


@pytest.fixture(scope="module")
def experts():
    return toys.train("reward", backbone=compute_channel_mean)


def test_a_module_with_one_output_passes_check_task():
    testing.check_task("reward", toys.create_convnet(1, pooled=True), targets=["max", "min"])


def test_guidance_maximizes_minimizes_or_matches_the_reward(experts):
    unguided = compute_rewards(ppap.sample(experts, "max", n=32, strength=0))
    median = float(unguided.median())
    maximized = compute_rewards(ppap.sample(experts, "max", n=32))
    minimized = compute_rewards(ppap.sample(experts, "MIN", n=32))
    matched = compute_rewards(ppap.sample(experts, str(median), n=32))
    assert minimized.mean() + unguided.std() < unguided.mean() < maximized.mean() - unguided.std()
    assert (matched - median).abs().mean() < (unguided - median).abs().mean() / 2


@pytest.mark.parametrize(
    "transform", [lambda x: 1e-6 * x + 1e6, lambda x: -1e9 + 1e6 * x, lambda x: 2.0 ** (x / 4)]
)
def test_guidance_is_invariant_to_monotonic_reward_transforms(experts, transform):
    transformed_experts = toys.train("reward", backbone=lambda image: transform(compute_channel_mean(image)))
    expected = compute_rewards(ppap.sample(experts, ["max", "min"] * 8))
    actual = compute_rewards(ppap.sample(transformed_experts, ["max", "min"] * 8))
    assert (expected - actual).abs().median() < 0.02 * expected.std()


def test_loss_and_gradient_are_zero_at_the_maximum_of_the_dataset(experts):
    task, teacher = experts.task, experts.teacher
    max_score = task.statistics[1, -1].float()
    targets = torch.stack([task.make_target(1e30, teacher), task.make_target("max", teacher)])
    output = max_score.expand(2, 1).clone().requires_grad_()
    losses = task.guidance_loss(output, targets)
    assert not losses.any() and not torch.autograd.grad(losses.sum(), output)[0].any()
    assert task.satisfied(output, targets).tolist() == [False, True]


def test_saved_experts_preserve_reward_units_and_reject_another_function(experts, tmp_path):
    experts.save(tmp_path)
    loaded = ppap.load(tmp_path, backbone=compute_channel_mean, prior=experts.prior, precision="fp32")
    assert torch.equal(ppap.sample(loaded, 120, n=2).images, ppap.sample(experts, 120, n=2).images)
    for rgb in (*toys.get_component_images(), torch.ones(3, 8, 8)):
        reward = loaded.task.verdict(loaded.teacher.look(rgb))["reward"]
        assert reward == pytest.approx(compute_channel_mean(to_pil(rgb)), abs=0.01)
    with pytest.raises(ppap.ModelError, match="another backbone"):
        ppap.load(tmp_path, backbone=partial(compute_channel_mean, channel=1))


@pytest.mark.parametrize("failure", [ZeroDivisionError, None, float("nan")])
def test_a_teacher_failure_names_the_image_and_preserves_completed_labels(cache, monkeypatch, failure):
    monkeypatch.setattr("ppap_framework.training.labels.REVALIDATION_SAMPLE_COUNT", 1)
    state = {"inputs": [], "failing_image": None}
    images = generate_training_images()

    def compute_or_fail(image):
        state["inputs"].append(image)
        if image == state["failing_image"]:
            return 1 / 0 if failure is ZeroDivisionError else failure
        return compute_channel_mean(image)

    state["failing_image"] = images[6]
    with pytest.raises(ppap.ModelError, match="compute_or_fail") as error:
        toys.train_minimal("reward", backbone=compute_or_fail)
    image_path = re.search(r"\S+\.png", str(error.value))[0]
    assert Image.open(image_path).tobytes() == images[6].tobytes()
    state.update(inputs=[], failing_image=None)
    toys.train_minimal("reward", backbone=compute_or_fail)
    was_labeled = [image in state["inputs"] for image in images]
    assert sum(was_labeled[:6]) == 1  # one cached label is revalidated
    assert all(was_labeled[6:])


def test_a_file_reference_without_a_function_name_raises_model_error(tmp_path):
    (tmp_path / "scores.py").write_text("def compute_score(image): return 1")
    with pytest.raises(ppap.ModelError, match=r"scores\.py:my_function"):
        toys.train_minimal("reward", backbone=str(tmp_path / "scores.py"))


def test_a_code_change_invalidates_the_cache_even_with_equal_outputs():
    def compute_clamped(image, limit=1000):
        return min(compute_channel_mean(image), limit)

    functions = [
        compute_channel_mean,
        lambda image: min(compute_channel_mean(image), 1000),
        compute_clamped,
        partial(compute_clamped, limit=2000),
        compute_channel_mean,
    ]
    ids = [toys.train_minimal("reward", backbone=function).manifest.id for function in functions]
    assert len(set(ids)) == 4 and ids[0] == ids[-1]


def test_an_output_change_on_a_training_image_invalidates_the_cache():
    images = generate_training_images()
    offsets = {}

    def compute_reward(image):
        return compute_channel_mean(image) + offsets.get(image.tobytes(), 0)

    before, repeated = (toys.train_minimal("reward", backbone=compute_reward) for _ in range(2))
    offsets[max(images, key=compute_channel_mean).tobytes()] = 50
    after = toys.train_minimal("reward", backbone=compute_reward)
    assert before.manifest.id == repeated.manifest.id != after.manifest.id
    assert after.task.statistics[0, -1] == before.task.statistics[0, -1] + 50


def test_a_function_is_imported_for_an_argument_and_never_for_a_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "my_scores.py").write_text(
        "def read_first_pixel(image):\n    return image.getpixel((0, 0))[0]\n"
    )
    toys.train_minimal("reward", backbone="my_scores:read_first_pixel", out="saved")
    ppap.load("saved", backbone=f"{tmp_path}/my_scores.py:read_first_pixel")
    del sys.modules["my_scores"]
    with pytest.raises(ppap.ModelError, match="Pass it"):
        ppap.load("saved").teacher.load_backbone()
    path = tmp_path / "saved" / "experts.json"
    manifest = json.loads(path.read_text())
    manifest["backbone"]["reference"] = "my_scores:read_first_pixel"
    path.write_text(json.dumps(manifest))
    with pytest.raises(ppap.ModelError, match="imported only"):
        ppap.load("saved").teacher.load_backbone()
    assert "my_scores" not in sys.modules


@pytest.mark.parametrize(
    "target, backbone, message",
    [
        ("most", compute_channel_mean, '"max", "min", a number'),
        ("max", None, "needs a backbone"),
        ("max", lambda image: [1, 2], "one number"),
        ("max", "no_such_module:score", "Nor is there a Python module"),
    ],
)
def test_invalid_arguments_raise_before_any_image_is_generated(cache, target, backbone, message):
    with pytest.raises(ppap.PPAPError, match=message):
        ppap.run("reward", target, **toys.create_arguments(backbone=backbone))
    assert not list(cache.glob("sets/*/images"))


def test_a_constant_reward_raises_model_error():
    with pytest.raises(ppap.ModelError, match=r"is 0\.7 on all"):
        toys.train_minimal("reward", backbone=lambda image: 0.7)


def test_a_function_can_be_a_classifier_teacher():
    def compute_logits(image):
        rgb = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255
        return (-(toys.get_component_images() - rgb).square().sum((1, 2, 3))).tolist()

    images = ppap.sample(toys.train(backbone=compute_logits), 4, n=16).images
    assert (toys.find_nearest_component(images) == 4).float().mean() > 0.8
