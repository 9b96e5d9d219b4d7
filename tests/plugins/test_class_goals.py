"""Classifier targets: negation, class mixtures and multi-label targets."""

import pytest
import torch

import ppap_framework as ppap
import toys

LABELS = ["ant", "bee", "cat", "dog", "eel", "fox"]


def create_task_and_target(value, **options):
    teacher = toys.create_teacher("classifier", toys.create_classifier(16), labels=LABELS, **options)
    return teacher.task, teacher.task.make_target(value, teacher)


def test_not_excludes_its_classes_and_preserves_the_others(readout):
    target = ppap.Not(0, 1, "2")
    guided = toys.find_nearest_component(ppap.sample(readout, target, n=48).images)
    unguided = toys.find_nearest_component(ppap.sample(readout, target, n=48, strength=0).images)
    assert (guided < 3).sum() <= 1 and (unguided < 3).sum() > 12
    assert {3, 4, 5} <= set(guided.tolist())


def test_two_guides_select_the_intersection_of_their_classes(readout):
    guides = [ppap.Guide(readout, ppap.Not(0, 1, 2)), ppap.Guide(readout, ppap.Not(3, 4))]
    components = toys.find_nearest_component(ppap.sample(guides, n=24).images)
    assert (components == 5).float().mean() > 0.6


@pytest.mark.parametrize("multi_label", [False, True])
def test_not_has_zero_loss_and_gradient_for_other_classes(multi_label):
    task, target = create_task_and_target(ppap.Not("cat", "Dog"), multi_label=multi_label)
    outputs = (20 * torch.eye(6) - 10).requires_grad_()
    targets = target.expand(6, -1)
    is_excluded = torch.tensor([name in ("cat", "dog") for name in LABELS])
    losses = task.guidance_loss(outputs, targets)
    gradient_norms = torch.autograd.grad(losses.sum(), outputs)[0].norm(dim=1)
    for values in (losses, gradient_norms):
        assert values[~is_excluded].max() < 1e-3 and values[is_excluded].min() > 0.4
    assert torch.equal(task.satisfied(outputs, targets), ~is_excluded)
    assert torch.equal(task.agreement(outputs, targets) == 1, ~is_excluded)
    assert task.draw(target) == ("not cat, not dog" if multi_label else "not cat, dog")


def test_a_mixture_loss_is_zero_at_the_target_probabilities():
    task, target = create_task_and_target({"cat": 7, "dog": 3})
    outputs = torch.tensor([[0, 0, 0.7, 0.3, 0, 0], [0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]]).add(1e-9).log()
    losses = task.guidance_loss(outputs, target.expand(3, -1))
    assert losses[0].abs() < 1e-5 and 1 < losses[1] < losses[2]
    assert task.satisfied(outputs, target.expand(3, -1)).tolist() == [True, False, False]
    assert task.draw(target) == "cat 70%, dog 30%"
    assert task.verdict(outputs[0]) == {"class": "cat", "confidence": 0.7}


def test_multi_label_classes_are_required_excluded_or_unconstrained():
    task, target = create_task_and_target({"cat": 1, "dog": 1, "fox": 0}, multi_label=True)
    outputs = 5 * torch.tensor([[1.0, -1, 1, 1, 1, -1], [1, -1, 1, -1, 1, -1], [-1, -1, 1, 1, -1, 1]])
    assert task.satisfied(outputs, target.expand(3, -1)).tolist() == [True, False, False]
    losses = task.guidance_loss(outputs.requires_grad_(), target.expand(3, -1))
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    assert gradient[0].sign().tolist() == [0, 0, -1, -1, 0, 1]
    assert task.verdict(outputs[2]) == {"classes": ["cat", "dog", "fox"]}


@pytest.mark.parametrize(
    "value, message",
    [
        (ppap.Not(LABELS), "every class"),
        (ppap.Not("cta"), "no class 'cta'"),
        ({"cat": -1}, "from 0 up"),
        ({"cat": 1, 2: 1}, "twice"),
        ({}, "asks for nothing"),
    ],
)
def test_invalid_targets_raise_input_error(value, message):
    with pytest.raises(ppap.InputError, match=message):
        create_task_and_target(value)
