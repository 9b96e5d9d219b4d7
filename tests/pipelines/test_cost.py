"""Counts of denoiser calls, host synchronizations and compilations, and batches that do not fit."""

import gc
import weakref
from functools import cache

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import ppap_framework as ppap
import toys
from ppap_framework.config import Sampling
from ppap_framework.hardware import Hardware
from ppap_framework.priors.activations import ForwardRequirements, capture_activations
from ppap_framework.priors.gradient_support import check_gradient_support
from ppap_framework.sampling.sampler import Sampler
from ppap_framework.testing import MixturePrior

STEPS = 4
NOISE = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
TEXT = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(1))


def call_pipeline(pipe, **options):
    options = {"num_inference_steps": STEPS, "guidance_scale": 1.0, **options}
    return pipe(prompt_embeds=TEXT, latents=NOISE, output_type="latent", **options).images


@cache
def train_mixture_experts():
    return toys.train_minimal()


def count_repeated_calls(pipe, experts, **settings):
    calls = []
    pipe.unet.register_forward_hook(lambda *_: calls.append(1))
    for run in range(2):
        calls.clear()
        arguments = {name: value[run] for name, value in settings.items()}
        ppap.sample(experts, 1, prior=pipe, n=1, steps=4, **arguments)
    return len(calls)


def test_a_repeated_call_of_a_pipeline_runs_the_denoiser_at_most_five_times(tmp_path):
    pipe = toys.create_text_pipeline("sd1")
    assert (
        count_repeated_calls(
            pipe, toys.train_sd1_experts(), out=[tmp_path / "a", tmp_path / "b"], prompt="aa"
        )
        <= 5
    )


def test_a_repeated_call_of_our_loop_runs_the_denoiser_at_most_five_times():
    pipe = toys.create_pixel_pipeline()
    experts = toys.train_minimal(prior=pipe, sampling={"spacing": "auto"})
    assert count_repeated_calls(pipe, experts) <= 5


def test_a_changed_vae_scale_is_probed_again():
    pipe, rgb = toys.create_text_pipeline("sd1"), toys.get_component_images(16)[:1]
    with torch.no_grad():
        before = ppap.Pipeline(pipe).encode(rgb)
        pipe.vae.register_to_config(scaling_factor=2 * pipe.vae.config.scaling_factor)
        torch.testing.assert_close(ppap.Pipeline(pipe).encode(rgb), 2 * before, atol=1e-4, rtol=1e-3)


def test_a_new_hook_makes_another_run(tmp_path):
    pipe = toys.create_text_pipeline("sd1")
    ppap.sample(None, prior=pipe, n=1, steps=2, out=tmp_path)
    pipe.unet.conv_out.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(ppap.InputError, match="already holds"):
        ppap.sample(None, prior=pipe, n=1, steps=2, out=tmp_path)


def test_the_probe_cache_does_not_keep_a_pipeline_alive():
    pipe = toys.create_text_pipeline("sd1")
    ppap.sample(None, prior=pipe, n=1, steps=2)
    reference = weakref.ref(pipe.unet)
    del pipe
    gc.collect()
    gc.collect()
    assert reference() is None


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that would synchronize an accelerator with the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = {"item", "tolist", "cpu", "numpy", "equal", "__bool__", "__float__", "__int__"}
        self.count += getattr(function, "__name__", "") in names
        return function(*args, **(kwargs or {}))


def test_guidance_adds_at_most_one_host_read_per_step():
    pipe = toys.create_text_pipeline("sd1")

    def count_host_reads():
        counts = []
        with HostReadCounter() as counter:
            call_pipeline(
                pipe,
                num_inference_steps=8,
                guidance_scale=3.0,
                callback_on_step_end=lambda *_: counts.append(counter.count) or {},
            )
        return counts[6] - counts[3]

    unguided_count = count_host_reads()
    with ppap.guided(pipe, ppap.Guide(toys.train_sd1_experts(), 1)):
        call_pipeline(pipe)  # builds the experts' modules
        assert count_host_reads() - unguided_count <= 3


@pytest.mark.parametrize("solver", ["sde-dpm++", "dpm++", "ddim"])
def test_a_guided_step_of_our_loop_reads_nothing_on_the_host(solver):
    prior, counts = MixturePrior(8), []
    with (
        HostReadCounter() as counter,
        prior.denoiser.register_forward_hook(lambda *_: counts.append(counter.count)),
    ):
        sampling = {"steps": 8, "solver": solver}
        ppap.sample(train_mixture_experts(), 1, prior=prior, n=2, sampling=sampling, guidance={"scale": None})
    assert counts[-1] == counts[-4]


class ResidualBlock(nn.Linear):
    """Adds 100 to its output if it is compiled."""

    def forward(self, x):
        return x + super().forward(x).tanh() + 100 * torch.compiler.is_compiling()


@pytest.mark.parametrize("is_regional", [False, True])
def test_a_compiled_denoiser_stays_compiled_while_features_are_read(is_regional):
    network, x = nn.Sequential(*(ResidualBlock(4, 4) for _ in range(3))), torch.ones(2, 4)
    for module in network if is_regional else [network]:
        module.compile(backend="aot_eager", fullgraph=True)
    requirements = ForwardRequirements(("0",), gradient=True)

    def compute_gradient():
        leaf = x.clone().requires_grad_()
        with (
            check_gradient_support(network, requirements),
            capture_activations(network, requirements) as activations,
        ):
            output = network(leaf)
        assert not output.requires_grad
        gradients = [
            torch.autograd.grad(activations["0"].sum(), leaf, retain_graph=True)[0] for _ in range(2)
        ]
        return activations["0"].detach(), gradients[1]

    with torch.no_grad():
        network(x)  # compiles it without the tap
    eager_features, expected_gradient = compute_gradient()  # the layers are checked once, eagerly
    compute_gradient()
    with torch.compiler.set_stance("fail_on_recompile"):
        features, gradient = compute_gradient()
    torch.testing.assert_close(features, eager_features + 100)
    torch.testing.assert_close(gradient, expected_gradient)


def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_images():
    batch_sizes = []

    class SmallMemoryPrior(MixturePrior):
        def predict(self, x, level, condition):
            batch_sizes.append(len(x))
            if len(x) > 3 and level.log_snr > -5:  # after guidance has started
                raise torch.OutOfMemoryError
            return super().predict(x, level, condition)

    settings = {"n": 19, "batch_size": 10, "steps": 4}
    actual = ppap.sample(train_mixture_experts(), [1, 2], prior=SmallMemoryPrior(8), **settings).images
    expected = ppap.sample(train_mixture_experts(), [1, 2], **settings).images
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert set(batch_sizes) == {10, 5, 3, 1}


def test_the_default_batch_of_a_gpu_depends_on_the_image_size():
    def get_batch_size(device, side):
        settings = Sampling(size=(side, side)).model_copy(update={"batch_size": None})
        hardware = Hardware(torch.device(device), "fp32")
        return Sampler(MixturePrior(), settings, hardware, 0, [""] * 5000).get_batch_size()

    assert [get_batch_size("cuda", side) for side in (32, 512, 1024)] == [1024, 64, 16]
    assert get_batch_size("cpu", 32) == 20


HOOK_GAIN = 1.0


def test_a_changed_constant_of_a_hook_changes_the_run(monkeypatch):
    pipe = toys.create_text_pipeline("sd1")
    pipe.unet.conv_in.register_forward_hook(lambda module, inputs, output: HOOK_GAIN * output)
    before = ppap.sample(None, prior=pipe, n=1, steps=2).run.identity
    monkeypatch.setitem(globals(), "HOOK_GAIN", 2.0)
    assert ppap.sample(None, prior=pipe, n=1, steps=2).run.identity != before


def test_an_assigned_config_value_is_probed_again():
    pipe = toys.create_text_pipeline("sd1")
    with torch.no_grad():
        sample = ppap.Pipeline(pipe).run_probe(None).sample
        pipe.vae.config.scaling_factor = 1.0
        torch.testing.assert_close(
            ppap.Pipeline(pipe).decode(sample), pipe.vae.decode(sample).sample / 2 + 0.5, atol=1e-4, rtol=0
        )
