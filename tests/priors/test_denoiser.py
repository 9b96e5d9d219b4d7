"""A researcher's own network, pixel pipelines of any channels, and pipelines on disk."""

import diffusers
import pytest
import torch
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework import registry
from ppap_framework.contracts.transforms import pool_features
from ppap_framework.models import loading
from ppap_framework.sampling import prior_identity
from ppap_framework.testing import MixturePrior


class ExactNoisePredictor(nn.Module):
    """The mixture's exact noise estimate. With `table` it looks its timesteps up, so they must be whole."""

    def __init__(self, table=False):
        super().__init__()
        self.mixture, self.table = MixturePrior(8).denoiser, table
        self.schedule = ppap.Schedule.of(diffusers.DDPMScheduler())

    def forward(self, x, t):
        levels = torch.from_numpy(self.schedule.table)[t] if self.table else self.schedule.log_snr(t.numpy())
        log_snr = torch.as_tensor(levels).float()
        alpha, sigma = (each.sigmoid().sqrt().view(-1, 1, 1, 1) for each in (log_snr, -log_snr))
        return (x - alpha * self.mixture(x, log_snr)) / sigma


@pytest.mark.parametrize("table", [False, True])
def test_a_plain_network_needs_no_subclass_and_no_tap_names(table):
    experts = toys.train(
        prior=ppap.Denoiser(ExactNoisePredictor(table), diffusers.DDPMScheduler(), shape=(3, 8, 8))
    )
    assert experts.manifest.taps == {"mixture.features": 9}
    assert (toys.find_nearest_component(ppap.sample(experts, 4, n=30).images) == 4).float().mean() > 0.7


@pytest.mark.parametrize("views", [False, True])
def test_a_callers_network_gets_the_fastest_layout_that_it_takes_and_keeps_its_own(views):
    class Net(nn.Conv2d):
        def forward(self, x, t):
            self.fast = x.is_contiguous(memory_format=torch.channels_last)
            return super().forward(x.view(len(x), -1).view(x.shape) if views else x)

    net = Net(3, 3, 3, padding=1)
    ppap.sample(None, prior=ppap.Denoiser(net, diffusers.DDPMScheduler(), (3, 8, 8)), n=3, steps=2)
    assert net.fast != views and net.weight.is_contiguous()


def test_a_prior_is_identified_once_a_call_and_again_when_its_weights_change(cache, monkeypatch):
    prior, identify, calls = MixturePrior(8), prior_identity._compute_identity, []
    monkeypatch.setattr(
        prior_identity, "_compute_identity", lambda *given: calls.append(1) or identify(*given)
    )
    arguments = toys.create_arguments(**toys.MINIMAL_SETTINGS, prior=prior)
    arguments["data"]["spacing"] = "auto"
    before = ppap.run(target=1, n=1, out=cache / "run", **arguments).run.sampler.fingerprint
    assert len(calls) == 1
    prior.denoiser.means.data[0, 0, 0, 0] += 1e-3
    assert ppap.train(**arguments).manifest.prior.fingerprint != before


def test_the_tap_of_a_unet_lies_early_in_its_decoder():
    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8, 8), norm_num_groups=2, **blocks)
    experts = toys.train_minimal(prior=diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))
    assert list(experts.manifest.taps) == ["up_blocks.1.resnets.1"]


def create_unet_pipeline(channels, **options):
    config = {key: value for key, value in toys.create_pixel_pipeline().unet.config.items() if key[0] != "_"}
    unet = diffusers.UNet2DModel(**config | {"in_channels": channels, "out_channels": channels} | options)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("channels", [1, 4])
def test_pixels_of_other_channels_are_guided(kind, channels):
    experts = toys.train_minimal(prior=create_unet_pipeline(channels), kind=kind)
    guided, unguided = (ppap.sample(experts, 1, n=2, strength=s).images for s in (1, 0))
    assert guided.shape == (2, 3, 8, 8) and not torch.equal(guided, unguided)
    assert torch.equal(guided[:, 0], guided[:, 2]) == (channels == 1)


def test_a_class_conditional_model_takes_classes_as_prompts():
    pipe, seen = create_unet_pipeline(3, num_class_embeds=5), []
    experts = toys.train_minimal(prior=pipe)
    with pipe.unet.class_embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0].tolist())):
        ppap.sample(experts, 1, prompt=["4", "2"])
    assert seen[-1] == [4, 2]
    with pytest.raises(ppap.InputError, match="its classes"):
        ppap.sample(experts, 1, prompt="a cat")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"predict": lambda self, x, level, condition: x}, "return a ppap.Prediction"),
        ({"predict": lambda self, x, level, condition: ppap.Prediction(x[:, :1])}, "shaped like x"),
        ({"predict": lambda self, x: x}, "TypeError"),
        ({"decode": lambda self, x: x[..., ::2]}, "decode"),
        ({"__init__": lambda self, side: None}, "must set `denoiser`"),
    ],
)
def test_a_prior_that_breaks_its_contract_gets_a_specific_error(change, message):
    with pytest.raises(ppap.PluginError, match=message):
        ppap.sample(None, prior=type("Mine", (MixturePrior,), change)(8))


def test_a_directory_with_only_a_variant_loads_in_the_devices_precision(tmp_path):
    toys.create_text_pipeline("sdxl").save_pretrained(tmp_path, variant="fp16")
    result = ppap.sample(None, prior=tmp_path, n=1, steps=2, precision="bf16")
    assert result.run.sampler.prior.denoiser.dtype == torch.bfloat16 and result.images.isfinite().all()


def test_sampling_in_fp32_does_not_keep_the_weights_that_training_rounded(tmp_path):
    pipe = toys.create_text_pipeline("sd1")
    pipe.save_pretrained(tmp_path)
    experts = toys.train_minimal(
        prior=tmp_path, backbone=toys.create_convnet(3, pooled=True), precision="bf16"
    )
    assert experts.prior.denoiser.dtype == torch.bfloat16
    used = ppap.sample(experts, 1, n=1, precision="fp32").run.sampler.prior.denoiser
    assert torch.equal(used.conv_in.weight.cpu(), pipe.unet.conv_in.weight)


def test_a_denoiser_directory_or_truncated_file_gets_a_specific_error(tmp_path):
    toys.create_pixel_pipeline().unet.save_pretrained(tmp_path)
    with pytest.raises(ppap.ModelError, match=r"ppap\.Denoiser"):
        ppap.sample(None, prior=tmp_path)
    (tmp_path / "cut.safetensors").write_bytes(b"not whole")
    with pytest.raises(ppap.ModelError, match=r"cut\.safetensors does not hold"):
        ppap.sample(None, prior=tmp_path / "cut.safetensors")


def test_passing_a_loaded_prior_back_does_not_pin_it(saved_models):
    assert loading.load_prior(loading.load_prior(saved_models.prior)).movable


def test_a_loaded_pipeline_reaches_a_third_party_plugin(monkeypatch):
    class ThirdPartyPipeline(ppap.Pipeline): ...

    class Entry:
        group = "ppap.priors"

        def __init__(self, factory):
            self.load = lambda: factory

    factories = {"a": lambda name: MixturePrior(8), "b": lambda name: name.upper(), "c": ThirdPartyPipeline}
    extra = [registry.Plugin(name, "theirs", "1", None, Entry(each)) for name, each in factories.items()]
    installed = registry.list_plugins
    monkeypatch.setattr(
        registry, "list_plugins", lambda group: installed(group) + extra * (group == "priors")
    )
    assert type(loading.load_prior(toys.create_text_pipeline("sd1"))) is ThirdPartyPipeline


def test_pooling_matches_the_librarys_for_any_size():
    features = torch.randn(2, 3, 23, 37)
    torch.testing.assert_close(
        pool_features(features, 16), nn.functional.adaptive_avg_pool2d(features, (10, 16))
    )
