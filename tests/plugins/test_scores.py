"""Conversion of logits, probabilities and log probabilities to class logits."""

import pytest
import torch
import transformers
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.models import loading
from ppap_plugins.tasks.scores import ScoreOptions, Scores

RGB = toys.get_component_images(16)


def create_teacher(model, *activation, **options):
    return toys.create_teacher("classifier", nn.Sequential(model, *activation), **options)


def compute_loss(teacher, logits, value):
    target = teacher.task.make_target(value, teacher)
    return float(teacher.task.guidance_loss(torch.tensor([logits]), target[None]))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_group_probability_is_the_sum_over_members_for_any_activation(activation):
    model = toys.create_classifier(16)
    probabilities = create_teacher(model, activation, groups={"pair": [0, 1]}).label(RGB).softmax(1)
    torch.testing.assert_close(probabilities[:, 0], model(RGB).softmax(1)[:, :2].sum(1))


@pytest.mark.parametrize("activation", [[], [nn.Sigmoid()], [nn.Sigmoid(), nn.Flatten(0)]])
def test_a_single_score_is_two_classes(activation):
    model = toys.create_convnet(1, pooled=True)
    teacher = create_teacher(model, *activation, labels=["smile"])
    assert teacher.task.classes.names == ["not smile", "smile"]
    torch.testing.assert_close(teacher.label(RGB).softmax(1)[:, 1:], model(RGB).sigmoid())


def test_logits_within_the_unit_interval_are_not_converted():
    model = toys.create_convnet(3, pooled=True)
    with torch.no_grad():
        model[3].weight.mul_(0.1)
        model[3].bias.fill_(0.5)
    torch.testing.assert_close(create_teacher(model).label(RGB), model(RGB))


@pytest.mark.parametrize(
    "activation, options",
    [
        (nn.Sigmoid(), {}),
        (nn.Identity(), {"multi_label": True}),
        (nn.LogSigmoid(), {"scores": "log_probabilities"}),
    ],
)
def test_multi_label_classes_are_independent(activation, options):
    model = toys.create_convnet(3, pooled=True)
    teacher = create_teacher(model, activation, **options)
    torch.testing.assert_close(teacher.label(RGB), model(RGB))
    expected_loss = float(-torch.tensor(2.0).sigmoid().log())
    assert (
        compute_loss(teacher, [2.0, 9, -9], 0)
        == compute_loss(teacher, [2.0, -9, 0], 0)
        == pytest.approx(expected_loss)
    )
    group_teacher = create_teacher(model, activation, groups={"either": [0, 1]}, **options)
    union_probability = group_teacher.label(RGB).sigmoid()[:, 0]
    torch.testing.assert_close(union_probability, 1 - (1 - model(RGB).sigmoid()[:, :2]).prod(1))


def test_multi_label_is_read_from_the_model_config(tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(problem_type="multi_label_classification", **sizes)
    reference = toys.save_model(transformers.ResNetForImageClassification(config), tmp_path, size=16)
    teacher = toys.create_teacher("classifier", reference)
    assert teacher.shape == (2,) and compute_loss(teacher, [6.0, 7], 0) < compute_loss(teacher, [-4.0, -9], 0)


def test_multi_label_guidance_generates_the_target_class():
    experts = toys.train(options={"multi_label": True})
    expected = torch.arange(6).repeat(5)
    actual = toys.find_nearest_component(ppap.sample(experts, expected.tolist()).images)
    assert (actual == expected).float().mean() > 0.8


@pytest.mark.parametrize("channels, activation", [(4, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_probability_maps_are_converted_to_logits(channels, activation):
    backbone = loading.load_backbone(
        nn.Sequential(toys.create_convnet(channels), activation), None, testing.CPU
    )
    output = backbone(RGB)
    logits = Scores(ScoreOptions(), backbone, output).to_logits(output)
    torch.testing.assert_close(logits.softmax(1)[:, -channels:], output)


def test_a_scores_option_that_contradicts_the_outputs_raises_model_error():
    with pytest.raises(ppap.ModelError, match="outputs span"):
        create_teacher(toys.create_classifier(16), scores="probabilities")
