import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework.config import Recipe
from ppap_framework.contracts.expert import NoisySample
from ppap_framework.contracts.latents import LatentSpec
from ppap_framework.files import fingerprint
from ppap_framework.hardware import Hardware
from ppap_framework.models import loading
from ppap_framework.testing import MixturePrior
from ppap_plugins.backbones.midas import MidasSmall
from ppap_plugins.backbones.placement import get_standard_placement
from ppap_plugins.experts.input_adapter import WienerDenoiser
from ppap_plugins.experts.lora import LoraExpert
from ppap_plugins.experts.surrogate_gradient import SurrogateGradientMode


class WrappedBackbone(ppap.Backbone):
    def __init__(self, model, size):
        super().__init__()
        self.model, self.size = model, size

    def forward(self, rgb):
        output = self.model(self.preprocess(rgb))
        return output["out"] if isinstance(output, dict) else output

    def placement(self):
        return get_standard_placement(self)


def build_untrained_expert(backbone, task="classifier"):
    recipe = Recipe(lora={"denoise": False})
    backbone = backbone.eval().requires_grad_(False)
    hardware = Hardware.select_device("cpu", "fp32")
    teacher = loading.create_teacher(loading.load_task(task, {}), backbone, (8, 8), recipe, hardware)
    return LoraExpert(ppap.ExpertSpec(teacher, LatentSpec.from_prior(MixturePrior(8)), {}, recipe))


def count_parameters(module):
    trainable = {name: p.numel() for name, p in module.named_parameters() if p.requires_grad}
    return sum(size for name, size in trainable.items() if "lora_" in name), sum(trainable.values())


def test_parameter_counts_match_the_paper(monkeypatch):
    for initializer in ("kaiming_normal_", "kaiming_uniform_"):  # Counts do not depend on the values.
        monkeypatch.setattr(nn.init, initializer, lambda weight, *args, **kwargs: nn.init.zeros_(weight))
    assert count_parameters(build_untrained_expert(WrappedBackbone(torchvision.models.resnet50(), 32))) == (
        877_872,
        931_992,
    )
    assert (
        count_parameters(build_untrained_expert(WrappedBackbone(torchvision.models.resnet152(), 32)))[1]
        == 2_996_376
    )
    assert (
        count_parameters(
            build_untrained_expert(WrappedBackbone(timm.create_model("deit_small_patch16_224"), 224))
        )[1]
        == 937_192
    )
    deeplab = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    assert (
        count_parameters(build_untrained_expert(WrappedBackbone(deeplab, 32), "segmentation"))[0] == 877_872
    )
    assert round(count_parameters(build_untrained_expert(MidasSmall(None), "depth"))[1] / 1e6, 1) == 0.7


def create_noisy_sample(seed, log_snr):
    x = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return NoisySample(x, torch.full((3,), log_snr), (8, 8), MixturePrior(8).decode)


@pytest.fixture(scope="module")
def lora():
    return toys.train(kind="lora")


@given(seed=st.integers(0, 1000), log_snr=st.floats(-5, 9))
def test_merged_equals_unmerged(lora, seed, log_snr):
    merged = lora.get_expert(log_snr)
    lora.module.load_state(lora.states[lora.ranges.find_expert_index(log_snr)])
    assert not any("lora_" in name for name in merged.state_dict())
    torch.testing.assert_close(
        merged(create_noisy_sample(seed, log_snr)),
        lora.module.eval()(create_noisy_sample(seed, log_snr)),
        atol=1e-3,
        rtol=1e-4,
    )


def test_each_range_keeps_its_own_batch_norm_statistics(lora):
    variances = [
        value for state in lora.states for name, value in state.items() if name.endswith("running_var")
    ]
    assert len({tuple(value.tolist()) for value in variances}) == len(lora.ranges)


@given(seed=st.integers(0, 1000), tune=st.sampled_from(["adapters", "all"]), conditioned=st.booleans())
def test_the_teacher_is_bit_identical_after_training(seed, tune, conditioned):
    model = toys.create_classifier()
    before = fingerprint.hash_weights(model)
    experts = toys.train_minimal(
        backbone=model, kind="lora", seed=seed, lora={"tune": tune, "time_conditioned": conditioned}
    )
    assert fingerprint.hash_weights(model) == fingerprint.hash_weights(experts.teacher.backbone) == before


class UnsupportedLayers(nn.Module):
    """Layers that peft cannot merge, or whose adapter would get no gradient."""

    def __init__(self):
        super().__init__()
        self.same = timm.layers.Conv2dSame(3, 8, 3, 2)
        self.grouped, self.plain = nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 3, padding=2, dilation=2)
        self.attention, self.unused, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, 8), nn.Linear(8, 6)

    def forward(self, rgb):
        x = self.plain(self.grouped(self.same(rgb))).flatten(2).permute(2, 0, 1)
        return self.head(self.attention(x, x, x)[0].mean(0))


def test_automatic_placement_selects_only_layers_that_receive_gradients():
    experts = toys.train_minimal(backbone=UnsupportedLayers(), kind="lora")
    adapters = {name: value for name, value in experts.states[0].items() if "lora_B" in name}
    assert {name.split(".")[3] for name in adapters} == {"plain", "head"}
    assert all(value.any() for value in adapters.values())
    assert ppap.sample(experts, 1, n=1).images.isfinite().all()


def test_the_linear_denoiser_beats_rescaling_at_any_size():
    clean, wiener = toys.get_component_images(16) * 2 - 1, WienerDenoiser((3, 16, 16))
    wiener.fit_to_samples(clean)
    for images in (clean, toys.get_component_images(24)[..., :20] * 2 - 1):
        x = 0.5**0.5 * (images + torch.randn_like(images))
        assert (wiener(x, torch.zeros(6)) - images).std() < 0.25 * (x / 0.5**0.5 - images).std()


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu, torch.Tensor.relu])
def test_surrogate_relu_has_the_relu_output_and_the_softplus_gradient(relu):
    x = torch.linspace(-1, 1, 9, requires_grad=True)
    with SurrogateGradientMode(0.25):
        y = relu(x * 1)
    assert torch.equal(y, x.relu())
    torch.testing.assert_close(
        *(torch.autograd.grad(z.sum(), x)[0] for z in (y, nn.functional.softplus(x, 4)))
    )


def test_views_are_used_only_with_a_flip_invariant_teacher():
    mean_color_model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert toys.train_minimal(backbone=mean_color_model, kind="lora").get_expert(0.0).views == 4
    assert toys.train(kind="lora").get_expert(0.0).views == 1
