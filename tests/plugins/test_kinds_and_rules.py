"""A third-party kind of expert and guidance rule use the same trainer and sampler as the built-in ones."""

import pytest
import torch
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework.config import Section, merge_settings


class Linear(ppap.Expert):
    name = "linear"

    class Options(Section):
        bias: bool = True

    class Settings(Section):
        gain: float = 1.0

    def __init__(self, spec):
        super().__init__(spec)
        self.gain = spec.recipe.linear.gain
        inputs = torch.Size(spec.space.shape).numel()
        self.layer = nn.Linear(inputs, spec.teacher.shape[0], self.options.bias)

    def forward(self, sample):
        return self.gain * self.layer(sample.x.flatten(1))


class Sign(ppap.Rule):
    name = "sign"

    class Settings(Section):
        step_size: float = 1e-6

    def shift(self, push):
        return self.settings.step_size * push.level.sigma * push.grad.sign()


@pytest.fixture
def registered():
    class Plugin:
        @ppap.hookimpl
        def ppap_experts(self):
            return [Linear]

        @ppap.hookimpl
        def ppap_rules(self):
            return [Sign]

    ppap.register(plugin := Plugin())
    yield
    ppap.unregister(plugin)


def test_third_party_plugins_train_save_load_and_guide(registered, tmp_path):
    trained = toys.train(
        kind="linear",
        expert={"bias": False},
        linear={"gain": 1.25},
        guidance={"rule": "sign", "step_size": 0.3},
        out=tmp_path,
    )
    experts = ppap.load(tmp_path, backbone=toys.create_classifier(), prior=trained.prior, precision="fp32")
    assert list(experts.states[0]) == ["layer.weight"] and experts.module.gain == 1.25
    assert not hasattr(experts.recipe.with_settings({"guidance": {"rule": "capped"}}).guidance, "step_size")
    assert (toys.find_nearest_component(ppap.sample(experts, 3, n=30).images) == 3).float().mean() > 0.8


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"kind": "laura"}, "No kind of expert.*lora"),
        ({"guidance": {"rule": "caped"}}, "No guidance rule.*capped"),
        ({"kind": "linear", "expert": {"bais": 1}}, "expert.bais"),
        ({"kind": "linear", "linear": {"gian": 1}}, "linear.gian: no such setting.*gain"),
        ({"guidance": {"step_size": 1}}, "guidance.step_size: no such setting"),
    ],
)
def test_invalid_settings_raise_before_dataset_generation(registered, cache, settings, message):
    with pytest.raises(ppap.PPAPError, match=message):
        toys.train(**settings)
    assert not (cache / "sets").exists()


def test_merging_task_options_keeps_a_key_named_scale():
    assert merge_settings({"options": {"scale": 2}}, {"options": {"rule": "a"}})["options"] == {
        "scale": 2,
        "rule": "a",
    }
