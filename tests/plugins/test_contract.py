"""`ppap_framework.testing` accepts valid plugins and detects contract violations."""

import pytest
import torch
from PIL import ImageStat
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_plugins.tasks.depth import Depth


@pytest.mark.parametrize(
    "task, backbone",
    [
        ("classifier", toys.create_classifier(16)),
        ("depth", toys.create_convnet(1)),
        ("segmentation", toys.create_convnet(4)),
    ],
)
def test_built_in_tasks_pass(task, backbone):
    testing.check_task(task, backbone)


@pytest.mark.parametrize("family", ["pixels", "sd1", "sdxl", "sd3"])
def test_built_in_priors_pass(family):
    testing.check_prior(
        toys.create_pixel_pipeline() if family == "pixels" else toys.create_text_pipeline(family)
    )


@pytest.mark.parametrize(
    "corrupt_loss, message",
    [
        (lambda loss: loss.mean(), r"shape \(batch,\)"),
        (lambda loss: loss.detach(), "detached"),
        (lambda loss: loss.round(), "no gradient"),
        (lambda loss: loss / len(loss), "rest of its batch"),
        (lambda loss: -loss, "no lower for a match"),
        (lambda loss: loss * torch.nan, "not finite"),
    ],
)
def test_an_invalid_guidance_loss_is_detected(corrupt_loss, message):
    class Faulty(Depth):
        def guidance_loss(self, output, target):
            return corrupt_loss(super().guidance_loss(output, target))

    with pytest.raises(ppap.PluginError, match=message):
        testing.check_task(Faulty, toys.create_convnet(1))


@pytest.mark.parametrize(
    "member, result",
    [
        ("agreement", torch.ones(())),
        ("satisfied", torch.ones(4)),
        ("verdict", {"depth": torch.ones(())}),
        ("draw", torch.ones(8, 8)),
    ],
)
def test_an_invalid_optional_method_is_detected(member, result):
    with pytest.raises(ppap.PluginError, match=f"`{member}` must return"):
        testing.check_task(type("Faulty", (Depth,), {member: lambda *_: result}), toys.create_convnet(1))


def test_check_task_accepts_explicit_targets_and_a_function_teacher():
    def compute_red_mean(image):
        return ImageStat.Stat(image).mean[0]

    testing.check_backbone(compute_red_mean)
    testing.check_task("reward", compute_red_mean, targets=["max", "min"])


def test_check_task_accepts_a_loss_that_ignores_its_target():
    class Darkness(ppap.GuidanceTask):
        name = "darkness"

        def default_backbone(self):
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

        def transfer_loss(self, expert, teacher):
            return (expert - teacher).square().mean(1)

        def guidance_loss(self, output, target):
            return output.mean(1)

    testing.check_task(Darkness)


class LatentPrior(ppap.Prior):
    """A four-channel latent prior with a decoder and no encoder. Its hooked layer outputs tokens."""

    shape, downscale, taps = (4, 4, 4), 2, ("0",)

    def __init__(self):
        self.denoiser = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))
        self.schedule = testing.MixturePrior(8).schedule

    def predict(self, x, level, condition):
        tokens = self.denoiser(x.flatten(2).mT)
        return ppap.Prediction(tokens.mT.reshape(x.shape))

    def decode(self, samples):
        return nn.functional.interpolate(samples[:, :3], scale_factor=2).sigmoid()


@pytest.mark.parametrize("taps", [(), ("0",)])
def test_check_prior_accepts_a_latent_prior_without_an_encoder(taps):
    prior = LatentPrior()
    prior.taps = taps
    testing.check_prior(prior)
    assert prior.denoiser.training


@pytest.mark.parametrize(
    "members, message",
    [
        ({"taps": ("missing",)}, "no module 'missing'"),
        ({"feature_map": lambda self, output, x: None}, r"not a \(batch, C, h, w\) map"),
        ({"feature_map": lambda self, output, x: x.detach()}, "'0' is detached"),
        ({"encode": lambda self, rgb: rgb}, r"`encode` must return \(2, 4, 4, 4\)"),
        ({"taps": (), "predict": lambda self, x, *_: ppap.Prediction(x - x.mean(0))}, "rest of its batch"),
    ],
)
def test_an_invalid_prior_is_detected(members, message):
    with pytest.raises(ppap.PluginError, match=message):
        testing.check_prior(type("Faulty", (LatentPrior,), members)())


@pytest.mark.parametrize("kind", ["readout", "lora"])
def test_built_in_kinds_pass(kind):
    testing.check_expert(kind)


@pytest.mark.parametrize("rule, settings", [("capped", {}), ("norm", {"scale": 0.1})])
def test_built_in_rules_pass(rule, settings):
    testing.check_rule(rule, **settings)


@pytest.mark.parametrize(
    "transform_input, message",
    [
        (lambda self, x: x - x.mean(0) / 2, "rest of its batch"),
        (lambda self, x: x * self.gain, "Loaded experts guide differently"),
    ],
)
def test_an_invalid_expert_is_detected(transform_input, message):
    class Faulty(ppap.Expert):
        name, gain = "faulty", 1.0

        def __init__(self, spec):
            super().__init__(spec)
            self.layer = nn.Linear(3 * 8 * 8, spec.teacher.shape[0])

        def begin(self, examples, first):
            self.gain = 0.5  # not in the state dict

        def forward(self, sample):
            return self.layer(transform_input(self, sample.x).flatten(1))

    with pytest.raises(ppap.PluginError, match=message):
        testing.check_expert(Faulty, maps=False)


@pytest.mark.parametrize(
    "compute_direction, message",
    [
        (lambda grad: -grad.sign(), "did not lower the loss"),
        (lambda grad: grad.sign_(), "push.grad in place"),
        (lambda grad: grad / grad.abs().amax((1, 2, 3), keepdim=True), "gradient is zero"),
        (lambda grad: grad / (grad.std() + 1e-12), "rest of its batch"),
    ],
)
def test_an_invalid_rule_is_detected(compute_direction, message):
    class Faulty(ppap.Rule):
        name = "faulty"

        def shift(self, push):
            return 0.2 * push.level.sigma * compute_direction(push.grad)

    with pytest.raises(ppap.PluginError, match=message):
        testing.check_rule(Faulty)


def test_hooks_can_be_registered_and_unregistered_in_process(tmp_path):
    class Tint(Depth):
        name = "tint"

        def default_backbone(self):
            return toys.create_convnet(1)

    class Plugin:
        @ppap.hookimpl
        def ppap_tasks(self):
            return [Tint]

        @ppap.hookimpl
        def ppap_prior(self, reference):
            return testing.MixturePrior(8) if reference == "toy:eight" else None

    ppap.register(plugin := Plugin())
    try:
        ppap.train("tint", prior="toy:eight", out=tmp_path, **toys.MINIMAL_SETTINGS)
        assert ppap.sample(ppap.load(tmp_path), n=1).images.shape == (1, 3, 8, 8)
    finally:
        ppap.unregister(plugin)
    with pytest.raises(ppap.PluginError, match="No task is called 'tint'"):
        ppap.load(tmp_path)
