"""Each family trains, samples and is guided the right way, by its own code."""

import inspect
import re
from functools import cache

import pytest
import torch
from torch import nn

import families
import ppap_framework as ppap
import toys
from ppap_framework.noise import create_generator

STEPS = 6


class Redness(ppap.GuidanceTask):
    """A target is +1 or -1, and the loss falls without end in that direction."""

    name = "redness"

    def default_backbone(self):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def read(self, output):
        return output[:, :1]

    def transfer_loss(self, expert, teacher):
        return (expert - teacher).square().mean(1)

    def guidance_loss(self, output, target):
        return -(output * target).mean(1)

    def make_target(self, value, teacher):
        return torch.tensor([float(value)])


def create_prior(pipe, arguments):
    """The prior, and the size that its recipe needs."""
    size = (arguments["height"], arguments["width"]) if "height" in arguments else None
    return ppap.Pipeline(pipe, **arguments), size


@cache
def train_experts(name, kind):
    prior, size = create_prior(*families.build_pipeline(name))
    return ppap.train(
        Redness,
        prior=prior,
        kind=kind,
        precision="fp32",
        data={"images": 48, "steps": STEPS, "shard": 48, "batch_size": 48, "size": size},
        training={
            "ranges": 1,
            "calibrate": False,
            "steps": 40,
            "batch_size": 32,
            "learning_rate": 0.02 if kind == "readout" else 1e-5,
        },
        readout={"noise": 0.1},
        sampling={"steps": STEPS, "size": size},
        guidance={"cap": 1.0, "scale": None, "min_log_snr": None, "max_log_snr": None},
    )


def call_pipeline(pipe, arguments, n=8):
    """As a user would, with the noise that ppap gives the same images."""
    names = inspect.signature(pipe.__call__).parameters
    if "prompt_embeds" in arguments:
        asked = {"num_images_per_prompt": n}
    elif "prompt" in names:
        asked = {"prompt": ["a"] * n}
    else:
        asked = {"batch_size": n} if "batch_size" in names else {"class_labels": [1] * n}
    generators = [create_generator("sample", 0, index) for index in range(n)]
    output = pipe(**arguments, **asked, generator=generators, num_inference_steps=STEPS, output_type="np")
    return torch.from_numpy(output[0]).permute(0, 3, 1, 2)


def get_prompt(prior):
    return "1" if prior.classes else "a" if prior.conditional else None


def get_mean_red(rgb):
    return rgb[:, 0].mean()


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("name", families.NAMES)
def test_guidance_moves_images_toward_the_target(name, kind):
    experts, (pipe, arguments) = train_experts(name, kind), families.build_pipeline(name)
    output = {}
    for sign in (1, -1):
        with ppap.guided(pipe, ppap.Guide(experts, sign)):
            output[sign] = call_pipeline(pipe, arguments)
    assert get_mean_red(output[1]) > get_mean_red(call_pipeline(pipe, arguments)) > get_mean_red(output[-1])
    actual = ppap.sample(experts, 1, n=8, prompt=get_prompt(experts.prior)).images
    torch.testing.assert_close(actual, output[1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", families.NAMES)
def test_unguided_images_are_the_pipelines_own_and_so_is_the_vae_scaling(name):
    pipe, arguments = families.build_pipeline(name)
    prior, size = create_prior(pipe, arguments)
    actual = ppap.sample(
        None,
        prior=prior,
        n=8,
        steps=STEPS,
        prompt=get_prompt(prior),
        precision="fp32",
        sampling={"size": size},
    )
    torch.testing.assert_close(actual.images, call_pipeline(pipe, arguments), atol=1e-5, rtol=0)
    probe = prior.run_probe(size)
    with torch.no_grad():
        torch.testing.assert_close(prior.decode(probe.sample).clamp(0, 1), probe.image, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["img2img", "inpainting", "controlnet", "ip_adapter", "pixart"])
def test_a_pipeline_that_needs_inputs_is_a_prior_as_it_was_loaded(name):
    pipe, _ = families.build_pipeline(name)
    result = ppap.run(Redness, 1, n=2, prior=pipe, prompt="a", **toys.MINIMAL_SETTINGS)
    assert result.images.shape == (2, 3, 16, 16)


@pytest.mark.parametrize("name", ["sd3", "flux", "kontext", "qwen", "pixart", "sana", "dit"])
def test_a_transformer_is_read_at_one_of_its_blocks(name):
    (tap,) = train_experts(name, "readout").manifest.taps
    assert re.fullmatch(r"transformer_blocks\.\d", tap)


def test_packed_tokens_keep_their_grid_at_any_aspect():
    experts, (pipe, arguments) = train_experts("flux", "lora"), families.build_pipeline("flux")
    seen = []
    with (
        experts.get_expert(0.0).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].x.shape)),
        ppap.guided(pipe, ppap.Guide(experts, 1)),
    ):
        call_pipeline(pipe, arguments | {"height": 8, "width": 32}, n=2)  # as many tokens as a square has
    assert set(seen) == {(2, 4, 4, 16)}


@pytest.mark.parametrize("name", ["sd1", "sdxl", "sd3", "flux", "img2img", "pixart"])
def test_a_recipes_own_solver_runs_inside_the_pipeline(name):
    """Many steps of two ordinary differential solvers end near each other."""
    pipe, arguments = families.build_pipeline(name)
    prior, size = create_prior(pipe, arguments)
    first, second = (
        ppap.sample(
            None, prior=prior, n=2, steps=40, precision="fp32", sampling={"solver": solver, "size": size}
        ).images
        for solver in ("ddim", "dpm++")
    )
    assert 0 < (first - second).abs().mean() < 0.3 * (first[0] - first[1]).abs().mean()
